/* Products with few tokens, whose limit is reading the weights. A warp takes two rows, so that each input it
 * loads serves twice, and its lanes take neighbouring pieces of them, so that its loads are contiguous. There
 * is no shared memory and no barrier: many resident warps hide the latency. */
#include "kernels/cuda/codebook_chunks.cuh"
#include "kernels/cuda/products.cuh"

enum : uint32_t { WARP_ROWS = 2, WARPS = 4, THREADS = WARPS * WARP, CHUNK_LANES = CHUNK / 4 };

/* For quantised weights the input is encoded as signed bytes. An encoded row has three planes, each with
 * 16 bytes for every chunk: the chunk's first 16 codes, its other 16 codes, and these factors. */
struct alignas(16) InputFactors {
    float scale, sums[2]; /* of each half's codes, times the scale */
};

/* The inverse of a smaller scale may overflow. */
#define SMALLEST_SCALE 1e-30f

/* A lane encodes four values. A value that is not finite makes its scale NaN. */
static __global__ void encode_codes(const __grid_constant__ InputRows rows) {
    const Input &input = rows.input;
    uint32_t row = rows.row(blockIdx.x);
    uint32_t chunks = input.values.columns / CHUNK;
    uint32_t quad = blockIdx.y * blockDim.x + threadIdx.x;
    uint32_t chunk = quad / CHUNK_LANES;
    uint32_t part = quad % CHUNK_LANES;
    float values[4];
    float largest = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
        values[i] = chunk < chunks ? input.values[row][4 * quad + i] : 0;
        largest = fmaxf(largest, isnan(values[i]) ? INFINITY : fabsf(values[i]));
    }
    float scale = warp_max<CHUNK_LANES>(largest) / 127;
    float inverse = scale > SMALLEST_SCALE ? 1 / scale : 0;
    scale += 0 * scale; /* This turns infinity into NaN. */
    uint32_t codes = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        codes |= (uint32_t)(__float2int_rn(values[i] * inverse) & 255) << 8 * i;
    int sum = warp_sum<CHUNK_LANES / 2>(__dp4a((int)codes, (int)LOW_BITS, 0));
    int other_sum = __shfl_xor_sync(ALL_LANES, sum, CHUNK_LANES / 2);
    if (chunk >= chunks)
        return;
    ((uint32_t *)input.encoded(row))[(part / 4 * chunks + chunk) * 4 + part % 4] = codes;
    if (part == 0)
        ((InputFactors *)input.encoded(row))[2 * chunks + chunk] = {
            scale, {scale * (float)sum, scale * (float)other_sum}};
}

/* One matrix's share of a warp's work. Each lane sums some of the columns. */
template <int TOKENS> struct Dots {
    const Input &input;
    WeightRow rows[WARP_ROWS];
    uint32_t input_rows[TOKENS], tokens;
    float sums[WARP_ROWS][TOKENS];

    __device__ __forceinline__ void add_chunks(const Chunk *weights, int token, uint32_t index) {
        uint32_t chunks = input.values.columns / CHUNK;
        const uint8_t *encoded = input.encoded(input_rows[token]) + 16 * index;
        Words<4> factors = load_words<16, 16>(encoded + 32 * chunks);
        UNROLL
        for (int half = 0; half < 2; half++) {
            Words<4> codes = load_words<16, 16>(encoded + 16 * half * chunks);
            UNROLL
            for (uint32_t row = 0; row < WARP_ROWS; row++) {
                int dot = 0;
                UNROLL
                for (int i = 0; i < 4; i++)
                    dot = __dp4a((int)weights[row].codes[4 * half + i], (int)codes[i], dot);
                sums[row][token] += weights[row].scales[half] * __uint_as_float(factors[0]) * (float)dot -
                                    weights[row].mins[half] * __uint_as_float(factors[1 + half]);
            }
        }
    }

    template <int TYPE> __device__ __forceinline__ void add_coded() {
        KEEP_LOOP
        for (uint32_t index = lane_index(); index < input.values.columns / CHUNK; index += WARP) {
            Chunk weights[WARP_ROWS] = {unpack<TYPE>(rows[0], index), unpack<TYPE>(rows[1], index)};
            UNROLL
            for (uint32_t token = 0; token < TOKENS; token++)
                if (token == 0 || token < tokens)
                    add_chunks(weights, token, index);
        }
    }

    template <int TYPE> __device__ __forceinline__ void add_octets() {
        KEEP_LOOP
        for (uint32_t column = 8 * lane_index(); column < input.values.columns; column += 8 * WARP) {
            Octet weights[WARP_ROWS] = {load_octet<TYPE>(rows[0], column), load_octet<TYPE>(rows[1], column)};
            UNROLL
            for (uint32_t token = 0; token < TOKENS; token++) {
                if (token > 0 && token >= tokens)
                    continue;
                const float *from = input.values[input_rows[token]] + column;
                Octet values = octet_of_floats(load_words<32, 16>((const uint8_t *)from));
                UNROLL
                for (int i = 0; i < 8 * (int)WARP_ROWS; i++)
                    sums[i / 8][token] += weights[i / 8].at[i % 8] * values.at[i % 8];
            }
        }
    }

    __device__ __forceinline__ void add_singly(uint32_t type) {
        KEEP_LOOP
        for (uint32_t column = lane_index(); column < input.values.columns; column += WARP) {
            UNROLL
            for (uint32_t row = 0; row < WARP_ROWS; row++) {
                float weight = load_weight(type, rows[row], column);
                UNROLL
                for (uint32_t token = 0; token < TOKENS; token++)
                    sums[row][token] += weight * input.values[input_rows[token]][column];
            }
        }
    }

    __device__ __forceinline__ void add(const Weights &weights) {
        bool aligned_input = (uintptr_t)input.values.values % 16 == 0 && input.values.stride % 4 == 0;
        if (FloatTypes::has(weights.type) && !(weights.whole_octets && aligned_input))
            return add_singly(weights.type);
        FloatTypes::visit(weights.type, [&](auto type) { add_octets<decltype(type)::value>(); });
        CodedTypes::visit(weights.type, [&](auto type) { add_coded<decltype(type)::value>(); });
    }
};

/* Returns to each lane the sum for row `lane / TOKENS` and token `lane % TOKENS`. In place of rows and
 * tokens beyond the job's end, the last one is repeated. */
template <int TOKENS>
INLINE float warp_products(const Products &products, const ProductJob &job, const Weights &weights,
                           uint32_t first) {
    Dots<TOKENS> dots = {products.input, {}, {}, job.tokens, {}};
    UNROLL
    for (uint32_t row = 0; row < WARP_ROWS; row++)
        dots.rows[row] = weight_row(weights, min(first + row, job.rows - 1), products.codebooks);
    UNROLL
    for (uint32_t token = 0; token < TOKENS; token++)
        dots.input_rows[token] = job.input_row(min(token, dots.tokens - 1));
    dots.add(weights);
    float kept = 0;
    UNROLL
    for (uint32_t i = 0; i < WARP_ROWS * TOKENS; i++) {
        float sum = i % TOKENS < dots.tokens ? warp_sum(dots.sums[i / TOKENS][i % TOKENS]) : 0;
        kept = i == lane_index() ? sum : kept;
    }
    return kept;
}

/* The type is chosen inside the kernel, so that one launch serves products of several. */
template <int TOKENS>
static __global__ void __launch_bounds__(THREADS, TOKENS == 1 ? 6 : 4)
    gemv(const __grid_constant__ Products products) {
    const ProductJob &job = products.jobs[blockIdx.y];
    uint32_t first = (blockIdx.x * WARPS + warp_index()) * WARP_ROWS;
    if (first >= job.rows)
        return;
    float value = 0;
    float gate = 0;
    /* The gate, if there is one, goes first. A loop keeps the kernel to one copy of the unpackers. */
    KEEP_LOOP
    for (uint32_t i = job.matrix_count; i-- > 0;) {
        gate = value;
        value = warp_products<TOKENS>(products, job, job.matrices[i], first);
    }
    uint32_t row = lane_index() / TOKENS;
    uint32_t token = lane_index() % TOKENS;
    if (row < WARP_ROWS && first + row < job.rows && token < job.tokens)
        write_result(job, token, first + row, value, gate);
}

void cuda_encode_codes(Cuda *cuda, const InputRows &rows) {
    dim3 blocks(rows.count, divide_up(rows.input.values.columns, 4 * THREADS));
    launch<encode_codes>(cuda, {blocks, THREADS, 0}, rows);
}

void cuda_run_gemv(Cuda *cuda, const Products &products, const JobExtent &extent) {
    Grid grid = {dim3(divide_up(extent.most_rows, WARPS * WARP_ROWS), extent.jobs), THREADS, 0};
    if (extent.most_tokens == 1)
        launch<gemv<1>>(cuda, grid, products);
    else
        launch<gemv<GEMV_TOKENS>>(cuda, grid, products);
}
