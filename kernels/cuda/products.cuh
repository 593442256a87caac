/* The arguments of the GEMV and GEMM kernels. A product is cut into jobs of a few tokens each, and one
 * launch runs all the jobs of a `multiply` that take the same kernel. */
#ifndef KERNELS_CUDA_PRODUCTS_CUH
#define KERNELS_CUDA_PRODUCTS_CUH

#include "kernels/cuda/weights.cuh"

enum : uint32_t { GEMV_TOKENS = 4, GEMM_TOKENS = 64, NEAR_JOBS = 16, NEAR_ROWS = 32, ENCODED_STEP = 64 };

enum Kernel { GEMV, GEMM_INT8, GEMM_HALF, GEMM_BFLOAT, GEMM_FLOAT, KERNEL_COUNT };

struct ProductJob {
    Weights matrices[2]; /* the second is the gate */
    const float *biases[2];
    float *out;
    const uint32_t *input_rows; /* or NULL, and they are consecutive */
    const float *far_factors;   /* by token; or NULL, and they are the near ones */
    float near_factors[GEMV_TOKENS];
    uint32_t first_row, out_stride, rows;
    uint16_t tokens, matrix_count;
    bool has_factors;
    Activation activation;

    bool reads_codes() const {
        return !FloatTypes::has(matrices[0].type) || !FloatTypes::has(matrices[matrix_count - 1].type);
    }

    __host__ __device__ bool is_activated() const {
        return matrix_count == 2 || activation.function == ACTIVATION_RELU;
    }

    __device__ uint32_t input_row(uint32_t token) const {
        return input_rows ? __ldg(input_rows + token) : first_row + token;
    }
};

/* An Operand, as kernels see it. Its workspace has a row every `row_bytes`, in the encoding that was
 * last needed of it. */
struct Input {
    Rows values;
    uint8_t *workspace;
    uint32_t row_bytes;

    __device__ uint8_t *encoded(size_t row) const {
        return workspace + row * row_bytes;
    }
};

/* An encoded row has room for 16-bit values, padded to whole steps, and then for their scaling factor. */
static inline uint32_t encoded_row_bytes(size_t columns) {
    return 2 * round_up(columns, ENCODED_STEP) + 32;
}

/* Some rows of an input that are to be encoded. */
struct InputRows {
    Input input;
    uint32_t count, first;
    bool consecutive; /* from `first` on, so that they need no list */
    Table<uint32_t, NEAR_ROWS> listed;

    __device__ uint32_t row(uint32_t index) const {
        return consecutive ? first + index : listed[index];
    }
};

struct Products {
    Input input;
    const Codebooks *codebooks;
    Table<ProductJob, NEAR_JOBS> jobs;
    Input next; /* if it has a workspace, the GEMV encodes the activated jobs' outputs there */
    uint32_t *arrivals;
};

/* The sizes that one launch must cover, over all its jobs. Stacked rows count the gate's too. */
struct JobExtent {
    uint32_t jobs, most_rows, most_stacked_rows, most_tokens;
};

void cuda_encode_codes(Cuda *cuda, const InputRows &rows);
/* `encoding` is AS_HALVES or AS_BFLOATS. */
void cuda_encode_floats(Cuda *cuda, const InputRows &rows, RowEncoding encoding);
/* Returns the job for a product's first rows, without its tokens or its lists. */
ProductJob cuda_describe_product(Cuda *cuda, const Product *product);
Input cuda_describe_input(Cuda *cuda, const Operand *operand);
/* Has the operand's first row encoded for the GEMV, unless it is already. */
void cuda_require_codes(Cuda *cuda, const Operand *operand);
/* Launches the GEMV at once. `next` is as for a held kernel. */
void cuda_launch_gemv(Cuda *cuda, Products products, const JobExtent &extent, const Input &next);
void cuda_run_gemv(Cuda *cuda, const Products &products, const JobExtent &extent);
void cuda_run_gemm(Cuda *cuda, Kernel kernel, const Products &products, const JobExtent &extent);

/* Returns limit * tanh(value / limit), or NaN if the value is not finite. */
INLINE float softly_capped(float value, float limit) {
    return limit * tanhf(value / limit) + 0 * value;
}

INLINE float activate(const Activation &activation, float gate) {
    ActivationFunction function = activation.function;
    if (function == ACTIVATION_RELU)
        return gate < 0 ? 0 : gate;
    if (function == ACTIVATION_SITU)
        return softly_capped(gate, activation.gate_cap) * sigmoid(gate);
    if (function == ACTIVATION_GELU)
        return gate / 2 * (1 + erff(gate * 0.70710678f));
    /* (1 + tanh(x)) / 2 is sigmoid(2x). */
    float slope = 1;
    if (function == ACTIVATION_GELU_TANH)
        slope = 1.59576912f * (1 + 0.044715f * gate * gate);
    else if (function == ACTIVATION_QUICK_GELU)
        slope = QUICK_GELU_SLOPE;
    return (function == ACTIVATION_SIGMOID ? 1 : gate) * sigmoid(slope * gate);
}

/* Applies the biases, and then the gate's activation or the token's factor, to one sum, and stores it. */
INLINE void write_result(const ProductJob &job, uint32_t token, uint32_t row, float value, float gate) {
    value += job.biases[0] ? job.biases[0][row] : 0;
    if (job.matrix_count == 2) {
        Activation activation = job.activation;
        gate += job.biases[1] ? job.biases[1][row] : 0;
        if (activation.limit != 0) {
            value = clamped(value, activation.limit);
            gate = gate > activation.limit ? activation.limit : gate;
        }
        if (activation.value_cap != 0)
            value = softly_capped(value, activation.value_cap);
        value = (value + activation.offset) * activate(activation, gate);
    } else if (job.activation.function == ACTIVATION_RELU) {
        value *= activate(job.activation, value);
    } else if (job.has_factors) {
        value *= (job.far_factors ? job.far_factors : job.near_factors)[token];
    }
    job.out[(size_t)token * job.out_stride + row] = value;
}

#endif
