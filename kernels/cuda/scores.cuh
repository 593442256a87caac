/* Has one block compute the dot products of up to 64 queries with one step of cached keys (64 keys, or 32
 * of an f32 cache). The elements are floats for an f32 cache and otherwise halves. Heads of any size pass
 * through shared memory a slice at a time. */
#ifndef KERNELS_CUDA_SCORES_CUH
#define KERNELS_CUDA_SCORES_CUH

#include "kernels/cuda/kv.cuh"
#include "kernels/cuda/tiles.cuh"

enum : uint32_t { QUERY_ROWS = 64, SCORE_THREADS = 256 };

/* Two warps share each stripe of 16 queries, and take one side of its columns each. */
INLINE uint32_t stripe_start() {
    return warp_index() / 2 * TILE;
}

INLINE uint32_t stripe_side() {
    return warp_index() % 2;
}

template <class Element> struct ScoreMemory {
    enum : uint32_t { STEP = 128 / sizeof(Element), SLICE = 2 * STEP, SLICE_OCTETS = SLICE / 8 };

    const uint8_t *tokens[STEP]; /* NULL where the step has none */
    union {
        struct {
            PaddedRow<Element, SLICE> queries[QUERY_ROWS];
            union {
                PaddedRow<Element, SLICE> cached[STEP];
                PaddedRow<float, STEP> scores[QUERY_ROWS];
            };
        } step;
        PaddedRow<float, SLICE> outputs[QUERY_ROWS];
    };

    /* Calls stage(row, column) for each octet of the whole tiles that hold `columns`. */
    template <uint32_t ROWS, class Stage>
    static __device__ __forceinline__ void each_octet(uint32_t columns, Stage stage) {
        uint32_t column = threadIdx.x % SLICE_OCTETS * 8;
        if (column / TILE * TILE >= columns)
            return;
        UNROLL
        for (uint32_t row = 0; row < ROWS; row += SCORE_THREADS / SLICE_OCTETS)
            stage(row + threadIdx.x / SLICE_OCTETS, column);
    }

    /* Copies one slice of the queries to shared memory. query_of(row) returns a query, or NULL beyond the
     * last. */
    template <class QueryOf>
    __device__ __forceinline__ void stage_queries(QueryOf query_of, uint32_t size, uint32_t first) {
        each_octet<QUERY_ROWS>(size - first, [&](uint32_t row, uint32_t column) {
            const float *query = query_of(row);
            uint32_t at = first + column;
            store_octet(step.queries[row] + column,
                        query && at < size ? load_floats(query + at, size - at) : Octet{});
        });
    }

    /* Absent tokens become zeros: their pages may hold anything, and a weight of zero does not cancel a NaN.
     */
    template <class Load>
    __device__ __forceinline__ void stage_with(const KvPart &part, uint32_t head, uint32_t first, Load load) {
        uint32_t offset = part.offset + head * part.head_bytes;
        each_octet<STEP>(part.size - first, [&](uint32_t token, uint32_t column) {
            uint32_t at = first + column;
            using Loaded = decltype(load(tokens[0], 0));
            store_octet(step.cached[token] + column,
                        tokens[token] && at < part.size ? load(tokens[token] + offset, at) : Loaded{});
        });
    }

    __device__ __forceinline__ void stage_cached(const KvPart &part, uint32_t head, uint32_t first,
                                                 const Codebooks *codebooks) {
        using Row = const uint8_t *;
        if constexpr (sizeof(Element) == 4)
            stage_with(part, head, first, [&](Row row, uint32_t at) {
                return load_floats((const float *)row + at, part.size - at);
            });
        else if (part.direct)
            stage_with(part, head, first,
                       [](Row row, uint32_t at) { return __ldg((const uint4 *)(row + 2 * at)); });
        else if (part.bits == 16)
            stage_with(part, head, first,
                       [&](Row row, uint32_t at) { return load_kv_halves(row, at, part.size - at); });
        else if (part.bits == 8)
            stage_with(part, head, first, [&](Row row, uint32_t at) { return load_kv_bytes(part, row, at); });
        else
            stage_with(part, head, first, [&](Row row, uint32_t at) {
                Octet levels = load_kv_levels(part, row, at, codebooks);
                /* Where there are centres, a step is a page, so its first token's address is the page's. */
                return part.centres
                           ? add_kv_centre(levels, tokens[0] + part.centres + 2 * (head * part.size + at))
                           : levels;
            });
    }

    /* Computes step.scores for the keys of `tokens`, with a barrier first and last. Queries that fit in
     * one slice stay in shared memory from call to call, unless `new_queries` is set. */
    template <class QueryOf>
    __device__ __forceinline__ void score(QueryOf query_of, uint32_t rows, bool new_queries,
                                          const KvPart &keys, uint32_t head, const Codebooks *codebooks) {
        constexpr uint32_t SIDE = STEP / 2;
        constexpr uint32_t SIDE_TILES = SIDE / TILE;
        typename Tiles<Element>::Sums sums[SIDE_TILES];
        UNROLL
        for (uint32_t i = 0; i < SIDE_TILES; i++)
            sums[i].clear();
        __syncthreads();
        KEEP_LOOP
        for (uint32_t first = 0; first < keys.size; first += SLICE) {
            if (new_queries || keys.size > SLICE)
                stage_queries(query_of, keys.size, first);
            stage_cached(keys, head, first, codebooks);
            __syncthreads();
            uint32_t columns = stripe_start() < rows ? min(keys.size - first, (uint32_t)SLICE) : 0;
            KEEP_LOOP
            for (uint32_t column = 0; column < columns; column += TILE) {
                typename Tiles<Element>::Left queries;
                queries.load(step.queries + stripe_start(), column);
                UNROLL
                for (uint32_t i = 0; i < SIDE_TILES; i++) {
                    typename Tiles<Element>::template Right<true> some_keys;
                    some_keys.load(step.cached + stripe_side() * SIDE + i * TILE, column);
                    sums[i].add(queries, some_keys);
                }
            }
            __syncthreads();
        }
        UNROLL
        for (uint32_t i = 0; i < SIDE_TILES; i++)
            sums[i].store(step.scores + stripe_start(), stripe_side() * SIDE + i * TILE);
        __syncthreads();
    }
};

#endif
