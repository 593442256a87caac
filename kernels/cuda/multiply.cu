/* Sorts products by kernel, cuts them into jobs, and has the rows that they read encoded. A row is encoded
 * when a product first needs it, and again only if a later one needs another encoding. */
#include "kernels/cuda/fused/chain.cuh"
#include "kernels/cuda/mma/kernels.cuh"

enum { MAX_JOBS = 256, MAX_LISTED_ROWS = MAX_JOBS * GEMM_TOKENS / 4 };

/* Collects the jobs of one launch. Their lists point into `listed` and `factors` until the launch moves
 * those to VRAM. */
struct Batch {
    Cuda *cuda;
    Kernel kernel;
    Input input;
    OperandRecord *record;
    JobExtent extent;
    ProductJob jobs[MAX_JOBS];
    uint32_t listed[MAX_LISTED_ROWS];
    float factors[MAX_LISTED_ROWS];
    uint32_t missing[MAX_JOBS * GEMM_TOKENS]; /* the rows that must be encoded first */
    size_t listed_count, factor_count, missing_count;
};

static size_t operand_bytes(size_t rows, size_t columns) {
    return rows * encoded_row_bytes(columns);
}

/* A held kernel that can encode is launched, since the new workspace may lie over memory that it uses. */
static void reset_operand(Device *device, const Operand *operand) {
    Cuda *cuda = cuda_of(device);
    if (cuda->held.launch && cuda->held.row_count > 0)
        cuda_launch_held(cuda);
    for (OperandRecord &record : cuda->operands)
        if (record.operand.workspace == operand->workspace)
            record.operand = {};
}

/* An operand that has no record takes the one that has gone unused for longest. */
static OperandRecord *record_of(Cuda *cuda, const Operand *operand) {
    OperandRecord *found = cuda->operands;
    for (OperandRecord &record : cuda->operands) {
        if (record.operand.workspace == operand->workspace) {
            found = &record;
            break;
        }
        if (record.last_use < found->last_use)
            found = &record;
    }
    if (found->operand.workspace != operand->workspace ||
        !has_same_rows(found->operand.values, operand->values)) {
        found->operand = *operand;
        memset(found->rows, NOT_ENCODED, min_u64(operand->values.rows, RECORDED_ROWS));
    }
    found->last_use = ++cuda->operand_uses;
    return found;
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
    if (cuda_int8_gemm_takes(cuda, product))
        return GEMM_INT8;
    if (has_only(product, TYPE_F32))
        return GEMM_FLOAT;
    return has_only(product, TYPE_BF16) && cuda->has_bfloat_tiles ? GEMM_BFLOAT : GEMM_HALF;
}

static RowEncoding encoding_for(Kernel kernel) {
    switch (kernel) {
    case GEMM_HALF: return AS_HALVES;
    case GEMM_BFLOAT: return AS_BFLOATS;
    case GEMM_FLOAT: return NOT_ENCODED;
    default: return AS_CODES;
    }
}

/* Routers are nearly the only weights in float32. The experts will want codes of the same rows, and a step
 * that makes them now saves a launch then. */
static bool encodes_ahead(const Batch *batch, const ProductJob &job) {
    const Rows &values = batch->input.values;
    return job.matrices[0].type == TYPE_F32 && batch->cuda->chain.bytes > 0 && values.columns % CHUNK == 0 &&
           fits_in_chain(batch->cuda, (size_t)values.rows * values.columns);
}

/* The GEMV reads the input as it is for weights that are floats. */
static bool needs_encoding(const Batch *batch, const ProductJob &job) {
    if (batch->kernel != GEMV)
        return encoding_for(batch->kernel) != NOT_ENCODED;
    return job.reads_codes() || encodes_ahead(batch, job);
}

static void require_encoded(Batch *batch, uint32_t row) {
    RowEncoding encoding = encoding_for(batch->kernel);
    if (row < RECORDED_ROWS && batch->record->rows[row] == encoding)
        return;
    if (row < RECORDED_ROWS)
        batch->record->rows[row] = encoding;
    batch->missing[batch->missing_count++] = row;
}

static void clear(Batch *batch) {
    batch->extent = {};
    batch->listed_count = 0;
    batch->factor_count = 0;
    batch->missing_count = 0;
}

static InputRows describe_missing(const Batch *batch) {
    InputRows rows = {batch->input, (uint32_t)batch->missing_count, 0, true, {}};
    for (uint32_t i = 0; i < rows.count; i++) {
        rows.first = batch->missing[0];
        if (batch->missing[i] != rows.first + i)
            rows.consecutive = false;
    }
    memcpy(rows.listed.near, batch->missing, min_u64(rows.count, NEAR_ROWS) * sizeof *batch->missing);
    return rows;
}

/* Copies items to the start of `room`, which shrinks, and returns the address that they will have in VRAM. */
template <class T> static const T *place(Staged *room, const T *items, size_t count) {
    const T *address = (const T *)room->vram;
    size_t bytes = count * sizeof(T);
    memcpy(room->host, items, bytes);
    *room = {room->host + bytes, room->vram + bytes, room->bytes - bytes};
    return address;
}

/* Sends all the lists that do not fit among the kernels' parameters in one piece. */
static void stage_lists(Batch *batch, Products *products, InputRows *missing) {
    static_assert(sizeof(Batch) <= SEGMENT_BYTES, "a batch's lists can be staged together");
    size_t far_jobs = batch->extent.jobs > NEAR_JOBS ? batch->extent.jobs : 0;
    size_t far_rows = !missing->consecutive && missing->count > NEAR_ROWS ? missing->count : 0;
    size_t job_bytes = far_jobs * sizeof(ProductJob);
    size_t list_bytes = (batch->listed_count + batch->factor_count + far_rows) * sizeof(uint32_t);
    if (job_bytes + list_bytes == 0)
        return;
    Staged staged = cuda_begin_staging(batch->cuda, job_bytes + list_bytes);
    Staged lists = {staged.host + job_bytes, staged.vram + job_bytes, list_bytes};
    const uint32_t *listed = place(&lists, batch->listed, batch->listed_count);
    const float *factors = place(&lists, batch->factors, batch->factor_count);
    if (far_rows > 0)
        missing->listed.far = place(&lists, batch->missing, far_rows);
    for (ProductJob *job = batch->jobs; job < batch->jobs + batch->extent.jobs; job++) {
        if (job->input_rows)
            job->input_rows = listed + (job->input_rows - batch->listed);
        if (job->far_factors)
            job->far_factors = factors + (job->far_factors - batch->factors);
    }
    memcpy(staged.host, batch->jobs, job_bytes);
    if (far_jobs > 0)
        products->jobs.far = (const ProductJob *)staged.vram;
    cuda_finish_staging(batch->cuda, staged);
}

static void run(Batch *batch) {
    Cuda *cuda = batch->cuda;
    if (batch->extent.jobs == 0)
        return;
    Products products = {batch->input, cuda->codebooks, {}, {}, NULL};
    InputRows missing = describe_missing(batch);
    RowEncoding encoding = encoding_for(batch->kernel);
    if (missing.count > 0 && encoding == AS_CODES && cuda_encode_in_held_kernel(cuda, missing))
        missing.count = 0;
    stage_lists(batch, &products, &missing);
    if (!products.jobs.far)
        products.jobs.fill(cuda, batch->jobs, batch->extent.jobs);
    if (missing.count > 0 && encoding == AS_CODES)
        cuda_encode_codes(cuda, missing);
    else if (missing.count > 0)
        cuda_encode_floats(cuda, missing, encoding);
    if (batch->kernel == GEMV)
        cuda_run_gemv(cuda, products, batch->extent);
    else if (batch->kernel == GEMM_INT8)
        cuda_run_int8_gemm(cuda, products, batch->extent);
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
    bool encodes = needs_encoding(batch, job);
    job.first_row = rows ? rows[0] : job.first_row;
    for (uint32_t token = 0; token < job.tokens; token++) {
        uint32_t row = rows ? rows[token] : job.first_row + token;
        if (encodes)
            require_encoded(batch, row);
        batch->listed[batch->listed_count + token] = row;
        if (row != job.first_row + token)
            job.input_rows = batch->listed + batch->listed_count;
    }
    if (job.input_rows)
        batch->listed_count += job.tokens;
    extent->most_rows = max_u64(extent->most_rows, job.rows);
    extent->most_stacked_rows = max_u64(extent->most_stacked_rows, job.rows * job.matrix_count);
    extent->most_tokens = max_u64(extent->most_tokens, job.tokens);
    batch->jobs[extent->jobs++] = job;
}

ProductJob cuda_describe_product(Cuda *cuda, const Product *product) {
    ProductJob job = {};
    job.matrices[job.matrix_count++] = describe(cuda, product->weights);
    if (product->gate)
        job.matrices[job.matrix_count++] = describe(cuda, product->gate);
    job.biases[0] = in_vram<float>(cuda, product->bias.memory);
    job.biases[1] = in_vram<float>(cuda, product->gate_bias.memory);
    job.activation = product->activation;
    job.rows = product->weights->rows;
    job.out_stride = product->out.stride;
    return job;
}

static void add_product(Batch *batch, const Product *product) {
    Cuda *cuda = batch->cuda;
    ProductJob job = cuda_describe_product(cuda, product);
    uint32_t step = batch->kernel == GEMV ? GEMV_TOKENS : GEMM_TOKENS;
    for (uint32_t first = 0; first < product->out.rows; first += step) {
        job.tokens = min_u64(product->out.rows - first, step);
        job.out = rows_of(cuda, buffer_rows(product->out, first, job.tokens)).values;
        job.first_row = product->first_row + first;
        add_job(batch, job, product->input_rows ? product->input_rows + first : NULL,
                product->factors ? product->factors + first : NULL);
    }
}

Input cuda_describe_input(Cuda *cuda, const Operand *operand) {
    return {rows_of(cuda, operand->values), in_vram<uint8_t>(cuda, operand->workspace),
            encoded_row_bytes(operand->values.columns)};
}

void cuda_require_codes(Cuda *cuda, const Operand *operand) {
    OperandRecord *record = record_of(cuda, operand);
    if (record->rows[0] != AS_CODES)
        cuda_encode_codes(cuda, {cuda_describe_input(cuda, operand), 1, 0, true, {}});
    record->rows[0] = AS_CODES;
}

static void multiply(Device *device, const Operand *input, const Product *products, size_t count) {
    Cuda *cuda = cuda_of(device);
    Buffer copied = unless_written(cuda->input_copy.copied, input->workspace,
                                   operand_bytes(input->values.rows, input->values.columns));
    for (const Product *product = products; product < products + count; product++)
        copied = unless_written(copied, product->out.memory, buffer_span(product->out));
    Batch batch;
    batch.cuda = cuda;
    batch.input = cuda_describe_input(cuda, input);
    batch.record = record_of(cuda, input);
    clear(&batch);
    for (int kernel = 0; kernel < KERNEL_COUNT; kernel++) {
        batch.kernel = (Kernel)kernel;
        for (const Product *product = products; product < products + count; product++)
            if (kernel_for(cuda, product) == kernel)
                add_product(&batch, product);
        run(&batch);
    }
    cuda->input_copy.copied = copied;
    cuda->input_copy.last_multiplied = input->values;
}

void cuda_fill_multiply(DeviceOps *ops) {
    ops->operand_bytes = operand_bytes;
    ops->reset_operand = reset_operand;
    ops->multiply = multiply;
}
