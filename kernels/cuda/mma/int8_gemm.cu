/* Products of quantised weights with many tokens, on the int8 tensor cores. The arithmetic is the GEMV's: the
 * codes of a chunk of 32 columns give an integer dot product, which is scaled and added to a float sum.
 *
 * A block multiplies 128 rows by a job's 64 tokens, two chunks at a step. Shared memory has two buffers:
 * while the warps multiply one step, the next one's inputs are on their way and its weights are unpacked.
 * With a gate, half of the rows are the gate's. */
#include "kernels/cuda/codebook_chunks.cuh"
#include "kernels/cuda/mma/instructions.cuh"
#include "kernels/cuda/mma/kernels.cuh"

namespace {

enum : uint32_t {
    BLOCK_ROWS = 128,
    STEP_CHUNKS = 2,
    THREADS = BLOCK_ROWS * STEP_CHUNKS,
    /* A warp has 2 x 2 tiles of 16 rows by 16 tokens. */
    TILE_SIDE = MMA_ROWS,
    WARP_TILES = 2,
    ROW_WARPS = BLOCK_ROWS / (WARP_TILES * TILE_SIDE),
    /* Weights are prefetched four steps ahead, which should be longer than a read of VRAM takes. */
    PREFETCH_CHUNKS = 8,
};

/* These lists only save arithmetic. A type that is on neither is still multiplied correctly. */
using TypesWithOneScale =
    TypeList<TYPE_Q8_0, TYPE_Q4_0, TYPE_Q4_1, TYPE_Q5_0, TYPE_Q5_1, TYPE_MXFP4, TYPE_IQ4_NL, TYPE_Q4_K,
             TYPE_Q5_K, TYPE_IQ4_XS, TYPE_IQ3_S, TYPE_IQ3_XXS, TYPE_IQ2_XXS, TYPE_IQ1_S, TYPE_AFFINE4,
             TYPE_AFFINE8, TYPE_INT4, TYPE_FP4, TYPE_Q2_0>;
using TypesWithoutMins =
    TypeList<TYPE_Q8_0, TYPE_Q4_0, TYPE_Q5_0, TYPE_MXFP4, TYPE_IQ4_NL, TYPE_Q3_K, TYPE_Q6_K, TYPE_IQ4_XS,
             TYPE_IQ3_S, TYPE_IQ3_XXS, TYPE_IQ2_S, TYPE_IQ2_XS, TYPE_IQ2_XXS, TYPE_INT4, TYPE_FP4, TYPE_NVFP4,
             TYPE_NVFP4_SCALED, TYPE_NVFP4_PLANAR>;

/* Some of those have no min only once this number, the code that stands for zero, is taken from each code. */
constexpr __device__ uint32_t zero_code(int type) {
    switch (type) {
    case TYPE_Q3_K: return 4;
    case TYPE_Q4_0:
    case TYPE_INT4: return 8;
    case TYPE_Q5_0: return 16;
    case TYPE_Q6_K: return 32;
    default: return 0;
    }
}

/* Converting an integer to a float is slow on some cards. So each dot product starts from the bits of this
 * float, whose last place is 1, and ends as the bits of the float DOT_BIAS + dot. */
#define DOT_BIAS 0x1.8p23f

/* Without its last two bits a scale times DOT_BIAS is exact, so one fused multiply-add can both remove the
 * bias and apply the scale. */
INLINE float shortened(float scale) {
    return __uint_as_float(__float_as_uint(scale) & ~3u);
}

/* One chunk of each row, in the planes of an encoded input: the first 16 codes, the other 16, and the
 * factors. A token's factors are its scale and its halves' sums. A weight row's are each half's scale and
 * min. */
template <uint32_t ROWS> struct StagedChunks {
    uint4 codes[2][ROWS];
    float4 factors[ROWS];
    uint4 padding[4]; /* Neighbouring threads write the same row of two chunks, and so meet other banks. */
};

union BlockMemory {
    struct {
        StagedChunks<BLOCK_ROWS> weights[STEP_CHUNKS];
        StagedChunks<GEMM_TOKENS> inputs[STEP_CHUNKS];
    } buffers[2];
    float sums[GEMM_TOKENS][BLOCK_ROWS + 4];
};

/* For each type, the bytes that PREFETCH_CHUNKS chunks take in its plane of codes. */
struct PrefetchSpans {
    uint16_t bytes[TYPE_COUNT];
};

INLINE void start_input_copy(StagedChunks<GEMM_TOKENS> &to, uint32_t token, const uint4 *encoded,
                             uint32_t plane_chunks) {
    start_copy(&to.codes[0][token], encoded);
    start_copy(&to.codes[1][token], encoded + plane_chunks);
    start_copy((uint4 *)&to.factors[token], encoded + 2 * plane_chunks);
}

template <int TYPE> INLINE Chunk unpack_around_zero(const WeightRow &row, uint32_t index) {
    Chunk chunk = unpack<TYPE>(row, index);
    if constexpr (zero_code(TYPE) != 0) {
        /* Adding 128 too keeps each byte from borrowing, and flipping the top bit takes that off again. */
        UNROLL
        for (int i = 0; i < 8; i++)
            chunk.codes[i] = (chunk.codes[i] + (128 - zero_code(TYPE)) * LOW_BITS) ^ TOP_BITS;
        chunk.mins[0] = chunk.mins[1] = 0;
    }
    return chunk;
}

INLINE void stage_weights(StagedChunks<BLOCK_ROWS> &to, uint32_t slot, uint32_t type, const WeightRow &row,
                          uint32_t index) {
    Chunk chunk = {};
    CodedTypes::visit(type,
                      [&](auto known) { chunk = unpack_around_zero<decltype(known)::value>(row, index); });
    to.codes[0][slot] = {chunk.codes[0], chunk.codes[1], chunk.codes[2], chunk.codes[3]};
    to.codes[1][slot] = {chunk.codes[4], chunk.codes[5], chunk.codes[6], chunk.codes[7]};
    to.factors[slot] = {shortened(chunk.scales[0]), chunk.mins[0], shortened(chunk.scales[1]), chunk.mins[1]};
}

/* The columns that share their factors. */
enum ChunkSpan { FIRST_HALF, SECOND_HALF, WHOLE_CHUNK };

struct RowFactors {
    float scale, min;
};

struct TokenFactors {
    float scale, sum;
};

template <ChunkSpan SPAN> INLINE TokenFactors token_factors(const float4 &staged) {
    if constexpr (SPAN == WHOLE_CHUNK)
        return {staged.x, staged.y + staged.z};
    else
        return {staged.x, SPAN == FIRST_HALF ? staged.y : staged.z};
}

/* Takes one chunk of 16 rows and of 8 tokens. */
template <ChunkSpan SPAN> INLINE Words<4> biased_dots(const uint32_t *weights, const uint32_t *inputs) {
    uint32_t bias = __float_as_uint(DOT_BIAS);
    Words<4> dots = {bias, bias, bias, bias};
    if constexpr (SPAN == WHOLE_CHUNK)
        mma_bytes_k32(dots.at, weights, inputs);
    else
        mma_bytes_k16(dots.at, weights + 2 * SPAN, inputs + SPAN);
    return dots;
}

/* One warp's sums. Two warps share the same rows and take every other tile of tokens, so that both have work
 * in a short job. Whatever shared memory holds for a token beyond the job's end reaches only that token's
 * sums, which are dropped. */
struct WarpSums {
    /* By tile of tokens, tile of rows, and the first or second 8 tokens. */
    float sums[WARP_TILES][WARP_TILES][2][4];
    uint32_t tokens;

    static __device__ uint32_t first_row(uint32_t tile) {
        return (warp_index() % ROW_WARPS * WARP_TILES + tile) * TILE_SIDE;
    }

    static __device__ uint32_t first_token(uint32_t tile) {
        return (tile * WARP_TILES + warp_index() / ROW_WARPS) * TILE_SIDE;
    }

    /* Adds the products of a tile of tokens and both tiles of rows, over the columns that SPAN names. */
    template <ChunkSpan SPAN, bool HAS_MINS>
    __device__ __forceinline__ void add_tokens(uint32_t tile, const uint32_t (*weight_codes)[4],
                                               const RowFactors (*rows)[2],
                                               const StagedChunks<GEMM_TOKENS> &inputs) {
        uint32_t input_codes[4];
        TilePiece piece = piece_by_halves();
        load_matrices(input_codes, &inputs.codes[piece.half][first_token(tile) + piece.row]);
        UNROLL
        for (uint32_t side = 0; side < 2; side++) {
            const float4 *factors = inputs.factors + first_token(tile) + side * MMA_COLUMNS + sum_column(0);
            TokenFactors token[2] = {token_factors<SPAN>(factors[0]), token_factors<SPAN>(factors[1])};
            UNROLL
            for (uint32_t row_tile = 0; row_tile < WARP_TILES; row_tile++) {
                Words<4> dots = biased_dots<SPAN>(weight_codes[row_tile], input_codes + 2 * side);
                UNROLL
                for (uint32_t i = 0; i < 4; i++) {
                    RowFactors row = rows[row_tile][i / 2];
                    float &sum = sums[tile][row_tile][side][i];
                    sum +=
                        fmaf(__uint_as_float(dots[i]), row.scale, -DOT_BIAS * row.scale) * token[i % 2].scale;
                    if constexpr (HAS_MINS)
                        sum -= row.min * token[i % 2].sum;
                }
            }
        }
    }

    template <ChunkSpan SPAN, bool HAS_MINS>
    __device__ __forceinline__ void add(const StagedChunks<BLOCK_ROWS> &weights,
                                        const StagedChunks<GEMM_TOKENS> &inputs) {
        uint32_t codes[WARP_TILES][4];
        RowFactors rows[WARP_TILES][2];
        UNROLL
        for (uint32_t tile = 0; tile < WARP_TILES; tile++) {
            TilePiece piece = piece_by_rows();
            load_matrices(codes[tile], &weights.codes[piece.half][first_row(tile) + piece.row]);
            UNROLL
            for (uint32_t i = 0; i < 2; i++) {
                const float4 &halves = weights.factors[first_row(tile) + sum_row(2 * i)];
                rows[tile][i] =
                    SPAN == SECOND_HALF ? RowFactors{halves.z, halves.w} : RowFactors{halves.x, halves.y};
            }
        }
        UNROLL
        for (uint32_t tile = 0; tile < WARP_TILES; tile++)
            if (first_token(tile) < tokens)
                add_tokens<SPAN, HAS_MINS>(tile, codes, rows, inputs);
    }

    template <bool HAS_MINS>
    __device__ __forceinline__ void add_chunk(const StagedChunks<BLOCK_ROWS> &weights,
                                              const StagedChunks<GEMM_TOKENS> &inputs, bool has_one_scale) {
        if (has_one_scale) {
            add<WHOLE_CHUNK, HAS_MINS>(weights, inputs);
        } else {
            add<FIRST_HALF, HAS_MINS>(weights, inputs);
            add<SECOND_HALF, HAS_MINS>(weights, inputs);
        }
    }

    __device__ __forceinline__ void store(BlockMemory &shared) const {
        UNROLL
        for (uint32_t tile = 0; tile < WARP_TILES * WARP_TILES; tile++) {
            UNROLL
            for (uint32_t i = 0; i < 8; i++) {
                uint32_t token = first_token(tile / WARP_TILES) + i / 4 * MMA_COLUMNS + sum_column(i % 4);
                uint32_t row = first_row(tile % WARP_TILES) + sum_row(i % 4);
                shared.sums[token][row] = sums[tile / WARP_TILES][tile % WARP_TILES][i / 4][i % 4];
            }
        }
    }
};

template <class List> INLINE bool has_all(const ProductJob &job) {
    return List::has(job.matrices[0].type) && List::has(job.matrices[job.matrix_count - 1].type);
}

/* At each step a thread stages one chunk of row `slot` of the weights, and of token `slot` if there is one.
 * In place of a row beyond the job's end it repeats the last. */
INLINE void sum_block(const Products &products, const PrefetchSpans &spans, const ProductJob &job,
                      uint32_t first_row, uint32_t rows) {
    BlockMemory &shared = shared_memory<BlockMemory>();
    uint32_t slot = threadIdx.x / STEP_CHUNKS;
    uint32_t part = threadIdx.x % STEP_CHUNKS;
    const Weights &weights = job.matrices[slot / rows];
    WeightRow row = weight_row(weights, min(first_row + slot % rows, job.rows - 1), products.codebooks);
    uint32_t type = weights.type;
    uint32_t span_bytes = spans.bytes[type];
    const uint4 *encoded =
        slot < job.tokens ? (const uint4 *)products.input.encoded(job.input_row(slot)) : NULL;
    uint32_t chunks = products.input.values.columns / CHUNK;
    bool has_one_scale = has_all<TypesWithOneScale>(job);
    bool has_mins = !has_all<TypesWithoutMins>(job);
    WarpSums sums = {{}, job.tokens};

    /* Each round stages the step that starts at chunk `next`, and multiplies the step before it. */
    KEEP_LOOP
    for (uint32_t next = 0; next < chunks + STEP_CHUNKS; next += STEP_CHUNKS) {
        auto &filled = shared.buffers[next / STEP_CHUNKS % 2];
        const auto &ready = shared.buffers[(next / STEP_CHUNKS + 1) % 2];
        uint32_t index = next + part;
        if (index + PREFETCH_CHUNKS < chunks)
            prefetch(row.codes + index * span_bytes / PREFETCH_CHUNKS + span_bytes);
        if (index < chunks && encoded)
            start_input_copy(filled.inputs[part], slot, encoded + index, chunks);
        if (index < chunks)
            stage_weights(filled.weights[part], slot, type, row, index);
        uint32_t ready_chunks = next > 0 ? min(chunks - (next - STEP_CHUNKS), (uint32_t)STEP_CHUNKS) : 0;
        KEEP_LOOP
        for (uint32_t i = 0; i < ready_chunks && WarpSums::first_token(0) < sums.tokens; i++) {
            if (has_mins)
                sums.add_chunk<true>(ready.weights[i], ready.inputs[i], has_one_scale);
            else
                sums.add_chunk<false>(ready.weights[i], ready.inputs[i], has_one_scale);
        }
        wait_for_copies();
        __syncthreads();
    }
    sums.store(shared);
    __syncthreads();
}

} // namespace

static __global__ void __launch_bounds__(THREADS, 2)
    int8_gemm(const __grid_constant__ Products products, const __grid_constant__ PrefetchSpans spans) {
    const ProductJob &job = products.jobs[blockIdx.y];
    uint32_t rows = BLOCK_ROWS / job.matrix_count;
    uint32_t first_row = blockIdx.x * rows;
    if (!COMPILES_MMA || first_row >= job.rows)
        return;
    sum_block(products, spans, job, first_row, rows);

    /* The sums pass through shared memory so that a value meets its gate, and a warp writes whole lines. */
    uint32_t row = threadIdx.x % rows;
    KEEP_LOOP
    for (uint32_t token = threadIdx.x / rows; token < job.tokens && first_row + row < job.rows;
         token += THREADS / rows) {
        const float *sums = shared_memory<BlockMemory>().sums[token];
        write_result(job, token, first_row + row, sums[row], sums[(row + rows) % BLOCK_ROWS]);
    }
}

bool cuda_int8_gemm_takes(const Cuda *cuda, const Product *product) {
    return cuda->gpu.fast_paths[FAST_INT8_GEMM] && cuda->gpu.card.capability >= GPU_MMA_CAPABILITY &&
           CodedTypes::has(product->weights->type) &&
           (!product->gate || CodedTypes::has(product->gate->type));
}

void cuda_run_int8_gemm(Cuda *cuda, const Products &products, const JobExtent &extent) {
    PrefetchSpans spans;
    for (int type = 0; type < TYPE_COUNT; type++)
        spans.bytes[type] = type_row_bytes((WeightType)type, PREFETCH_CHUNKS * CHUNK);
    dim3 blocks(divide_up(extent.most_stacked_rows, BLOCK_ROWS), extent.jobs);
    launch<int8_gemm>(cuda, {blocks, THREADS, sizeof(BlockMemory)}, products, spans);
}
