/* Products with few tokens, whose limit is reading the weights. A warp takes two rows, so that each input it
 * loads serves twice, and its lanes take neighbouring pieces of them, so that its loads are contiguous. There
 * is no shared memory and no barrier: many resident warps hide the latency. */
#include "kernels/cuda/codebook_chunks.cuh"
#include "kernels/cuda/fused/chain.cuh"

enum : uint32_t { WARP_ROWS = 2, WARPS = 4, THREADS = WARPS * WARP };

static __global__ void encode_codes(const __grid_constant__ InputRows rows) {
    encode_quad(rows.input, rows.row(blockIdx.x), blockIdx.y * blockDim.x + threadIdx.x);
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

/* The last of the warps that share a chunk of a job's outputs encodes it, for each token. */
INLINE void encode_outputs(const Products &products, const ProductJob &job, uint32_t chunk) {
    __syncwarp();
    uint32_t *counter = products.arrivals + blockIdx.y * MOST_HELD_CHUNKS + chunk;
    bool last = lane_index() == 0 && arrives_last(counter, CHUNK / WARP_ROWS);
    __syncwarp();
    if (__ballot_sync(ALL_LANES, last) == 0)
        return;
    KEEP_LOOP
    for (uint32_t token = 0; token < job.tokens; token++)
        encode_chunk(products.next, job.out + (size_t)token * job.out_stride, chunk);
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
    if (products.next.workspace && job.is_activated())
        encode_outputs(products, job, first / CHUNK);
}

void cuda_encode_codes(Cuda *cuda, const InputRows &rows) {
    size_t values = (size_t)rows.count * rows.input.values.columns;
    if (cuda_hold(cuda, CodeStep{rows}, values, values / 4))
        return;
    dim3 blocks(rows.count, divide_up(rows.input.values.columns, 4 * THREADS));
    launch<encode_codes>(cuda, {blocks, THREADS, 0}, rows);
}

void cuda_launch_gemv(Cuda *cuda, Products products, const JobExtent &extent, const Input &next) {
    products.next = next;
    products.arrivals = cuda->arrivals;
    Grid grid = {dim3(divide_up(extent.most_rows, WARPS * WARP_ROWS), extent.jobs), THREADS, 0};
    if (extent.most_tokens == 1)
        launch_now<gemv<1>>(cuda, grid, products);
    else
        launch_now<gemv<GEMV_TOKENS>>(cuda, grid, products);
}

struct GemvLaunch {
    Products products;
    JobExtent extent;
};

static void launch_gemv(Cuda *cuda, const void *arguments, const Input &next) {
    const GemvLaunch *held = (const GemvLaunch *)arguments;
    cuda_launch_gemv(cuda, held->products, held->extent, next);
}

/* An activated product is the first half of a feed-forward network, so the next call will multiply its
 * outputs. This lists them, and returns false if there are none or the kernel cannot encode them. */
static bool list_activated_rows(const Products &products, uint32_t job_count, HeldKernel *held) {
    static_assert(NEAR_JOBS * MOST_HELD_CHUNKS <= ARRIVAL_COUNTERS, "each job has its counters");
    if (products.jobs.far)
        return false;
    held->row_count = 0;
    for (const ProductJob *job = products.jobs.near; job < products.jobs.near + job_count; job++) {
        if (!job->is_activated())
            continue;
        if (held->row_count == 0)
            held->columns = job->rows;
        if (job->rows != held->columns || job->rows > MOST_HELD_CHUNKS * CHUNK ||
            held->row_count + job->tokens > MOST_HELD_ROWS)
            return false;
        for (uint32_t token = 0; token < job->tokens; token++)
            held->rows[held->row_count++] = job->out + (size_t)token * job->out_stride;
    }
    return held->row_count > 0 && held->columns % CHUNK == 0;
}

void cuda_run_gemv(Cuda *cuda, const Products &products, const JobExtent &extent) {
    cuda_launch_held(cuda);
    if (extent.jobs == 1 && cuda_hold_scores(cuda, products.input.values, products.jobs.near[0]))
        return;
    GemvLaunch arguments = {products, extent};
    if (is_fusing(cuda) && list_activated_rows(products, extent.jobs, &cuda->held))
        cuda_hold_kernel(cuda, launch_gemv, arguments);
    else
        launch_gemv(cuda, &arguments, Input{});
}
