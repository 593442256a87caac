/* The kernels that run a chain, and the launching of what has been held back. */
#include "kernels/cuda/fused/chain.cuh"

enum : uint32_t { MOST_CHAIN_THREADS = 1024, SCORE_BLOCK_THREADS = 256, MOST_SCORES = 1024 };

/* No step needs more shared memory than routing. */
struct ChainMemory {
    RouteMemory steps;
    bool is_last_block;
};

/* Steps read what earlier ones wrote, so none may load through the read-only cache. */
INLINE void run_steps(const Chain &chain) {
    KEEP_LOOP
    for (uint32_t at = 0; at < chain.bytes;) {
        const StepHeader *header = (const StepHeader *)(chain.steps + at);
        ChainSteps::run(header->kind, header + 1);
        at += header->bytes;
        __syncthreads();
    }
}

static __global__ void __launch_bounds__(MOST_CHAIN_THREADS, 1)
    run_chain(const __grid_constant__ Chain chain) {
    run_steps(chain);
}

/* A block computes one score, and the last block to finish runs the chain. That may change the input, so the
 * input is not loaded through the read-only cache either. */
static __global__ void __launch_bounds__(SCORE_BLOCK_THREADS, 4)
    score_then_chain(const __grid_constant__ ScoreProduct product, const __grid_constant__ Chain chain) {
    const Weights &weights = product.job.matrices[0];
    WeightRow row = weight_row(weights, blockIdx.x, NULL);
    float sum = 0;
    FloatTypes::visit(weights.type, [&](auto type) {
        UNROLL_4
        for (uint32_t column = threadIdx.x; column < product.columns; column += SCORE_BLOCK_THREADS)
            sum += load_weight(decltype(type)::value, row, column) * product.input[column];
    });
    sum = block_sum(sum);
    ChainMemory &shared = shared_memory<ChainMemory>();
    if (threadIdx.x == 0) {
        write_result(product.job, 0, blockIdx.x, sum, 0);
        shared.is_last_block = arrives_last(product.arrivals, gridDim.x);
    }
    __syncthreads();
    if (shared.is_last_block)
        run_steps(chain);
}

/* Old steps are wiped, so that equal chains are equal to the last byte, and a graph sees no change in them.
 */
static void clear_chain(Cuda *cuda) {
    memset(cuda->chain.steps, 0, cuda->chain.bytes);
    cuda->chain.bytes = 0;
    cuda->chain.threads = 0;
}

static void launch_scores(Cuda *cuda, const void *arguments, const Input &) {
    const ScoreProduct &product = *(const ScoreProduct *)arguments;
    launch_now<score_then_chain>(cuda, {dim3(product.job.rows), SCORE_BLOCK_THREADS, sizeof(ChainMemory)},
                                 product, cuda->chain);
    clear_chain(cuda);
}

bool cuda_hold_scores(Cuda *cuda, Rows input, const ProductJob &job) {
    if (!is_fusing(cuda) || job.tokens != 1 || job.rows > MOST_SCORES || job.rows == 0 ||
        job.is_activated() || !FloatTypes::has(job.matrices[0].type))
        return false;
    const float *row = input.values + (size_t)job.first_row * input.stride;
    cuda->held.row_count = 0;
    cuda_hold_kernel(cuda, launch_scores, ScoreProduct{job, row, input.columns, cuda->arrivals});
    return true;
}

static void launch_held_kernel(Cuda *cuda, const Input &next) {
    if (cuda->held.launch)
        cuda->held.launch(cuda, cuda->held.arguments, next);
    cuda->held.launch = NULL;
}

void cuda_launch_held(Cuda *cuda) {
    cuda_launch_recorded(cuda);
    launch_held_kernel(cuda, Input{});
    if (cuda->chain.bytes > 0)
        launch_now<run_chain>(cuda, {dim3(1), cuda->chain.threads, sizeof(ChainMemory)}, cuda->chain);
    clear_chain(cuda);
}

void cuda_append_step(Cuda *cuda, uint32_t kind, const void *step, size_t bytes, size_t threads) {
    Chain *chain = &cuda->chain;
    StepHeader header = {kind, (uint32_t)round_up(sizeof(StepHeader) + bytes, sizeof(StepHeader))};
    if (chain->bytes + header.bytes > CHAIN_BYTES)
        cuda_launch_held(cuda);
    memcpy(chain->steps + chain->bytes, &header, sizeof header);
    memcpy(chain->steps + chain->bytes + sizeof header, step, bytes);
    chain->bytes += header.bytes;
    chain->threads = min_u64(round_up(max_u64(chain->threads, threads), WARP), MOST_CHAIN_THREADS);
    cuda->input_copy.copied = {};
}

static bool lists_row(const InputRows &rows, const float *values) {
    for (uint32_t i = 0; i < rows.count; i++)
        if (rows.input.values.values + (size_t)rows.listed.near[i] * rows.input.values.stride == values)
            return true;
    return false;
}

/* The workspace is free to be written that early: resetting an operand launches the held kernel, so this one
 * was reset before. A step in between might change the rows. */
bool cuda_encode_in_held_kernel(Cuda *cuda, const InputRows &rows) {
    static_assert((uint32_t)MOST_HELD_ROWS <= NEAR_ROWS, "the rows are in the near list");
    const HeldKernel &held = cuda->held;
    const Rows &values = rows.input.values;
    if (!held.launch || cuda->chain.bytes > 0 || held.row_count != rows.count ||
        held.columns != values.columns || (uint64_t)values.rows * values.stride > UINT32_MAX)
        return false;
    for (uint32_t i = 0; i < held.row_count; i++)
        if (!lists_row(rows, held.rows[i]))
            return false;
    launch_held_kernel(cuda, rows.input);
    return true;
}
