/* Prefill attention over an F16 cache, with the queries, scores, softmax and outputs all in registers, as in
 * FlashAttention-2. A block takes 64 rows (see Attention), and each of its warps 16 of them. Only keys and
 * values pass through shared memory: a step's values arrive while its scores are computed, and the next
 * step's keys while those values are summed. */
#include "kernels/cuda/mma/instructions.cuh"
#include "kernels/cuda/mma/kernels.cuh"

namespace {

enum : uint32_t {
    WARPS = 4,
    THREADS = WARPS * WARP,
    BLOCK_ROWS = WARPS * MMA_ROWS,
    DEPTH = 16,
    ROW_LANES = 4
};

/* Scores are kept in units of log 2, since the hardware's exponential has base 2. */
#define LOG2_E 1.44269504f

INLINE uint32_t pair_of_halves(float low, float high) {
    half2 pair = __floats2half2_rn(low, high);
    return *(uint32_t *)&pair;
}

template <uint32_t SIZE> struct StepMemory {
    /* The largest heads leave registers for only half as many scores. */
    enum : uint32_t { TOKENS = SIZE > 128 ? 32 : 64, PIECES = SIZE * sizeof(half) / sizeof(uint4) };
    static_assert(KV_PAGE_TOKENS % TOKENS == 0, "a step lies within one page");

    /* The padding spreads a column over the banks. */
    using Rows = uint4[TOKENS][PIECES + 1];
    Rows keys, values;
};

/* One of the two rows of which a lane holds a share. */
struct RowState {
    uint32_t first, count; /* the cached tokens that it attends to */
    float highest, sum;    /* Each of the row's lanes has a share of the sum. */
};

template <uint32_t SIZE> struct WarpAttention {
    using Memory = StepMemory<SIZE>;
    enum : uint32_t { STEP = Memory::TOKENS };

    const Attention &attention;
    uint32_t block_row;
    RowState rows[2];
    uint32_t queries[SIZE / DEPTH][4];
    float scores[STEP / MMA_COLUMNS][4];
    float outputs[SIZE / MMA_COLUMNS][4];

    __device__ uint32_t row_count() const {
        return attention.out.rows * attention.group;
    }

    __device__ uint32_t own_row(uint32_t which) const {
        return block_row + warp_index() * MMA_ROWS + sum_row(2 * which);
    }

    /* A row beyond the end stands for the last token, and is not written. */
    __device__ uint32_t token_of(uint32_t row) const {
        return min(row / attention.group, attention.out.rows - 1);
    }

    __device__ uint32_t query_head_of(uint32_t row) const {
        return blockIdx.y * attention.group + row % attention.group;
    }

    __device__ VisibleEntries visible_to(uint32_t row) const {
        return attention.sets[0].visible_at(attention.position + token_of(row));
    }

    __device__ __forceinline__ void begin_rows() {
        UNROLL
        for (uint32_t which = 0; which < 2; which++) {
            uint32_t row = own_row(which);
            VisibleEntries visible = visible_to(row);
            rows[which] = {visible.first, visible.count, -INFINITY, 0};
            const float *query = attention.queries[token_of(row)] + query_head_of(row) * SIZE + sum_column(0);
            UNROLL
            for (uint32_t i = 0; i < SIZE / 8; i++)
                queries[i / 2][i % 2 * 2 + which] = pair_of_halves(query[8 * i], query[8 * i + 1]);
        }
    }

    /* Starts to copy the keys or values of the step from token `start` on. Tokens outside `first` to `end`
     * become zeros: their place in the page may hold anything, and a weight of zero does not cancel a NaN. */
    __device__ __forceinline__ void start_rows(typename Memory::Rows &to, const KvPart &part, uint32_t start,
                                               uint32_t first, uint32_t end) const {
        uint32_t piece = threadIdx.x % Memory::PIECES;
        const uint8_t *from = attention.sets[0].pages.token(attention.layout, start) + part.offset +
                              blockIdx.y * part.head_bytes;
        KEEP_LOOP
        for (uint32_t token = threadIdx.x / Memory::PIECES; token < STEP; token += THREADS / Memory::PIECES) {
            if (start + token >= first && start + token < end)
                start_copy(&to[token][piece],
                           (const uint4 *)(from + token * attention.layout.token_bytes) + piece);
            else
                to[token][piece] = {};
        }
    }

    __device__ __forceinline__ void score(const typename Memory::Rows &keys) {
        UNROLL
        for (uint32_t i = 0; i < STEP / MMA_COLUMNS * 4; i++)
            scores[i / 4][i % 4] = 0;
        TilePiece piece = piece_by_halves();
        UNROLL
        for (uint32_t depth = 0; depth < SIZE / DEPTH; depth++) {
            UNROLL
            for (uint32_t tile = 0; tile < STEP / MMA_COLUMNS; tile += 2) {
                uint32_t loaded[4];
                load_matrices(loaded, &keys[tile * MMA_COLUMNS + piece.row][2 * depth + piece.half]);
                mma_halves_k16(scores[tile], queries[depth], loaded);
                mma_halves_k16(scores[tile + 1], queries[depth], loaded + 2);
            }
        }
    }

    /* Turns one row's scores into softmax weights, and moves its sum and outputs to the new running maximum.
     */
    __device__ __forceinline__ void weigh(uint32_t which, uint32_t start) {
        RowState &row = rows[which];
        /* Before the row's first token this wraps around, so one comparison tests both ends. */
        uint32_t place = start + sum_column(0) - row.first;
        float top = row.highest;
        UNROLL
        for (uint32_t i = 0; i < STEP / ROW_LANES; i++) {
            float &score = scores[i / 2][2 * which + i % 2];
            bool visible = place + i / 2 * MMA_COLUMNS + i % 2 < row.count;
            /* A score of minus infinity comes from damage, and must not pass for a weight of zero. */
            row.sum += visible ? 0 * score : 0;
            score = visible ? score * (attention.scale * LOG2_E) : -INFINITY;
            top = fmaxf(top, score);
        }
        top = warp_max<ROW_LANES>(top);
        /* A window may not have begun yet. */
        float base = top == -INFINITY ? 0 : top;
        float kept = exp2f(row.highest - base);
        row.highest = top;
        row.sum *= kept;
        UNROLL
        for (uint32_t i = 0; i < STEP / ROW_LANES; i++) {
            float &score = scores[i / 2][2 * which + i % 2];
            score = exp2f(score - base);
            row.sum += score;
        }
        UNROLL
        for (uint32_t i = 0; i < SIZE / ROW_LANES; i++)
            outputs[i / 2][2 * which + i % 2] *= kept;
    }

    /* Two tiles of sums lie in the registers just as one left matrix does, so the weights stay where they
     * are. */
    __device__ __forceinline__ void add_values(const typename Memory::Rows &values) {
        TilePiece piece = piece_by_rows();
        UNROLL
        for (uint32_t depth = 0; depth < STEP / DEPTH; depth++) {
            uint32_t weights[4];
            UNROLL
            for (uint32_t i = 0; i < 4; i++) {
                const float *pair = scores[2 * depth + i / 2] + i % 2 * 2;
                weights[i] = pair_of_halves(pair[0], pair[1]);
            }
            UNROLL
            for (uint32_t tile = 0; tile < SIZE / MMA_COLUMNS; tile += 2) {
                uint32_t loaded[4];
                load_matrices_transposed(loaded, &values[depth * DEPTH + piece.row][tile + piece.half]);
                mma_halves_k16(outputs[tile], weights, loaded);
                mma_halves_k16(outputs[tile + 1], weights, loaded + 2);
            }
        }
    }

    __device__ __forceinline__ void write_row(uint32_t which) const {
        uint32_t row = own_row(which);
        float sum = warp_sum<ROW_LANES>(rows[which].sum);
        if (row >= row_count())
            return;
        if (attention.sinks.values)
            sum += exp2f(attention.sinks[token_of(row)][query_head_of(row)] * LOG2_E - rows[which].highest);
        float factor = 1 / sum;
        float *out = attention.out[token_of(row)] + query_head_of(row) * SIZE + sum_column(0);
        UNROLL
        for (uint32_t i = 0; i < SIZE / ROW_LANES; i++)
            out[i / 2 * MMA_COLUMNS + i % 2] = outputs[i / 2][2 * which + i % 2] * factor;
    }

    __device__ __forceinline__ void run() {
        Memory &shared = shared_memory<Memory>();
        const KvLayout &layout = attention.layout;
        VisibleEntries last = visible_to(block_row + BLOCK_ROWS - 1);
        uint32_t first = visible_to(block_row).first;
        uint32_t end = last.first + last.count;
        bool has_rows = block_row + warp_index() * MMA_ROWS < row_count();
        start_rows(shared.keys, layout.keys, first / STEP * STEP, first, end);
        begin_rows();
        KEEP_LOOP
        for (uint32_t start = first / STEP * STEP; start < end; start += STEP) {
            /* Each barrier shows one buffer full to all the warps, and the other one free. */
            wait_for_copies();
            __syncthreads();
            start_rows(shared.values, layout.values, start, first, end);
            if (has_rows)
                score(shared.keys);
            wait_for_copies();
            __syncthreads();
            if (start + STEP < end)
                start_rows(shared.keys, layout.keys, start + STEP, first, end);
            if (has_rows) {
                weigh(0, start);
                weigh(1, start);
                add_values(shared.values);
            }
        }
        write_row(0);
        write_row(1);
    }
};

} // namespace

template <uint32_t SIZE>
static __global__ void __launch_bounds__(THREADS, 2)
    attend_in_registers(const __grid_constant__ Attention attention) {
    /* The last rows see the most, so they start first. */
    uint32_t block_row = (gridDim.x - 1 - blockIdx.x) * BLOCK_ROWS;
    if (COMPILES_MMA)
        WarpAttention<SIZE>{attention, block_row, {}, {}, {}, {}}.run();
}

template <uint32_t SIZE> static void run(Cuda *cuda, const Attention &attention) {
    dim3 blocks(divide_up((size_t)attention.out.rows * attention.group, BLOCK_ROWS), attention.layout.heads);
    launch<attend_in_registers<SIZE>>(cuda, {blocks, THREADS, sizeof(StepMemory<SIZE>)}, attention);
}

static bool has_kernel_for(const Attention &attention) {
    const Entries &set = attention.sets[0];
    const KvLayout &layout = attention.layout;
    bool is_ordinary = attention.set_count == 1 && set.ratio == 1 && !set.chosen.values;
    return is_ordinary && !attention.relative_features.values && layout.keys.direct && layout.values.direct &&
           layout.keys.size == layout.values.size && gpu_attends_in_registers(layout.keys.size);
}

bool cuda_attend_in_registers(Cuda *cuda, const Attention &attention) {
    if (!cuda->gpu.fast_paths[FAST_ATTENTION] || cuda->gpu.card.capability < GPU_MMA_CAPABILITY ||
        attention.out.rows <= GPU_MOST_GEMV_TOKENS || !has_kernel_for(attention))
        return false;
    if (attention.layout.keys.size == 64)
        run<64>(cuda, attention);
    else if (attention.layout.keys.size == 128)
        run<128>(cuda, attention);
    else
        run<256>(cuda, attention);
    return true;
}
