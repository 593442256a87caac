/* The operations of layers that carry a state from token to token. */
#include "kernels/cuda/threads.cuh"

/* A thread computes one value of a causal convolution. Rows beyond the output's are those of the new
 * state. */
struct Convolver {
    Rows out, in, weights, bias, before, after;
    uint32_t dilation, history;
    bool silu;

    /* Returns a value of the history followed by the input. A sequence's first call has a history of
     * zeros. */
    __device__ float input(uint32_t row, uint32_t column) const {
        if (row >= history)
            return in[row - history][column];
        return before.values ? before[row][column] : 0;
    }

    __device__ void operator()(uint32_t row, uint32_t column) const {
        if (row >= out.rows) {
            after[row - out.rows][column] = input(row, column);
            return;
        }
        float sum = bias.values ? bias[0][column] : 0;
        for (uint32_t tap = 0; tap < weights.rows; tap++)
            sum += weights[tap][column] * input(row + tap * dilation, column);
        out[row][column] = silu ? sum * sigmoid(sum) : sum;
    }
};

static void convolve(Device *device, Buffer out, Buffer in, const Convolution *convolution) {
    Cuda *cuda = cuda_of(device);
    uint32_t history = (convolution->weights.rows - 1) * convolution->dilation;
    for_each_value(cuda, out.rows + history, out.columns,
                   Convolver{rows_of(cuda, out), rows_of(cuda, in), rows_of(cuda, convolution->weights),
                             rows_of(cuda, convolution->bias), rows_of(cuda, convolution->before),
                             rows_of(cuda, convolution->after), convolution->dilation, history,
                             convolution->silu});
}

/* The columns of a state are independent. Four lanes keep one in their registers through all the tokens, and
 * a block's warps prepare each batch of tokens for it together. */
enum : uint32_t {
    DELTA_WARPS = 4,
    COLUMN_LANES = 4,
    WARP_COLUMNS = WARP / COLUMN_LANES,
    BLOCK_COLUMNS = DELTA_WARPS * WARP_COLUMNS,
    BATCH = 8,
    LAUNCH_HEADS = 128 /* the states of more would not fit in a kernel's 4 KiB of arguments */
};

struct Delta {
    Rows out, queries, keys, values, strengths, decays;
    const float *decay_bias, *rates, *skips;
    float lower_bound;
    uint32_t key_heads, value_heads, key_size, value_size;
    bool tiled, state_space;
    uint32_t first_head; /* of this launch */
    float *before[LAUNCH_HEADS], *after[LAUNCH_HEADS];
};

/* One token's normalised inputs and decay factors, padded with zeros to SIZE. */
template <uint32_t SIZE> struct alignas(16) DeltaToken {
    float query[SIZE], key[SIZE], kept[SIZE], values[BLOCK_COLUMNS], strength;
};

INLINE float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

INLINE float share_kept(float decay, float rate, float lower_bound) {
    return expf(lower_bound < 0 ? lower_bound * sigmoid(-rate * decay) : rate * softplus(decay));
}

INLINE float squared_length(const float *values, uint32_t size) {
    float squares = 0;
    for (uint32_t i = lane_index(); i < size; i += WARP)
        squares += values[i] * values[i];
    return warp_sum(squares) + 1e-6f;
}

template <uint32_t SIZE> INLINE void prepare(DeltaToken<SIZE> &to, const Delta &delta, uint32_t token) {
    uint32_t head = delta.first_head + blockIdx.y;
    uint32_t size = delta.key_size;
    uint32_t column = blockIdx.x * BLOCK_COLUMNS + lane_index();
    uint32_t key_head = delta.tiled ? head % delta.key_heads : head / (delta.value_heads / delta.key_heads);
    const float *query = delta.queries[token] + key_head * size;
    const float *key = delta.keys[token] + key_head * size;
    float query_scale = delta.state_space ? 1 : 1 / sqrtf(squared_length(query, size) * (float)size);
    float key_scale = delta.state_space ? 1 : 1 / sqrtf(squared_length(key, size));
    KEEP_LOOP
    for (uint32_t i = lane_index(); i < SIZE; i += WARP) {
        uint32_t decay = delta.decays.columns == delta.value_heads ? head : head * size + i;
        to.query[i] = i < size ? query_scale * query[i] : 0;
        to.key[i] = i < size ? key_scale * key[i] : 0;
        to.kept[i] = i < size ? share_kept(delta.decays[token][decay] + delta.decay_bias[decay],
                                           delta.rates[head], delta.lower_bound)
                              : 0;
    }
    static_assert(DELTA_WARPS * WARP_COLUMNS == WARP, "a lane fetches each value");
    to.values[lane_index()] =
        column < delta.value_size ? delta.values[token][head * delta.value_size + column] : 0;
    if (lane_index() == 0)
        to.strength = delta.state_space ? softplus(delta.decays[token][head] + delta.decay_bias[head])
                                        : sigmoid(delta.strengths[token][head]);
}

/* Returns the row of the state that this lane keeps as its nth. A lane has runs of four rows, so that it
 * can load them together. */
INLINE uint32_t state_row(uint32_t n) {
    return n / 4 * 4 * COLUMN_LANES + lane_index() / WARP_COLUMNS * 4 + n % 4;
}

INLINE float column_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, WARP_COLUMNS);
    return value + __shfl_xor_sync(ALL_LANES, value, 2 * WARP_COLUMNS);
}

/* Applies one token to this lane's part of a column of the state, and returns that column's output. */
template <uint32_t SIZE> INLINE float advance(float *state, const DeltaToken<SIZE> &token, uint32_t column) {
    float recalled = 0;
    float out = 0;
    UNROLL
    for (uint32_t n = 0; n < SIZE / COLUMN_LANES; n++) {
        state[n] *= token.kept[state_row(n)];
        recalled += token.key[state_row(n)] * state[n];
    }
    float change = token.strength * (token.values[column] - column_sum(recalled));
    UNROLL
    for (uint32_t n = 0; n < SIZE / COLUMN_LANES; n++) {
        state[n] += token.key[state_row(n)] * change;
        out += token.query[state_row(n)] * state[n];
    }
    return column_sum(out);
}

/* Does the same by Mamba-2's rule. */
template <uint32_t SIZE>
INLINE float advance_state_space(float *state, const DeltaToken<SIZE> &token, uint32_t column, float skip) {
    float change = token.strength * token.values[column];
    float out = 0;
    UNROLL
    for (uint32_t n = 0; n < SIZE / COLUMN_LANES; n++) {
        state[n] = token.kept[0] * state[n] + token.key[state_row(n)] * change;
        out += token.query[state_row(n)] * state[n];
    }
    return column_sum(out) + skip * token.values[column];
}

template <uint32_t SIZE>
static __global__ void __launch_bounds__(DELTA_WARPS *WARP)
    apply_delta_rule(const __grid_constant__ Delta delta) {
    DeltaToken<SIZE> *batch = shared_memory<DeltaToken<SIZE>[BATCH]>();
    uint32_t head = delta.first_head + blockIdx.y;
    uint32_t own = warp_index() * WARP_COLUMNS + lane_index() % WARP_COLUMNS;
    uint32_t column = blockIdx.x * BLOCK_COLUMNS + own;
    uint32_t rows = column < delta.value_size ? delta.key_size : 0;
    const float *before = delta.before[blockIdx.y];
    float state[SIZE / COLUMN_LANES];
    UNROLL
    for (uint32_t n = 0; n < SIZE / COLUMN_LANES; n++)
        state[n] = before && state_row(n) < rows ? before[state_row(n) * delta.value_size + column] : 0;
    for (uint32_t first = 0; first < delta.out.rows; first += BATCH) {
        uint32_t count = min(delta.out.rows - first, (uint32_t)BATCH);
        __syncthreads();
        KEEP_LOOP
        for (uint32_t i = warp_index(); i < count; i += DELTA_WARPS)
            prepare(batch[i], delta, first + i);
        __syncthreads();
        KEEP_LOOP
        for (uint32_t i = 0; i < count; i++) {
            float out = delta.state_space ? advance_state_space(state, batch[i], own, delta.skips[head])
                                          : advance(state, batch[i], own);
            if (state_row(0) == 0 && rows > 0)
                delta.out[first + i][head * delta.value_size + column] = out;
        }
    }
    UNROLL
    for (uint32_t n = 0; n < SIZE / COLUMN_LANES; n++)
        if (state_row(n) < rows)
            delta.after[blockIdx.y][state_row(n) * delta.value_size + column] = state[n];
}

template <uint32_t SIZE> static void run(Cuda *cuda, const Delta &delta, uint32_t heads) {
    dim3 blocks(divide_up(delta.value_size, BLOCK_COLUMNS), heads);
    launch<apply_delta_rule<SIZE>>(cuda, {blocks, DELTA_WARPS * WARP, BATCH * sizeof(DeltaToken<SIZE>)},
                                   delta);
}

static void delta_rule(Device *device, Buffer out, const DeltaRule *rule) {
    Cuda *cuda = cuda_of(device);
    Delta delta = {rows_of(cuda, out),
                   rows_of(cuda, rule->queries),
                   rows_of(cuda, rule->keys),
                   rows_of(cuda, rule->values),
                   rows_of(cuda, rule->strengths),
                   rows_of(cuda, rule->decays),
                   in_vram<float>(cuda, rule->decay_bias.memory),
                   in_vram<float>(cuda, rule->rates.memory),
                   in_vram<float>(cuda, rule->skips.memory),
                   rule->lower_bound,
                   rule->key_heads,
                   rule->value_heads,
                   rule->key_size,
                   rule->value_size,
                   rule->tiled,
                   rule->state_space,
                   0,
                   {},
                   {}};
    for (; delta.first_head < rule->value_heads; delta.first_head += LAUNCH_HEADS) {
        uint32_t heads = min_u64(rule->value_heads - delta.first_head, LAUNCH_HEADS);
        for (uint32_t i = 0; i < heads; i++) {
            delta.before[i] = rule->before ? in_vram<float>(cuda, rule->before[delta.first_head + i]) : NULL;
            delta.after[i] = in_vram<float>(cuda, rule->after[delta.first_head + i]);
        }
        if (rule->key_size <= MAX_DELTA_HEAD_SIZE / 2)
            run<MAX_DELTA_HEAD_SIZE / 2>(cuda, delta, heads);
        else
            run<MAX_DELTA_HEAD_SIZE>(cuda, delta, heads);
    }
}

static void gated_norm(Device *device, Buffer buffer, Buffer weight, float epsilon, Buffer gate_buffer,
                       NormGate kind) {
    Cuda *cuda = cuda_of(device);
    Rows x = rows_of(cuda, buffer);
    Rows gates = rows_of(cuda, gate_buffer);
    Rows weights = rows_of(cuda, weight);
    uint32_t size = weight.columns;
    for_each_run(cuda, x.rows, x.columns / size, size, [=] __device__(uint32_t row, uint32_t run) {
        float *values = x[row] + run * size;
        const float *run_gates = gates[row] + run * size;
        /* Each thread reads back only the values that it wrote, so no barrier is needed. */
        if (kind == NORM_GATE_SILU_FIRST)
            for (uint32_t i = threadIdx.x; i < size; i += blockDim.x)
                values[i] *= sigmoid(run_gates[i]) * run_gates[i];
        float factor = inverse_rms(values, size, epsilon);
        for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) {
            float scale = factor * (weights.values ? weights[run % weights.rows][i] : 1);
            if (kind != NORM_GATE_SILU_FIRST)
                scale = scale * sigmoid(run_gates[i]) * (kind == NORM_GATE_SILU ? run_gates[i] : 1);
            values[i] *= scale;
        }
    });
}

static void agreement(Device *device, Buffer out_buffer, Buffer a_buffer, Buffer b_buffer) {
    Cuda *cuda = cuda_of(device);
    Rows out = rows_of(cuda, out_buffer);
    Rows a = rows_of(cuda, a_buffer);
    Rows b = rows_of(cuda, b_buffer);
    uint32_t size = a.columns / out.columns;
    for_each_run(cuda, out.rows, out.columns, size, [=] __device__(uint32_t row, uint32_t run) {
        float dot = 0;
        for (uint32_t i = run * size + threadIdx.x; i < (run + 1) * size; i += blockDim.x)
            dot += a[row][i] * b[row][i];
        dot = block_sum(dot) / sqrtf((float)size);
        /* Unlike fmaxf, this lets a NaN through. */
        float magnitude = fabsf(dot) < 1e-6f ? 1e-6f : fabsf(dot);
        if (threadIdx.x == 0)
            out[row][run] = dot == 0 ? 0 : copysignf(sqrtf(magnitude), dot);
    });
}

void cuda_fill_recurrent(RecurrentOps *ops) {
    ops->convolve = convolve;
    ops->delta_rule = delta_rule;
    ops->gated_norm = gated_norm;
    ops->agreement = agreement;
}
