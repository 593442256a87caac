/* Sorts products by kernel and cuts them into jobs. Rows are encoded anew for each launch: that is a small
 * part of the work, and keeping track would take launches of its own. */
#include "kernels/cuda/products.cuh"

enum { MAX_JOBS = 256, MAX_LISTED_ROWS = MAX_JOBS * GEMM_TOKENS / 4 };

/* Collects the jobs of one launch. Their lists point into `listed` and `factors` until the launch moves
 * those to VRAM. */
struct Batch {
    Cuda *cuda;
    Kernel kernel;
    Input input;
    JobExtent extent;
    ProductJob jobs[MAX_JOBS];
    uint32_t listed[MAX_LISTED_ROWS];
    float factors[MAX_LISTED_ROWS];
    size_t listed_count, factor_count;
};

static size_t operand_bytes(size_t rows, size_t columns) {
    return rows * encoded_row_bytes(columns);
}

static void reset_operand(Device *, const Operand *) {
}

static bool is_aligned(Plane plane, size_t alignment) {
    return ((uintptr_t)plane.data | plane.row_stride) % alignment == 0;
}

static Weights describe(Cuda *cuda, const Matrix *matrix) {
    const TypeTraits *traits = type_traits(matrix->type);
    Weights weights = {};
    weights.type = matrix->type;
    for (uint32_t i = 0; i < traits->plane_count; i++) {
        Plane plane = matrix->planes[i];
        size_t unit = matrix_plane_unit(matrix, i);
        if (!is_aligned(plane, min_u64(unit & -unit, GPU_ALIGNMENT)) || plane.row_stride > UINT32_MAX)
            cuda_fail(cuda, "a matrix of type %s is misaligned", traits->name);
        weights.planes[i] = in_vram<const uint8_t>(cuda, plane.data);
        weights.strides[i] = plane.row_stride;
    }
    if (traits->plane_count > 1) {
        weights.skipped_rows = matrix->scaling.skipped_rows;
        weights.scale_type = matrix->scaling.type;
        weights.row_shift = matrix->scaling.row_shift;
        weights.column_shift = matrix->scaling.column_shift;
    }
    size_t octet_alignment = traits->block_bytes == 1 ? 8 : 16;
    weights.whole_octets =
        matrix->columns % 8 == 0 && is_aligned(matrix->planes[PLANE_CODES], octet_alignment);
    return weights;
}

static bool has_only(const Product *product, WeightType type) {
    return product->weights->type == type && (!product->gate || product->gate->type == type);
}

static Kernel kernel_for(const Cuda *cuda, const Product *product) {
    if (product->out.rows <= GPU_MOST_GEMV_TOKENS)
        return GEMV;
    if (has_only(product, TYPE_F32))
        return GEMM_FLOAT;
    return has_only(product, TYPE_BF16) && cuda->has_bfloat_tiles ? GEMM_BFLOAT : GEMM_HALF;
}

static void clear(Batch *batch) {
    batch->extent = {};
    batch->extent.first_input = UINT32_MAX;
    batch->listed_count = batch->factor_count = 0;
}

static void run(Batch *batch) {
    Cuda *cuda = batch->cuda;
    if (batch->extent.jobs == 0)
        return;
    if (batch->listed_count > 0) {
        const uint32_t *listed =
            (const uint32_t *)cuda_stage(cuda, batch->listed, batch->listed_count * sizeof *listed);
        for (ProductJob *job = batch->jobs; job < batch->jobs + batch->extent.jobs; job++)
            if (job->input_rows)
                job->input_rows = listed + (job->input_rows - batch->listed);
    }
    if (batch->factor_count > 0) {
        const float *factors =
            (const float *)cuda_stage(cuda, batch->factors, batch->factor_count * sizeof *factors);
        for (ProductJob *job = batch->jobs; job < batch->jobs + batch->extent.jobs; job++)
            if (job->far_factors)
                job->far_factors = factors + (job->far_factors - batch->factors);
    }
    Products products = {batch->input, cuda->codebooks, {}};
    products.jobs.fill(cuda, batch->jobs, batch->extent.jobs);
    if (batch->kernel == GEMV)
        cuda_run_gemv(cuda, products, batch->extent);
    else
        cuda_run_gemm(cuda, batch->kernel, products, batch->extent);
    clear(batch);
}

/* Gives the job its tokens' factors. A few fit in the job itself, which saves a launch in decoding. */
static void attach_factors(Batch *batch, ProductJob *job, const float *factors) {
    float *place = job->near_factors;
    if (job->tokens > GEMV_TOKENS) {
        job->far_factors = place = batch->factors + batch->factor_count;
        batch->factor_count += job->tokens;
    }
    memcpy(place, factors, job->tokens * sizeof *factors);
    job->has_factors = true;
}

/* Adds a job, after launching the batch if it is full. `rows` lists the job's input rows, or is NULL if
 * they are consecutive from job.first_row. */
static void add_job(Batch *batch, ProductJob job, const uint32_t *rows, const float *factors) {
    JobExtent *extent = &batch->extent;
    if (extent->jobs == MAX_JOBS ||
        max_u64(batch->listed_count, batch->factor_count) + job.tokens > MAX_LISTED_ROWS)
        run(batch);
    if (factors)
        attach_factors(batch, &job, factors);
    job.first_row = rows ? rows[0] : job.first_row;
    for (uint32_t token = 0; token < job.tokens; token++) {
        uint32_t row = rows ? rows[token] : job.first_row + token;
        extent->first_input = min_u64(extent->first_input, row);
        extent->end_input = max_u64(extent->end_input, row + 1);
        batch->listed[batch->listed_count + token] = row;
        if (row != job.first_row + token)
            job.input_rows = batch->listed + batch->listed_count;
    }
    if (job.input_rows)
        batch->listed_count += job.tokens;
    extent->most_rows = max_u64(extent->most_rows, job.rows);
    extent->most_stacked_rows = max_u64(extent->most_stacked_rows, job.rows * job.matrix_count);
    extent->most_tokens = max_u64(extent->most_tokens, job.tokens);
    for (uint32_t i = 0; i < job.matrix_count; i++)
        if (!FloatTypes::has(job.matrices[i].type))
            extent->has_codes = true;
    batch->jobs[extent->jobs++] = job;
}

static void add_product(Batch *batch, const Product *product) {
    Cuda *cuda = batch->cuda;
    ProductJob job = {};
    job.matrices[job.matrix_count++] = describe(cuda, product->weights);
    if (product->gate)
        job.matrices[job.matrix_count++] = describe(cuda, product->gate);
    job.biases[0] = in_vram<float>(cuda, product->bias.memory);
    job.biases[1] = in_vram<float>(cuda, product->gate_bias.memory);
    job.activation = product->activation;
    job.rows = product->weights->rows;
    job.out_stride = product->out.stride;
    uint32_t step = batch->kernel == GEMV ? GEMV_TOKENS : GEMM_TOKENS;
    for (uint32_t first = 0; first < product->out.rows; first += step) {
        job.tokens = min_u64(product->out.rows - first, step);
        job.out = rows_of(cuda, buffer_rows(product->out, first, job.tokens)).values;
        job.first_row = product->first_row + first;
        add_job(batch, job, product->input_rows ? product->input_rows + first : NULL,
                product->factors ? product->factors + first : NULL);
    }
}

static void multiply(Device *device, const Operand *input, const Product *products, size_t count) {
    Cuda *cuda = cuda_of(device);
    Batch batch;
    batch.cuda = cuda;
    batch.input = {rows_of(cuda, input->values), in_vram<uint8_t>(cuda, input->workspace),
                   encoded_row_bytes(input->values.columns)};
    clear(&batch);
    for (int kernel = 0; kernel < KERNEL_COUNT; kernel++) {
        batch.kernel = (Kernel)kernel;
        for (const Product *product = products; product < products + count; product++)
            if (kernel_for(cuda, product) == kernel)
                add_product(&batch, product);
        run(&batch);
    }
}

void cuda_fill_multiply(DeviceOps *ops) {
    ops->operand_bytes = operand_bytes;
    ops->reset_operand = reset_operand;
    ops->multiply = multiply;
}
