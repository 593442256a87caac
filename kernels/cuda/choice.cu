/* Chooses the cache entries that score highest for each token, for sparse attention. One kernel writes all
 * scores to the scratch, for as many tokens as fit. The other finds the lowest winning score by radix
 * selection, a byte at a time, and then lists the winners in order. Where blocks are chosen, a kernel in
 * between finds each block's best score. */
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

enum : uint32_t { NO_ENTRY = 0xffffffff };

/* A KeyScoring (kernels/sparse.h), as kernels see it. The entries that compete for a token form a list in
 * ascending order, and their ranks are stored by their places in it. */
struct Choice {
    Rows chosen, queries, weights, candidates;
    KvLayout layout;
    uint32_t position, ratio, block, candidate_block;
    uint32_t choices; /* for each token */
    bool by_head;
    uint32_t *ranks, rank_stride;        /* of entries: a row for each choice of each token */
    uint32_t *block_ranks, block_stride; /* the same of blocks */
    KvPages pages;

    __device__ uint32_t visible(uint32_t token) const {
        return (position + token + 1) / ratio;
    }

    __device__ uint32_t earlier(uint32_t token, uint32_t size) const {
        return (visible(token) - 1) / size;
    }

    __device__ bool has_candidates(uint32_t token) const {
        return candidates.values && earlier(token, candidate_block) > candidates.columns;
    }

    __device__ uint32_t places(uint32_t token) const {
        if (block)
            return earlier(token, block) * block;
        if (!has_candidates(token))
            return visible(token);
        return visible(token) - (earlier(token, candidate_block) - candidates.columns) * candidate_block;
    }

    /* Returns NO_ENTRY where a candidate is damaged. */
    __device__ uint32_t entry_at(uint32_t token, uint32_t place) const {
        if (!has_candidates(token))
            return place;
        uint32_t newest = earlier(token, candidate_block);
        if (place / candidate_block == candidates.columns)
            return newest * candidate_block + place % candidate_block;
        float candidate = candidates[token][place / candidate_block];
        if (candidate >= 0 && candidate < (float)newest)
            return (uint32_t)candidate * candidate_block + place % candidate_block;
        return NO_ENTRY;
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
    uint32_t end = min(start + BLOCK_STEPS * STEP, choice.places(token));
    uint32_t place = threadIdx.x / ENTRY_LANES;
    for (uint32_t first = start; first < end; first += STEP) {
        if (threadIdx.x < STEP) {
            uint32_t entry =
                first + threadIdx.x < end ? choice.entry_at(token, first + threadIdx.x) : NO_ENTRY;
            shared.tokens[threadIdx.x] = entry != NO_ENTRY ? choice.pages.token(choice.layout, entry) : NULL;
        }
        uint32_t *ranks = choice.ranks + (size_t)token * choice.choices * choice.rank_stride + first + place;
        float total = 0;
        for (uint32_t head = 0; head < heads; head += QUERY_ROWS) {
            uint32_t rows = min(heads - head, (uint32_t)QUERY_ROWS);
            auto query_of = [&](uint32_t row) {
                return row < rows ? choice.queries[token] + (head + row) * size : NULL;
            };
            shared.score(query_of, rows, first == start || heads > QUERY_ROWS, choice.layout.keys, 0, NULL);
            for (uint32_t row = threadIdx.x % ENTRY_LANES; row < rows; row += ENTRY_LANES) {
                float score = shared.step.scores[row][place];
                if (choice.by_head && first + place < end)
                    ranks[(size_t)row * choice.rank_stride] = rank_of(score);
                total +=
                    (choice.weights.values ? choice.weights[token][head + row] : 1) * (score < 0 ? 0 : score);
            }
        }
        total = warp_sum<ENTRY_LANES>(total);
        if (!choice.by_head && threadIdx.x % ENTRY_LANES == 0 && first + place < end)
            *ranks = choice.entry_at(token, first + place) == NO_ENTRY ? DAMAGED_RANK : rank_of(total);
    }
}

static void rank_blocks(Cuda *cuda, const Choice &choice) {
    for_each_value(cuda, choice.chosen.rows * choice.choices, choice.block_stride,
                   [=] __device__(uint32_t row, uint32_t block) {
                       if (block >= choice.earlier(row / choice.choices, choice.block))
                           return;
                       const uint32_t *ranks = choice.ranks + (size_t)row * choice.rank_stride;
                       uint32_t best = 0;
                       for (uint32_t i = 0; i < choice.block; i++)
                           best = max(best, ranks[block * choice.block + i]);
                       choice.block_ranks[(size_t)row * choice.block_stride + block] = best;
                   });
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
    uint32_t token = blockIdx.x / choice.choices;
    uint32_t wanted = choice.chosen.columns / choice.choices;
    float *chosen = choice.chosen[token] + blockIdx.x % choice.choices * wanted;
    const uint32_t *ranks = choice.block ? choice.block_ranks + (size_t)blockIdx.x * choice.block_stride
                                         : choice.ranks + (size_t)blockIdx.x * choice.rank_stride;
    uint32_t count = choice.block ? choice.earlier(token, choice.block) : choice.places(token);
    uint32_t stretch = (count + SELECT_THREADS - 1) / SELECT_THREADS * WARP;
    uint32_t start = warp_index() * stretch;
    uint32_t end = min(start + stretch, count);
    uint32_t above = 0;
    uint32_t level = 0;
    if (threadIdx.x == 0)
        shared.damaged = false;
    Threshold threshold = find_threshold(shared, ranks, count, wanted);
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
            chosen[place] = place == 0 && shared.damaged ? NAN : (float)choice.entry_at(token, i);
        above += __popc(aboves);
        level += __popc(levels);
    }
}

template <class Element> static void run(Cuda *cuda, const Choice &choice) {
    dim3 blocks(divide_up(choice.rank_stride, BLOCK_STEPS * ScoreMemory<Element>::STEP), choice.chosen.rows);
    launch<rank_entries<Element>>(cuda, {blocks, SCORE_THREADS, sizeof(ScoreMemory<Element>)}, choice);
    if (choice.block)
        rank_blocks(cuda, choice);
    launch<list_winners>(
        cuda, {dim3(choice.chosen.rows * choice.choices), SELECT_THREADS, sizeof(SelectMemory)}, choice);
}

static void choose(Device *device, Buffer chosen, const KeyScoring *scoring) {
    Cuda *cuda = cuda_of(device);
    Choice choice = {};
    choice.choices = choices_per_token(scoring);
    uint32_t first = 0;
    while (first < chosen.rows && choice_range(scoring, first) <= chosen.columns / choice.choices)
        first++;
    if (first == chosen.rows)
        return;
    uint32_t entries = visible_entries(scoring->position + chosen.rows - 1, scoring->ratio);
    choice.rank_stride = entries;
    if (scoring->candidates.memory)
        choice.rank_stride =
            min_u64(entries, (scoring->candidates.columns + 1ull) * scoring->candidate_block);
    choice.block_stride = scoring->block ? earlier_blocks(entries, scoring->block) : 0;
    size_t token_ranks = (size_t)choice.choices * (choice.rank_stride + choice.block_stride);
    size_t batch = min_u64(cuda->scratch_bytes / (token_ranks * sizeof(uint32_t)), MAX_GRID_HEIGHT);
    if (batch == 0)
        return cuda_fail(cuda, "the scores of %u entries do not fit in the working memory; lower the context",
                         entries);
    choice.layout = cuda_kv_layout(scoring->keys);
    choice.ratio = scoring->ratio;
    choice.block = scoring->block;
    choice.candidate_block = scoring->candidate_block;
    choice.by_head = scoring->by_head;
    choice.ranks = (uint32_t *)cuda->scratch;
    choice.block_ranks = choice.ranks + batch * choice.choices * choice.rank_stride;
    choice.pages = cuda_kv_pages(cuda, scoring->keys, 0, entries);
    for (; first < chosen.rows; first += batch) {
        size_t tokens = min_u64(chosen.rows - first, batch);
        choice.chosen = rows_of(cuda, buffer_rows(chosen, first, tokens));
        choice.queries = rows_of(cuda, buffer_rows(scoring->queries, first, tokens));
        choice.weights = rows_of(cuda, buffer_rows(scoring->weights, first, tokens));
        choice.candidates = rows_of(cuda, buffer_rows(scoring->candidates, first, tokens));
        choice.position = scoring->position + first;
        if (scoring->keys->type == KV_F32)
            run<float>(cuda, choice);
        else
            run<half>(cuda, choice);
    }
}

void cuda_fill_choice(SparseOps *ops) {
    ops->choose = choose;
}
