/* Chooses the cache entries that score highest for each token, for sparse attention. One kernel writes all
 * scores to the scratch, for as many tokens as fit. The other finds the lowest winning score by radix
 * selection, a byte at a time, and then lists the winners in order. */
#include "kernels/cuda/scores.cuh"

enum : uint32_t { BLOCK_STEPS = 4, SELECT_WARPS = 16, SELECT_THREADS = SELECT_WARPS * WARP, DIGITS = 256 };

/* A rank is a score mapped to an integer with the same order. A score that is not finite outranks all
 * others. */
enum : uint32_t { DAMAGED_RANK = 0xffffffff };

INLINE uint32_t rank_of(float score) {
    uint32_t bits = score == 0 ? 0 : __float_as_uint(score);
    if (!isfinite(score))
        return DAMAGED_RANK;
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

struct Choice {
    Rows chosen, queries, weights;
    KvLayout layout;
    uint32_t position, ratio;
    uint32_t *ranks, rank_stride;
    KvPages pages;

    __device__ uint32_t visible(uint32_t token) const {
        return (position + token + 1) / ratio;
    }
};

template <class Element>
static __global__ void __launch_bounds__(SCORE_THREADS, 2)
    rank_entries(const __grid_constant__ Choice choice) {
    using Memory = ScoreMemory<Element>;
    constexpr uint32_t STEP = Memory::STEP;
    constexpr uint32_t ENTRY_LANES = SCORE_THREADS / STEP;
    Memory &shared = shared_memory<Memory>();
    uint32_t token = blockIdx.y;
    uint32_t size = choice.layout.keys.size;
    uint32_t heads = choice.queries.columns / size;
    uint32_t start = blockIdx.x * BLOCK_STEPS * STEP;
    uint32_t end = min(start + BLOCK_STEPS * STEP, choice.visible(token));
    uint32_t place = threadIdx.x / ENTRY_LANES;
    for (uint32_t first = start; first < end; first += STEP) {
        if (threadIdx.x < STEP)
            shared.tokens[threadIdx.x] =
                first + threadIdx.x < end ? choice.pages.token(choice.layout, first + threadIdx.x) : NULL;
        float total = 0;
        for (uint32_t head = 0; head < heads; head += QUERY_ROWS) {
            uint32_t rows = min(heads - head, (uint32_t)QUERY_ROWS);
            auto query_of = [&](uint32_t row) {
                return row < rows ? choice.queries[token] + (head + row) * size : NULL;
            };
            shared.score(query_of, rows, first == start || heads > QUERY_ROWS, choice.layout.keys, 0, NULL);
            for (uint32_t row = threadIdx.x % ENTRY_LANES; row < rows; row += ENTRY_LANES) {
                float score = shared.step.scores[row][place];
                total +=
                    (choice.weights.values ? choice.weights[token][head + row] : 1) * (score < 0 ? 0 : score);
            }
        }
        total = warp_sum<ENTRY_LANES>(total);
        if (threadIdx.x % ENTRY_LANES == 0 && first + place < end)
            choice.ranks[(size_t)token * choice.rank_stride + first + place] = rank_of(total);
    }
}

/* Entries above `rank` win, and so do the first `ties` at it. */
struct Threshold {
    uint32_t rank, ties;
};

struct SelectMemory {
    uint32_t counts[DIGITS];
    Threshold threshold;
    uint32_t above[SELECT_WARPS], level[SELECT_WARPS];
    bool damaged;
};

INLINE Threshold find_threshold(SelectMemory &shared, const uint32_t *ranks, uint32_t count,
                                uint32_t wanted) {
    Threshold found = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < DIGITS)
            shared.counts[threadIdx.x] = 0;
        __syncthreads();
        UNROLL_4
        for (uint32_t i = threadIdx.x; i < count; i += SELECT_THREADS) {
            /* This is a single digit only if the rank's higher bytes are those found so far. */
            uint32_t digit = (ranks[i] ^ found.rank) >> shift;
            if (digit < DIGITS)
                atomicAdd(shared.counts + digit, 1u);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            uint32_t digit = DIGITS - 1;
            for (; shared.counts[digit] < found.ties; digit--)
                found.ties -= shared.counts[digit];
            shared.threshold = {found.rank | digit << shift, found.ties};
        }
        __syncthreads();
        found = shared.threshold;
    }
    return found;
}

/* Each warp lists the winners of one stretch of the entries, after counting those of the stretches before. */
static __global__ void __launch_bounds__(SELECT_THREADS) list_winners(const __grid_constant__ Choice choice) {
    SelectMemory &shared = shared_memory<SelectMemory>();
    const uint32_t *ranks = choice.ranks + (size_t)blockIdx.x * choice.rank_stride;
    uint32_t count = choice.visible(blockIdx.x);
    uint32_t stretch = (count + SELECT_THREADS - 1) / SELECT_THREADS * WARP;
    uint32_t start = warp_index() * stretch;
    uint32_t end = min(start + stretch, count);
    uint32_t above = 0;
    uint32_t level = 0;
    if (threadIdx.x == 0)
        shared.damaged = false;
    Threshold threshold = find_threshold(shared, ranks, count, choice.chosen.columns);
    for (uint32_t i = start + lane_index(); i < end; i += WARP) {
        if (ranks[i] > threshold.rank)
            above++;
        if (ranks[i] == threshold.rank)
            level++;
        if (ranks[i] == DAMAGED_RANK)
            shared.damaged = true;
    }
    above = warp_sum(above);
    level = warp_sum(level);
    if (lane_index() == 0) {
        shared.above[warp_index()] = above;
        shared.level[warp_index()] = level;
    }
    __syncthreads();
    above = warp_sum(lane_index() < warp_index() ? shared.above[lane_index()] : 0);
    level = warp_sum(lane_index() < warp_index() ? shared.level[lane_index()] : 0);
    uint32_t before = (1u << lane_index()) - 1; /* a mask of the lower lanes */
    for (uint32_t first = start; first < end; first += WARP) {
        uint32_t i = first + lane_index();
        bool is_above = i < end && ranks[i] > threshold.rank;
        bool is_level = i < end && ranks[i] == threshold.rank;
        uint32_t aboves = __ballot_sync(ALL_LANES, is_above);
        uint32_t levels = __ballot_sync(ALL_LANES, is_level);
        uint32_t earlier_ties = level + __popc(levels & before);
        uint32_t place = above + __popc(aboves & before) + min(earlier_ties, threshold.ties);
        if (is_above || (is_level && earlier_ties < threshold.ties))
            choice.chosen[blockIdx.x][place] = place == 0 && shared.damaged ? NAN : (float)i;
        above += __popc(aboves);
        level += __popc(levels);
    }
}

template <class Element> static void run(Cuda *cuda, const Choice &choice) {
    dim3 blocks(divide_up(choice.rank_stride, BLOCK_STEPS * ScoreMemory<Element>::STEP), choice.chosen.rows);
    launch<rank_entries<Element>>(cuda, {blocks, SCORE_THREADS, sizeof(ScoreMemory<Element>)}, choice);
    launch<list_winners>(cuda, {dim3(choice.chosen.rows), SELECT_THREADS, sizeof(SelectMemory)}, choice);
}

static void choose(Device *device, Buffer chosen, Buffer queries, Buffer weights, const KvCache *keys,
                   uint32_t position, uint32_t ratio) {
    Cuda *cuda = cuda_of(device);
    uint32_t first = 0;
    while (first < chosen.rows && visible_entries(position + first, ratio) <= chosen.columns)
        first++;
    if (first == chosen.rows)
        return;
    uint32_t entries = visible_entries(position + chosen.rows - 1, ratio);
    size_t batch = min_u64(cuda->scratch_bytes / (entries * sizeof(uint32_t)), MAX_GRID_HEIGHT);
    if (batch == 0)
        return cuda_fail(cuda, "the scores of %u entries do not fit in the working memory; lower the context",
                         entries);
    KvPages pages = cuda_kv_pages(cuda, keys, 0, entries);
    for (; first < chosen.rows; first += batch) {
        size_t tokens = min_u64(chosen.rows - first, batch);
        Choice choice = {rows_of(cuda, buffer_rows(chosen, first, tokens)),
                         rows_of(cuda, buffer_rows(queries, first, tokens)),
                         weights.memory ? rows_of(cuda, buffer_rows(weights, first, tokens)) : Rows{},
                         cuda_kv_layout(keys),
                         position + first,
                         ratio,
                         (uint32_t *)cuda->scratch,
                         entries,
                         pages};
        if (keys->type == KV_F32)
            run<float>(cuda, choice);
        else
            run<half>(cuda, choice);
    }
}

void cuda_fill_choice(SparseOps *ops) {
    ops->choose = choose;
}
