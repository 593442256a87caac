/* The kernels of recurrent layers.
 *
 * The columns of a delta rule's state S are independent, so a narrow band of them is copied to the workspace,
 * where it stays in the first-level cache for a block of tokens. One sweep over the band updates it for a
 * token, computes that token's output, and computes the next token's "recall", k'S. That takes four
 * multiplications for each value of the state, which is no more than the rule takes when it is rewritten as
 * matrix products.
 *
 * Mamba-2 recalls nothing, so it sweeps each band where it lies, and takes three multiplications. */
#include <math.h>

#include "kernels/simd/vector.h"

/* A band has BAND columns. A block has as many tokens as have BLOCK_VALUES key values between them. */
enum { BAND = DELTA_BAND, BAND_VECTORS = BAND / LANES, BLOCK_VALUES = 4096 };

/* A smaller decay counts as 0, which keeps subnormal numbers and their slow arithmetic out of the sweep. */
#define LEAST_KEPT 1e-20f

/* Each array has a row of key_size, rounded up to whole bands, for each token of a block. */
typedef struct {
    float queries[BLOCK_VALUES], keys[BLOCK_VALUES];
    float kept[BLOCK_VALUES];      /* the factor by which each row of the state decays */
    float kept_keys[BLOCK_VALUES]; /* kept * keys */
    float band[MAX_DELTA_HEAD_SIZE][BAND];
    float strengths[BLOCK_VALUES / BAND];
} Workspace;

_Static_assert(sizeof(Workspace) <= DELTA_WORKSPACE_BYTES, "the workspace fits");

static void convolve(float *out, const Taps *taps, size_t channels, bool silu) {
    for (size_t at = 0; at < channels; at += LANES) {
        size_t left = channels - at;
        Floats sum = taps->bias ? floats_load_some(taps->bias + at, left) : (Floats){0};
        for (uint32_t j = 0; j < taps->count; j++)
            sum = floats_fma(floats_load_some(taps->weights[j] + at, left),
                             floats_load_some(taps->inputs[j] + at, left), sum);
        floats_store_some(out + at, silu ? sum / (1 + floats_exp(-sum)) : sum, left);
    }
}

static float dot(const float *a, const float *b, size_t count) {
    Floats sum = {0};
    for (size_t at = 0; at < count; at += LANES)
        sum = floats_fma(floats_load_some(a + at, count - at), floats_load_some(b + at, count - at), sum);
    return floats_sum(sum);
}

/* max(x, 0) + log(1 + u), where u = exp(-|x|) and the logarithm is 2 atanh(u / (2 + u)). */
INLINE Floats softplus(Floats x) {
    Floats u = floats_exp(floats_min(x, -x));
    Floats z = u / (2 + u);
    Floats series = {0};
    UNROLL
    for (int term = 6; term >= 0; term--)
        series = floats_fma(series, z * z, floats_splat(2 / (float)(2 * term + 1)));
    return floats_fma(series, z, floats_max((Floats){0}, x));
}

INLINE Floats share_kept(const DeltaHead *head, Floats decay) {
    Floats kept = floats_exp(head->lower_bound < 0 ? head->lower_bound / (1 + floats_exp(head->rate * decay))
                                                   : head->rate * softplus(decay));
    return floats_select(kept < LEAST_KEPT, (Floats){0}, kept);
}

static void prepare_token(const DeltaHead *head, size_t token, Workspace *work, size_t start) {
    size_t size = head->keys.columns;
    const float *query = delta_row(head->queries, token);
    const float *key = delta_row(head->keys, token);
    const float *decays = delta_row(head->decays, token);
    float query_scale = 1 / sqrtf((dot(query, query, size) + UNIT_LENGTH_EPSILON) * (float)size);
    float key_scale = 1 / sqrtf(dot(key, key, size) + UNIT_LENGTH_EPSILON);
    Floats kept = share_kept(head, floats_splat(*decays + *head->decay_bias));
    for (size_t at = 0; at < size; at += LANES) {
        size_t left = size - at;
        if (head->decays.columns > 1)
            kept = share_kept(head, floats_load_some(decays + at, left) +
                                        floats_load_some(head->decay_bias + at, left));
        Floats unit_key = key_scale * floats_load_some(key + at, left);
        floats_store(work->queries + start + at, query_scale * floats_load_some(query + at, left));
        floats_store(work->keys + start + at, unit_key);
        floats_store(work->kept + start + at, kept);
        floats_store(work->kept_keys + start + at, kept * unit_key);
    }
}

/* Loads vector `v` of a band's row. Only `width` values of the row exist, and the rest read as zeros. */
INLINE Floats band_load(const float *row, int v, size_t width) {
    size_t at = (size_t)v * LANES;
    return at < width ? floats_load_some(row + at, width - at) : (Floats){0};
}

INLINE void band_store(float *row, int v, size_t width, Floats values) {
    size_t at = (size_t)v * LANES;
    if (at < width)
        floats_store_some(row + at, values, width - at);
}

/* Copies a band to the workspace, and makes the first token's recall. */
INLINE void open_band(const DeltaHead *head, Workspace *work, size_t column, size_t width, Floats *recalled) {
    for (size_t i = 0; i < head->keys.columns; i++) {
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) {
            Floats state = head->before ? band_load(head->before + i * head->state_stride + column, v, width)
                                        : (Floats){0};
            floats_store(work->band[i] + v * LANES, state);
            recalled[v] = floats_fma(floats_splat(work->kept_keys[i]), state, recalled[v]);
        }
    }
}

/* Applies one token to the band. The last token of a block writes the band back to the state, and computes no
 * recall. */
INLINE void sweep(const DeltaHead *head, Workspace *work, size_t token, size_t column, size_t width,
                  bool last, Floats *recalled) {
    size_t key_size = head->keys.columns;
    size_t step = round_up(key_size, BAND);
    size_t start = token * step;
    Floats change[BAND_VECTORS];
    Floats out[BAND_VECTORS];
    UNROLL
    for (int v = 0; v < BAND_VECTORS; v++) {
        Floats value = band_load(delta_row(head->values, token) + column, v, width);
        change[v] = work->strengths[token] * (value - recalled[v]);
        recalled[v] = (Floats){0};
        out[v] = (Floats){0};
    }
    float *after = head->after + column;
    size_t stride = head->state_stride;
    for (size_t i = 0; i < key_size; i++) {
        Floats kept = floats_splat(work->kept[start + i]);
        Floats key = floats_splat(work->keys[start + i]);
        Floats query = floats_splat(work->queries[start + i]);
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) {
            Floats state = floats_fma(kept, floats_load(work->band[i] + v * LANES), key * change[v]);
            out[v] = floats_fma(query, state, out[v]);
            if (last) {
                band_store(after + i * stride, v, width, state);
            } else {
                floats_store(work->band[i] + v * LANES, state);
                recalled[v] = floats_fma(floats_splat(work->kept_keys[start + step + i]), state, recalled[v]);
            }
        }
    }
    UNROLL
    for (int v = 0; v < BAND_VECTORS; v++)
        band_store(delta_row(head->out, token) + column, v, width, out[v]);
}

INLINE void run_band(const DeltaHead *head, Workspace *work, size_t column, size_t width) {
    Floats recalled[BAND_VECTORS] = {0};
    open_band(head, work, column, width, recalled);
    for (size_t token = 0; token + 1 < head->out.rows; token++)
        sweep(head, work, token, column, width, false, recalled);
    sweep(head, work, head->out.rows - 1, column, width, true, recalled);
}

static void run_delta_block(const DeltaHead *head) {
    Workspace *work = head->workspace;
    for (size_t token = 0; token < head->out.rows; token++) {
        prepare_token(head, token, work, token * round_up(head->keys.columns, BAND));
        work->strengths[token] = 1 / (1 + expf(-*delta_row(head->strengths, token)));
    }
    size_t column = 0;
    for (; column + BAND <= head->values.columns; column += BAND)
        run_band(head, work, column, BAND);
    if (column < head->values.columns)
        run_band(head, work, column, head->values.columns - column);
}

/* Applies one token to a band of Mamba-2's state. `before` is NULL for zeros. */
INLINE void scan_token(const DeltaHead *head, size_t token, const float *before, size_t column,
                       size_t width) {
    const Workspace *work = head->workspace;
    Floats kept = floats_splat(work->kept[token]);
    Floats change[BAND_VECTORS];
    Floats out[BAND_VECTORS];
    UNROLL
    for (int v = 0; v < BAND_VECTORS; v++) {
        Floats value = band_load(delta_row(head->values, token) + column, v, width);
        change[v] = work->strengths[token] * value;
        out[v] = head->skip * value;
    }
    const float *keys = delta_row(head->keys, token);
    const float *queries = delta_row(head->queries, token);
    float *after = head->after;
    size_t key_size = head->keys.columns;
    size_t stride = head->state_stride;
    for (size_t i = 0; i < key_size; i++) {
        Floats key = floats_splat(keys[i]);
        Floats query = floats_splat(queries[i]);
        size_t at = i * stride + column;
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) {
            Floats state = before ? band_load(before + at, v, width) : (Floats){0};
            state = floats_fma(kept, state, key * change[v]);
            out[v] = floats_fma(query, state, out[v]);
            band_store(after + at, v, width, state);
        }
    }
    UNROLL
    for (int v = 0; v < BAND_VECTORS; v++)
        band_store(delta_row(head->out, token) + column, v, width, out[v]);
}

INLINE void scan_band(const DeltaHead *head, size_t column, size_t width) {
    for (size_t token = 0; token < head->out.rows; token++)
        scan_token(head, token, token == 0 ? head->before : head->after, column, width);
}

/* Does scan_token's arithmetic for a lone token. Such a token finds its state in RAM, which delivers it
 * faster when it is read row by row. */
static void scan_in_row_order(const DeltaHead *head) {
    const Workspace *work = head->workspace;
    size_t columns = head->values.columns;
    float change[MAX_DELTA_HEAD_SIZE];
    float out[MAX_DELTA_HEAD_SIZE];
    for (size_t at = 0; at < columns; at += LANES) {
        Floats value = floats_load_some(delta_row(head->values, 0) + at, columns - at);
        floats_store(change + at, work->strengths[0] * value);
        floats_store(out + at, head->skip * value);
    }
    Floats kept = floats_splat(work->kept[0]);
    for (size_t i = 0; i < head->keys.columns; i++) {
        Floats key = floats_splat(delta_row(head->keys, 0)[i]);
        Floats query = floats_splat(delta_row(head->queries, 0)[i]);
        const float *before = head->before + i * head->state_stride;
        float *after = head->after + i * head->state_stride;
        for (size_t at = 0; at < columns; at += LANES) {
            Floats state =
                floats_fma(kept, floats_load_some(before + at, columns - at), key * floats_load(change + at));
            floats_store(out + at, floats_fma(query, state, floats_load(out + at)));
            floats_store_some(after + at, state, columns - at);
        }
    }
    memcpy(delta_row(head->out, 0), out, columns * sizeof *out);
}

/* Of the workspace, this uses one value of `kept` for each token, and `strengths` for the steps. */
static void run_state_space_block(const DeltaHead *head) {
    Workspace *work = head->workspace;
    for (size_t token = 0; token < head->out.rows; token++) {
        Floats decay = floats_splat(*delta_row(head->decays, token) + *head->decay_bias);
        work->kept[token] = share_kept(head, decay)[0];
        work->strengths[token] = softplus(decay)[0];
    }
    if (head->out.rows == 1 && head->before) {
        scan_in_row_order(head);
        return;
    }
    size_t column = 0;
    for (; column + BAND <= head->values.columns; column += BAND)
        scan_band(head, column, BAND);
    if (column < head->values.columns)
        scan_band(head, column, head->values.columns - column);
}

/* Bands walk a state in strides, which the processor's own prefetcher follows badly. */
static void prefetch_states(const DeltaHead *head) {
    if (!head->before || head->before == head->after)
        return;
    for (size_t row = 0; row < head->keys.columns; row++) {
        for (size_t column = 0; column < head->values.columns; column += CACHE_LINE / sizeof(float)) {
            __builtin_prefetch(head->before + row * head->state_stride + column, 0, 2);
            __builtin_prefetch(head->after + row * head->state_stride + column, 1, 2);
        }
    }
}

static void run_blocks(const DeltaHead *head, void (*run_block)(const DeltaHead *block)) {
    size_t block_tokens = BLOCK_VALUES / max_u64(round_up(head->keys.columns, BAND), BAND);
    for (size_t first = 0; first < head->out.rows; first += block_tokens) {
        DeltaHead block = delta_head_tokens(head, first, min_u64(block_tokens, head->out.rows - first));
        run_block(&block);
    }
}

static void delta_rule(const DeltaHead *head) {
    prefetch_states(head);
    run_blocks(head, run_delta_block);
}

static void state_space(const DeltaHead *head) {
    if (head->out.rows > 1)
        prefetch_states(head);
    run_blocks(head, run_state_space_block);
}

void LEVEL_NAME(fill_recurrent)(Kernels *kernels) {
    kernels->recurrent = (RecurrentKernels){
        .convolve = convolve, .delta_rule = delta_rule, .state_space = state_space, .dot = dot};
}
