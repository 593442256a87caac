/* Fusion. A decoded token needs many operations on a few thousand values, and each takes less time than its
 * launch. So they are held back as the steps of a chain, and launched together when something else needs the
 * queue. One block runs the whole chain, with a barrier after each step, so the steps may depend on each
 * other in any way.
 *
 * One larger kernel may be held back in front of the chain, if it can do the work that usually follows it: a
 * router's product runs the chain itself, and others encode their outputs for the next product. */
#ifndef KERNELS_CUDA_FUSED_CHAIN_CUH
#define KERNELS_CUDA_FUSED_CHAIN_CUH

#include "kernels/cuda/fused/code_step.cuh"
#include "kernels/cuda/fused/route_step.cuh"
#include "kernels/cuda/fused/row_steps.cuh"
#include "kernels/cuda/graph/expert_steps.cuh"

struct StepHeader {
    uint32_t kind;
    uint32_t bytes; /* to the next header */
};

template <class... Steps> struct StepKinds {
    template <class Step> static __host__ __device__ constexpr uint32_t kind_of() {
        static_assert((std::is_same_v<Step, Steps> || ...), "the step is not listed");
        uint32_t kind = 0;
        (void)((std::is_same_v<Step, Steps> || (kind++, false)) || ...);
        return kind;
    }

    static __device__ __forceinline__ void run(uint32_t kind, const void *step) {
        (void)((kind == kind_of<Steps>() && (((const Steps *)step)->run(), true)) || ...);
    }
};

using ChainSteps =
    StepKinds<ValueStep<CopyValue>, ValueStep<MoveValue>, ValueStep<RotatePair>, ValueStep<ScaleValue>,
              ValueStep<AddValue>, ValueStep<GateValue>, ValueStep<RowSum>, ValueStep<StoreValue>, NormStep,
              CodeStep, RouteStep, PostStep, ExpertSumStep>;

static inline bool fits_in_chain(const Cuda *cuda, size_t values) {
    return is_fusing(cuda) && values > 0 && values <= MOST_STEP_VALUES;
}

void cuda_append_step(Cuda *cuda, uint32_t kind, const void *step, size_t bytes, size_t threads);

/* Adds a step that could keep `threads` threads busy, whether or not fusion is on. */
template <class Step> void cuda_append(Cuda *cuda, const Step &step, size_t threads) {
    static_assert(alignof(Step) <= sizeof(StepHeader), "a step follows its header");
    cuda_append_step(cuda, ChainSteps::kind_of<Step>(), &step, sizeof step, threads);
}

/* The same for a step that works on `values` values. Returns false if the caller must launch a kernel
 * instead. */
template <class Step> bool cuda_hold(Cuda *cuda, const Step &step, size_t values, size_t threads) {
    if (!fits_in_chain(cuda, values))
        return false;
    cuda_append(cuda, step, threads);
    return true;
}

template <class Body> bool cuda_hold_values(Cuda *cuda, uint32_t rows, uint32_t columns, const Body &body) {
    size_t values = (size_t)rows * columns;
    return cuda_hold(cuda, ValueStep<Body>{rows, columns, body}, values, values);
}

/* This is for_each_value, as a step if it can be one. */
template <class Body> void chain_each_value(Cuda *cuda, uint32_t rows, uint32_t columns, const Body &body) {
    if (!cuda_hold_values(cuda, rows, columns, body))
        for_each_value(cuda, rows, columns, body);
}

/* Holds back a kernel. Nothing else may be held, and the caller fills in the rows of cuda->held. */
template <class Arguments>
void cuda_hold_kernel(Cuda *cuda, decltype(HeldKernel::launch) launcher, const Arguments &arguments) {
    static_assert(sizeof arguments <= sizeof cuda->held.arguments, "the arguments are too large to hold");
    memcpy(cuda->held.arguments, &arguments, sizeof arguments);
    cuda->held.launch = launcher;
    cuda->input_copy.copied = {};
}

/* One token's product with a small matrix of floats. */
struct ScoreProduct {
    ProductJob job;
    const float *input;
    uint32_t columns;
    uint32_t *arrivals;
};

/* Holds back the job if it looks like a router's product. Nothing else may be held. */
bool cuda_hold_scores(Cuda *cuda, Rows input, const ProductJob &job);
/* If the held kernel writes exactly these rows, launches it so that it encodes them too, and returns true. */
bool cuda_encode_in_held_kernel(Cuda *cuda, const InputRows &rows);

template <class Body> struct EncodedValues {
    Rows out;
    Body body;
};

/* A warp's values are one chunk. */
template <class Body>
static __global__ void each_value_encoded(const __grid_constant__ EncodedValues<Body> values, Input next) {
    uint32_t column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= values.out.columns)
        return;
    values.body(blockIdx.x, column);
    __syncwarp();
    if (next.workspace)
        encode_chunk(next, values.out[blockIdx.x], column / CHUNK);
}

template <class Body>
static void launch_encoded_values(Cuda *cuda, const void *arguments, const Input &next) {
    const EncodedValues<Body> &values = *(const EncodedValues<Body> *)arguments;
    dim3 blocks(values.out.rows, divide_up(values.out.columns, VALUE_THREADS));
    launch_now<each_value_encoded<Body>>(cuda, {blocks, VALUE_THREADS, 0}, values, next);
}

/* This is for_each_value for a body that writes the value's place in `out`, which a product may read next. */
template <class Body> void for_each_input_value(Cuda *cuda, Rows out, const Body &body) {
    if (!is_fusing(cuda) || out.rows > GPU_MOST_GEMV_TOKENS || out.columns % CHUNK != 0)
        return for_each_value(cuda, out.rows, out.columns, body);
    cuda_launch_held(cuda);
    cuda->held.row_count = out.rows;
    cuda->held.columns = out.columns;
    for (size_t row = 0; row < out.rows; row++)
        cuda->held.rows[row] = out.values + row * out.stride;
    cuda_hold_kernel(cuda, launch_encoded_values<Body>, EncodedValues<Body>{out, body});
}

#endif
