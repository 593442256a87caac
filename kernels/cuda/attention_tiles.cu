/* Attention with a running softmax. A block takes a tile of 64 rows, which read each step of entries
 * together, and up to two slices of their outputs. When that makes too few blocks to fill the GPU, as in
 * decoding, the entries are cut into parts too, and a second kernel merges them. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/fused/chain.cuh"
#include "kernels/cuda/mma/kernels.cuh"
#include "kernels/cuda/scores.cuh"

enum : uint32_t {
    ROW_LANES = SCORE_THREADS / QUERY_ROWS,
    BLOCKS_PER_PROCESSOR = 2, /* More would hide more latency, but leave each thread fewer registers. */
    LEAST_PART_STEPS = 2,     /* Shorter parts would fill more processors, but take longer to merge. */
};

template <class Element> struct AttentionMemory {
    ScoreMemory<Element> tiles;
    PaddedRow<Element, ScoreMemory<Element>::STEP> weights[QUERY_ROWS];
    float factors[QUERY_ROWS][TILE]; /* Each row's factor is repeated, so that it loads as a tile. */
    bool damaged;
};

/* Returns one part's results for one row: the weighted values, then the highest score and the sum of
 * weights. */
INLINE float *partial_row(const Attention &attention, uint32_t part, uint32_t token, uint32_t query_head) {
    size_t row =
        ((size_t)part * attention.out.rows + token) * attention.group * attention.layout.heads + query_head;
    return attention.partials + row * (attention.layout.values.size + 2);
}

/* Adds the head's attention sink, if it has one, to the softmax's denominator. */
INLINE float with_sink(const Attention &attention, uint32_t token, uint32_t query_head, float highest,
                       float sum) {
    return attention.sinks.values ? sum + expf(attention.sinks[token][query_head] - highest) : sum;
}

template <class Element, uint32_t VALUE_SLICES> struct AttentionTile {
    using Memory = ScoreMemory<Element>;
    enum : uint32_t { STEP = Memory::STEP, SLICE = Memory::SLICE, SIDE_TILES = SLICE / 2 / TILE };

    const Attention &attention;
    uint32_t first_row, rows, head, first_value;
    float highest, sum; /* of row threadIdx.x / ROW_LANES; each of its lanes has a share of the sum */
    typename Tiles<Element>::Sums outputs[VALUE_SLICES][SIDE_TILES];

    static __device__ AttentionMemory<Element> &shared() {
        return shared_memory<AttentionMemory<Element>>();
    }

    __device__ __forceinline__ explicit AttentionTile(const Attention &all)
        : attention(all), highest(-INFINITY), sum(0) {
        /* The last tiles see the most, so they start first. */
        uint32_t tile = gridDim.x - 1 - blockIdx.x;
        uint32_t run_tiles = (all.run_rows + QUERY_ROWS - 1) / QUERY_ROWS;
        first_row = tile / run_tiles * all.run_rows + tile % run_tiles * QUERY_ROWS;
        rows = min(all.run_rows - tile % run_tiles * QUERY_ROWS, (uint32_t)QUERY_ROWS);
        head = blockIdx.y % all.layout.heads;
        first_value = blockIdx.y / all.layout.heads * VALUE_SLICES * SLICE;
        UNROLL
        for (uint32_t i = 0; i < VALUE_SLICES * SIDE_TILES; i++)
            outputs[i / SIDE_TILES][i % SIDE_TILES].clear();
    }

    __device__ uint32_t token_of(uint32_t row) const {
        return (first_row + min(row, rows - 1)) / attention.group;
    }

    __device__ uint32_t query_head_of(uint32_t row) const {
        return head * attention.group + (first_row + row) % attention.group;
    }

    __device__ VisibleEntries visible_to_row(const Entries &set, uint32_t row) const {
        return set.visible_at(attention.position + token_of(row));
    }

    /* Returns the entries that any of the tile's rows attends to. */
    __device__ VisibleEntries visible_to_tile(const Entries &set) const {
        VisibleEntries first = visible_to_row(set, 0);
        VisibleEntries last = visible_to_row(set, rows - 1);
        return {first.chosen_count, first.first, last.first - first.first + last.count};
    }

    /* A calibrated cache has no window, so a place in the list is a token, and a step is a page. */
    __device__ bool on_first_page(uint32_t place) const {
        static_assert((uint32_t)ScoreMemory<half>::STEP == KV_PAGE_TOKENS, "a step of halves is a page");
        return attention.first.page && place < KV_PAGE_TOKENS;
    }

    /* Returns the address of entry number `place` of that list, or NULL beyond its end. A chosen block
     * that is NaN or out of range marks the tile as damaged, which makes its output NaN. */
    __device__ const uint8_t *find_token(const Entries &set, uint32_t place) const {
        VisibleEntries visible = visible_to_tile(set);
        if (place >= visible.count)
            return NULL;
        if (on_first_page(place))
            return attention.first.page + place * attention.first.layout.token_bytes;
        if (place >= visible.chosen_count)
            return set.pages.token(attention.layout, visible.first + place - visible.chosen_count);
        uint32_t start = set.by_head ? head * set.chosen.columns : 0;
        float block = set.chosen[token_of(0)][start + place / set.block];
        if (block >= 0 && block < (float)(visible.first / set.block))
            return set.pages.token(attention.layout, (uint32_t)block * set.block + place % set.block);
        shared().damaged = true;
        return NULL;
    }

    /* Adds the relative-position bias to the scores that this thread will weigh. They are not scaled yet. The
     * arguments are those of `weigh`, and the row's last place holds its own token. */
    __device__ __forceinline__ void add_biases(uint32_t first, uint32_t count) {
        const Rows &table = attention.relative_table;
        uint32_t row = threadIdx.x / ROW_LANES;
        const float *features = attention.relative_features[token_of(row)] + query_head_of(row) * table.rows;
        KEEP_LOOP
        for (uint32_t i = threadIdx.x % ROW_LANES; i < STEP; i += ROW_LANES) {
            uint32_t distance = count - 1 - (i - first);
            if (i - first >= count || distance >= table.columns)
                continue;
            float bias = 0;
            KEEP_LOOP
            for (uint32_t feature = 0; feature < table.rows; feature++)
                bias += features[feature] * table[feature][table.columns - 1 - distance];
            shared().tiles.step.scores[row][i] += bias / attention.scale;
        }
    }

    /* Turns one step's scores into softmax weights, and updates the running maximum and sum. This thread's
     * row attends to `count` places of the step from `first` on, and `first` may have wrapped below zero. */
    __device__ __forceinline__ void weigh(uint32_t first, uint32_t count) {
        uint32_t row = threadIdx.x / ROW_LANES;
        uint32_t lane = threadIdx.x % ROW_LANES;
        const float *scores = shared().tiles.step.scores[row];
        float top = highest;
        UNROLL_4
        for (uint32_t i = lane; i < STEP; i += ROW_LANES)
            top = i - first < count ? fmaxf(top, scores[i] * attention.scale) : top;
        top = warp_max<ROW_LANES>(top);
        float kept = top == highest ? 1 : expf(highest - top);
        highest = top;
        sum *= kept;
        UNROLL_4
        for (uint32_t i = lane; i < STEP; i += ROW_LANES) {
            /* A score of minus infinity comes from damage, and must not pass for a weight of zero. */
            float score = scores[i] * attention.scale;
            float weight = i - first < count ? expf(score - top) + 0 * score : 0;
            sum += weight;
            shared().weights[row][i] = rounded<Element>(weight);
        }
        ((float4 *)shared().factors[row])[lane] = {kept, kept, kept, kept};
    }

    __device__ uint32_t tile_column(uint32_t tile) const {
        return (2 * tile + stripe_side()) * TILE;
    }

    /* Rescales one slice of the outputs to the new running maximum, and adds the step's weighted values. */
    __device__ __forceinline__ void add_slice(typename Tiles<Element>::Sums *sums, uint32_t columns) {
        typename Tiles<Element>::Sums kept;
        kept.load(shared().factors + stripe_start(), 0);
        UNROLL
        for (uint32_t i = 0; i < SIDE_TILES; i++)
            sums[i].multiply(kept);
        KEEP_LOOP
        for (uint32_t token = 0; token < STEP; token += TILE) {
            typename Tiles<Element>::Left weights;
            weights.load(shared().weights + stripe_start(), token);
            UNROLL
            for (uint32_t i = 0; i < SIDE_TILES; i++) {
                if (tile_column(i) >= columns)
                    continue;
                typename Tiles<Element>::template Right<false> values;
                values.load(shared().tiles.step.cached + token, tile_column(i));
                sums[i].add(weights, values);
            }
        }
    }

    __device__ __forceinline__ void add_values(const KvPart &values) {
        KEEP_LOOP
        for (uint32_t slice = 0, first = first_value; slice < VALUE_SLICES && first < values.size;
             slice++, first += SLICE) {
            __syncthreads();
            shared().tiles.stage_cached(values, head, first, attention.codebooks);
            __syncthreads();
            /* Registers cannot be indexed by a variable. */
            if (stripe_start() < rows && slice == 0)
                add_slice(outputs[0], values.size - first);
            else if (stripe_start() < rows)
                add_slice(outputs[VALUE_SLICES - 1], values.size - first);
        }
    }

    __device__ __forceinline__ void take_step(const Entries &set, uint32_t place, bool is_first) {
        if (threadIdx.x < STEP)
            shared().tiles.tokens[threadIdx.x] = find_token(set, place + threadIdx.x);
        const KvLayout &layout = on_first_page(place) ? attention.first.layout : attention.layout;
        const Rows &queries = on_first_page(place) ? attention.first_queries : attention.queries;
        auto query_of = [&](uint32_t row) {
            return row < rows ? queries[token_of(row)] + query_head_of(row) * layout.keys.size : NULL;
        };
        bool new_queries = is_first || on_first_page(place - STEP);
        shared().tiles.score(query_of, rows, new_queries, layout.keys, head, attention.codebooks);
        if (stripe_start() < rows) {
            VisibleEntries own = visible_to_row(set, threadIdx.x / ROW_LANES);
            uint32_t first = own.first - visible_to_row(set, 0).first - place;
            if (attention.relative_features.values)
                add_biases(first, own.count);
            weigh(first, own.count);
        }
        add_values(layout.values);
    }

    __device__ uint32_t steps_in(uint32_t set) const {
        return set < attention.set_count ? (visible_to_tile(attention.sets[set]).count + STEP - 1) / STEP : 0;
    }

    __device__ __forceinline__ void take_steps() {
        static_assert(MAX_KEY_SETS == 2, "a step is in the first set or in the second");
        uint32_t early = steps_in(0);
        uint32_t steps = early + steps_in(1);
        uint32_t first = steps * blockIdx.z / gridDim.z;
        uint32_t end = steps * (blockIdx.z + 1) / gridDim.z;
        KEEP_LOOP
        for (uint32_t step = first; step < end; step++) {
            bool in_second_set = step >= early;
            uint32_t step_in_set = in_second_set ? step - early : step;
            take_step(attention.sets[in_second_set ? 1 : 0], step_in_set * STEP, step == first);
        }
    }

    /* Stores, as each row's first factor, the number that its outputs must be multiplied by. */
    __device__ __forceinline__ void finish_rows() {
        uint32_t row = threadIdx.x / ROW_LANES;
        float total = warp_sum<ROW_LANES>(sum) + (shared().damaged ? NAN : 0);
        if (row >= rows || threadIdx.x % ROW_LANES != 0)
            return;
        shared().factors[row][0] =
            attention.partials ? 1
                               : 1 / with_sink(attention, token_of(row), query_head_of(row), highest, total);
        if (attention.partials && first_value == 0) {
            float *tail = partial_row(attention, blockIdx.z, token_of(row), query_head_of(row)) +
                          attention.layout.values.size;
            tail[0] = highest;
            tail[1] = total;
        }
    }

    __device__ __forceinline__ void write_slice(const typename Tiles<Element>::Sums *sums, uint32_t first) {
        uint32_t size = attention.layout.values.size;
        UNROLL
        for (uint32_t i = 0; i < SIDE_TILES; i++)
            sums[i].store(shared().tiles.outputs + stripe_start(), tile_column(i));
        __syncthreads();
        uint32_t column = threadIdx.x % SLICE;
        KEEP_LOOP
        for (uint32_t row = threadIdx.x / SLICE; row < rows && first + column < size;
             row += SCORE_THREADS / SLICE) {
            float *out = attention.partials
                             ? partial_row(attention, blockIdx.z, token_of(row), query_head_of(row))
                             : attention.out[token_of(row)] + query_head_of(row) * size;
            out[first + column] = shared().tiles.outputs[row][column] * shared().factors[row][0];
        }
    }

    __device__ __forceinline__ void run() {
        if (threadIdx.x == 0)
            shared().damaged = false;
        __syncthreads();
        take_steps();
        __syncthreads();
        finish_rows();
        write_slice(outputs[0], first_value);
        if (VALUE_SLICES > 1 && first_value + SLICE < attention.layout.values.size) {
            __syncthreads();
            write_slice(outputs[VALUE_SLICES - 1], first_value + SLICE);
        }
    }
};

/* The sums of a second slice leave registers for only one block on a processor. */
template <class Element, uint32_t VALUE_SLICES>
static __global__ void __launch_bounds__(SCORE_THREADS, VALUE_SLICES == 1 ? BLOCKS_PER_PROCESSOR : 1)
    attend_tiles(const __grid_constant__ Attention attention) {
    AttentionTile<Element, VALUE_SLICES>(attention).run();
}

/* Combines the parts' partial results into one value of the output. */
struct Merge {
    Attention attention;
    uint32_t parts;

    __device__ void operator()(uint32_t token, uint32_t column) const {
        uint32_t size = attention.layout.values.size;
        uint32_t query_head = column / size;
        float highest = -INFINITY;
        float sum = 0;
        float value = 0;
        UNROLL_4
        for (uint32_t part = 0; part < parts; part++)
            highest = fmaxf(highest, partial_row(attention, part, token, query_head)[size]);
        UNROLL_4
        for (uint32_t part = 0; part < parts; part++) {
            const float *partial = partial_row(attention, part, token, query_head);
            float share = expf(partial[size] - highest);
            sum += share * partial[size + 1];
            value += share * partial[column % size];
        }
        attention.out[token][column] = value / with_sink(attention, token, query_head, highest, sum);
    }
};

template <class Element, uint32_t VALUE_SLICES> static void run(Cuda *cuda, Attention &attention) {
    using Memory = ScoreMemory<Element>;
    const KvLayout &layout = attention.layout;
    size_t rows = (size_t)attention.out.rows * attention.group;
    size_t steps = 0;
    dim3 blocks(rows / attention.run_rows * divide_up(attention.run_rows, QUERY_ROWS),
                layout.heads * divide_up(layout.values.size, VALUE_SLICES * Memory::SLICE));
    for (uint32_t i = 0; i < attention.set_count; i++)
        steps += divide_up(attention.sets[i].visible_at(attention.position + attention.out.rows - 1).count,
                           Memory::STEP);
    size_t wanted =
        BLOCKS_PER_PROCESSOR * cuda->gpu.card.processors / max_u64((size_t)blocks.x * blocks.y, 1);
    size_t room = cuda->scratch_bytes / 2 / (rows * layout.heads * (layout.values.size + 2) * sizeof(float));
    blocks.z = max_u64(min_u64(min_u64(wanted, room), steps / LEAST_PART_STEPS), 1);
    if (blocks.z == 1 && cuda_attend_in_registers(cuda, attention))
        return;
    attention.partials = blocks.z > 1 ? (float *)cuda->scratch : NULL;
    launch<attend_tiles<Element, VALUE_SLICES>>(
        cuda, {blocks, SCORE_THREADS, sizeof(AttentionMemory<Element>)}, attention);
    if (attention.partials)
        for_each_input_value(cuda, attention.out, Merge{attention, blocks.z});
}

void cuda_run_attention(Cuda *cuda, Attention &attention) {
    if (attention.layout.keys.bits == 32)
        run<float, 2>(cuda, attention);
    else if (attention.layout.values.size > ScoreMemory<half>::SLICE)
        run<half, 2>(cuda, attention);
    else
        run<half, 1>(cuda, attention);
}
