/* Products with many tokens. A block multiplies 128 rows of weights by a job's 64 tokens: for each step along
 * the columns it unpacks both into shared memory, and each of its eight warps adds to 32 x 32 sums. With a
 * gate, half of the rows are the gate's, so that the activation needs no second pass. */
#include "kernels/cuda/codebook_chunks.cuh"
#include "kernels/cuda/products.cuh"
#include "kernels/cuda/tiles.cuh"

enum : uint32_t { BLOCK_ROWS = 128, THREADS = 256, WARP_SIDE = 2 * TILE, ROW_WARPS = BLOCK_ROWS / WARP_SIDE };

/* Activations can exceed the range of a half, so each row is scaled until its largest value is just below
 * 2^TOP_EXPONENT. */
enum { TOP_EXPONENT = 14 };

template <class Element> union Shared {
    enum : uint32_t { DEPTH = 2 * ENCODED_STEP / sizeof(Element) };
    struct {
        PaddedRow<Element, DEPTH> weights[BLOCK_ROWS], inputs[GEMM_TOKENS];
    } step;
    PaddedRow<float, BLOCK_ROWS> sums[GEMM_TOKENS];
};

/* Returns the factor that undoes a row's scaling. It is stored after the values, which are padded with
 * zeros to whole steps. */
INLINE float &row_factor(const Input &input, uint32_t row) {
    return ((float *)input.encoded(row + 1))[-1];
}

/* Scales one row of the input, and rounds it to 16-bit elements in the operand's workspace. */
template <class Element> struct Encode {
    InputRows rows;

    __device__ void operator()(uint32_t index, uint32_t) const {
        const Input &input = rows.input;
        uint32_t row = rows.row(index);
        uint32_t columns = input.values.columns;
        const float *values = input.values[row];
        float largest = 0;
        UNROLL_4
        for (uint32_t column = threadIdx.x; column < columns; column += blockDim.x)
            largest = fmaxf(largest, fabsf(values[column]));
        uint32_t exponent = max(__float_as_uint(block_max(largest)) >> 23, (uint32_t)TOP_EXPONENT);
        float factor = two_to_the(exponent - TOP_EXPONENT + 1);
        float inverse = 1 / factor;
        uint32_t padded = (columns + ENCODED_STEP - 1) / ENCODED_STEP * ENCODED_STEP;
        for (uint32_t column = 8 * threadIdx.x; column < padded; column += 8 * blockDim.x) {
            Octet octet = load_floats(values + column, columns - min(column, columns));
            UNROLL
            for (int i = 0; i < 8; i++)
                octet.at[i] *= inverse;
            store_octet((Element *)input.encoded(row) + column, octet);
        }
        if (threadIdx.x == 0)
            row_factor(input, row) = factor;
    }
};

template <int TYPE, uint32_t COUNT, class Element>
INLINE void stage_octets(Element *to, const WeightRow &row, uint32_t column, uint32_t columns) {
    UNROLL
    for (uint32_t i = 0; i < COUNT; i += 8) {
        bool inside = column + i < columns;
        if constexpr (sizeof(Element) == 2 && TYPE == (std::is_same_v<Element, half> ? TYPE_F16 : TYPE_BF16))
            *(uint4 *)(to + i) = inside ? __ldg((const uint4 *)(row.codes + 2 * (column + i))) : uint4{};
        else
            store_octet(to + i, inside ? load_octet<TYPE>(row, column + i) : Octet{});
    }
}

INLINE void stage_chunk(half *to, uint32_t type, const WeightRow &row, uint32_t column, uint32_t columns) {
    Chunk chunk = {};
    if (column < columns)
        CodedTypes::visit(type,
                          [&](auto known) { chunk = unpack<decltype(known)::value>(row, column / CHUNK); });
    UNROLL
    for (int first = 0; first < (int)CHUNK; first += 8) {
        Octet octet;
        UNROLL
        for (int i = first; i < first + 8; i++)
            octet.at[i % 8] =
                chunk.scales[i / 16] * signed_byte(chunk.codes[i / 4], i % 4) - chunk.mins[i / 16];
        store_octet(to + first, octet);
    }
}

/* Writes half a step of one row, with zeros beyond its end. */
template <class Element>
INLINE void stage_weights(Element *to, uint32_t type, bool whole_octets, const WeightRow &row,
                          uint32_t column, uint32_t columns) {
    constexpr uint32_t COUNT = Shared<Element>::DEPTH / 2;
    if (FloatTypes::has(type) && !whole_octets) {
        KEEP_LOOP
        for (uint32_t i = 0; i < COUNT; i++)
            to[i] = rounded<Element>(column + i < columns ? load_weight(type, row, column + i) : 0);
    } else if constexpr (std::is_same_v<Element, half>) {
        if (FloatTypes::has(type))
            FloatTypes::visit(type, [&](auto known) {
                stage_octets<decltype(known)::value, COUNT>(to, row, column, columns);
            });
        else
            stage_chunk(to, type, row, column, columns);
    } else {
        stage_octets<sizeof(Element) == 4 ? TYPE_F32 : TYPE_BF16, COUNT>(to, row, column, columns);
    }
}

/* Loads a quarter of a step of one token, to be held in registers while the weights are fetched. */
template <class Element> INLINE Words<8> fetch_inputs(const Input &input, uint32_t row, uint32_t column) {
    if constexpr (sizeof(Element) == 2) {
        return load_words<32, 16>(input.encoded(row) + 2 * column);
    } else {
        uint32_t columns = input.values.columns;
        Octet octet = load_floats(input.values[row] + column, columns - min(column, columns));
        Words<8> words;
        UNROLL
        for (int i = 0; i < 8; i++)
            words.at[i] = __float_as_uint(octet.at[i]);
        return words;
    }
}

/* One warp's sums, with a row for each token and a column for each row of weights. It skips tiles that
 * hold no token. */
template <class Element> struct WarpSums {
    typename Tiles<Element>::Sums sums[2][2];
    uint32_t first_token, first_row, tokens;

    __device__ __forceinline__ explicit WarpSums(uint32_t job_tokens)
        : first_token(warp_index() / ROW_WARPS * WARP_SIDE), first_row(warp_index() % ROW_WARPS * WARP_SIDE),
          tokens(job_tokens) {
        UNROLL
        for (int i = 0; i < 4; i++)
            sums[i / 2][i % 2].clear();
    }

    __device__ __forceinline__ void add(const Shared<Element> &shared) {
        if (first_token >= tokens)
            return;
        UNROLL
        for (uint32_t column = 0; column < Shared<Element>::DEPTH; column += TILE) {
            typename Tiles<Element>::template Right<true> weights[2];
            weights[0].load(shared.step.weights + first_row, column);
            weights[1].load(shared.step.weights + first_row + TILE, column);
            UNROLL
            for (uint32_t i = 0; i < 2; i++) {
                if (first_token + i * TILE >= tokens)
                    continue;
                typename Tiles<Element>::Left inputs;
                inputs.load(shared.step.inputs + first_token + i * TILE, column);
                sums[i][0].add(inputs, weights[0]);
                sums[i][1].add(inputs, weights[1]);
            }
        }
    }

    __device__ __forceinline__ void store(Shared<Element> &shared) const {
        UNROLL
        for (uint32_t i = 0; i < 4; i++)
            sums[i / 2][i % 2].store(shared.sums + first_token + i / 2 * TILE, first_row + i % 2 * TILE);
    }
};

template <class Element>
INLINE void write_block(const Input &input, const ProductJob &job, uint32_t first, uint32_t span) {
    const Shared<Element> &shared = shared_memory<Shared<Element>>();
    uint32_t row = threadIdx.x % span;
    if (first + row >= job.rows)
        return;
    KEEP_LOOP
    for (uint32_t token = threadIdx.x / span; token < job.tokens; token += THREADS / span) {
        float factor = sizeof(Element) == 2 ? row_factor(input, job.input_row(token)) : 1;
        const float *sums = shared.sums[token];
        write_result(job, token, first + row, factor * sums[row], factor * sums[(row + span) % BLOCK_ROWS]);
    }
}

/* A thread whose row or token lies beyond the job's end repeats the last one, and its sums are dropped. */
template <class Element> INLINE void multiply_block(const Products &products) {
    constexpr uint32_t DEPTH = Shared<Element>::DEPTH;
    Shared<Element> &shared = shared_memory<Shared<Element>>();
    const ProductJob &job = products.jobs[blockIdx.y];
    uint32_t span = BLOCK_ROWS / job.matrix_count;
    uint32_t first = blockIdx.x * span;
    if (first >= job.rows)
        return;
    uint32_t slot = threadIdx.x / 2;
    uint32_t weight_column = threadIdx.x % 2 * (DEPTH / 2);
    const Weights &weights = job.matrices[slot / span];
    WeightRow row = weight_row(weights, min(first + slot % span, job.rows - 1), products.codebooks);
    uint32_t token = threadIdx.x / 4;
    uint32_t input_column = threadIdx.x % 4 * (DEPTH / 4);
    uint32_t input_row = job.input_row(min(token, job.tokens - 1u));
    uint32_t columns = products.input.values.columns;
    uint32_t type = weights.type;
    bool whole_octets = weights.whole_octets;
    WarpSums<Element> sums(job.tokens);
    KEEP_LOOP
    for (uint32_t column = 0; column < columns; column += DEPTH) {
        Words<8> inputs = fetch_inputs<Element>(products.input, input_row, column + input_column);
        stage_weights(shared.step.weights[slot] + weight_column, type, whole_octets, row,
                      column + weight_column, columns);
        uint4 *to = (uint4 *)(shared.step.inputs[token] + input_column);
        to[0] = {inputs[0], inputs[1], inputs[2], inputs[3]};
        to[1] = {inputs[4], inputs[5], inputs[6], inputs[7]};
        __syncthreads();
        sums.add(shared);
        __syncthreads();
    }
    sums.store(shared);
    __syncthreads();
    write_block<Element>(products.input, job, first, span);
}

/* Cards before compute capability 8.0 have no BF16 tiles. There that kernel is empty, and is never chosen. */
template <class Element>
static __global__ void __launch_bounds__(THREADS, 2) gemm(const __grid_constant__ Products products) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
    if constexpr (!std::is_same_v<Element, bfloat>)
#endif
        multiply_block<Element>(products);
}

void cuda_encode_floats(Cuda *cuda, const InputRows &rows, RowEncoding encoding) {
    uint32_t size = rows.input.values.columns / 2;
    if (encoding == AS_HALVES)
        for_each_run(cuda, rows.count, 1, size, Encode<half>{rows});
    else
        for_each_run(cuda, rows.count, 1, size, Encode<bfloat>{rows});
}

template <class Element> static void run(Cuda *cuda, const Products &products, const JobExtent &extent) {
    dim3 blocks(divide_up(extent.most_stacked_rows, BLOCK_ROWS), extent.jobs);
    launch<gemm<Element>>(cuda, {blocks, THREADS, sizeof(Shared<Element>)}, products);
}

void cuda_run_gemm(Cuda *cuda, Kernel kernel, const Products &products, const JobExtent &extent) {
    if (kernel == GEMM_HALF)
        run<half>(cuda, products, extent);
    else if (kernel == GEMM_BFLOAT)
        run<bfloat>(cuda, products, extent);
    else
        run<float>(cuda, products, extent);
}
