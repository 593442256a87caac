/* Products, and the encoding of their inputs, are sized from the kernel's arguments. Any other operation is
 * sized as the device receives it, and the next launch that is neither of those pays for it. So the model
 * needs to know nothing of how those operations are shared among kernels. */
#include "tests/gpu/model/work.h"

#include "kernels/cuda/fused/chain.cuh"
#include "tests/gpu/model/machine.h"
#include "tests/gpu/model/token.h"

static Cuda *cuda;
static DeviceOps real;
static double unpaid_seconds;

static void owe(double seconds) {
    if (!token_add_work(seconds))
        unpaid_seconds += seconds;
}

static double bytes_of(Buffer buffer) {
    return (double)buffer.rows * buffer.columns * sizeof(float);
}

static double vram_seconds(double bytes) {
    return bytes / modelled.constants.vram_rate;
}

/* No kernel moves staged tables to VRAM here, so they are read in the pinned ring. */
static const ProductJob *jobs_of(const Products &products) {
    const char *far = (const char *)products.jobs.far;
    return far ? (const ProductJob *)(cuda->staging.host + (far - cuda->staging.vram)) : products.jobs.near;
}

/* The jobs of one product follow each other, and find its weights in the cache after the first. */
static double product_seconds(const ProductJob *jobs, uint32_t job_count, uint32_t columns, double rate) {
    double bytes = 0;
    double operations = 0;
    for (const ProductJob *job = jobs; job < jobs + job_count; job++) {
        operations += 2.0 * job->matrix_count * job->rows * columns * job->tokens;
        bytes += (double)job->rows * job->tokens * sizeof(float);
        if (job > jobs && job[-1].matrices[0].planes[PLANE_CODES] == job->matrices[0].planes[PLANE_CODES])
            continue;
        for (uint32_t i = 0; i < job->matrix_count; i++)
            bytes += (double)job->rows * type_row_bytes((WeightType)job->matrices[i].type, columns);
    }
    return fmax(vram_seconds(bytes), operations / rate);
}

static double encoding_seconds(const Input &input, uint32_t rows, double encoded_value_bytes) {
    modelled.counters.encoded_rows += rows;
    return vram_seconds((double)rows * input.values.columns * (sizeof(float) + encoded_value_bytes));
}

double work_seconds(const cudaLaunchConfig_t &config, const void *first_argument) {
    bool is_int8 = strstr(config.launcher, "int8_gemm");
    double rate = is_int8 ? modelled.constants.int8_gemm_rate : modelled.constants.gemm_rate;
    if (is_int8 || strstr(config.launcher, "<gemv") || strstr(config.launcher, "<gemm")) {
        const Products &products = *(const Products *)first_argument;
        return product_seconds(jobs_of(products), config.gridDim.y, products.input.values.columns, rate);
    }
    if (strstr(config.launcher, "encode_codes"))
        return encoding_seconds(*(const Input *)first_argument, config.gridDim.x, 1.5);
    if (strstr(config.launcher, "Encode<"))
        return encoding_seconds(*(const Input *)first_argument, config.gridDim.x, 2);
    double seconds = unpaid_seconds;
    unpaid_seconds = 0;
    if (strstr(config.launcher, "score_then_chain")) {
        const ScoreProduct &product = *(const ScoreProduct *)first_argument;
        seconds += product_seconds(&product.job, 1, product.columns, rate);
    }
    return seconds;
}

static void upload(Device *device, Buffer to, const float *from) {
    owe(bytes_of(to) / modelled.constants.bus_rate);
    /* A slot table is the one thing in VRAM that is read here, and it is uploaded as single rows. */
    if (to.rows == 1)
        memcpy(to.memory, from, (size_t)bytes_of(to));
    real.upload(device, to, from);
}

static void download(Device *device, float *to, Buffer from) {
    /* A router's input leaves with its choice, and is then not fetched again. */
    Buffer extra = cuda->input_copy.wanted;
    if (fits_in_chain(cuda, (size_t)extra.rows * extra.columns))
        owe(bytes_of(extra) / modelled.constants.bus_rate);
    if (!has_same_rows(from, cuda->input_copy.copied))
        owe(bytes_of(from) / modelled.constants.bus_rate);
    real.download(device, to, from);
    memset(to, 0, (size_t)bytes_of(from));
    routes_deliver(to, from);
}

static void rms_norm(Device *device, Buffer out, Buffer in, Buffer weight, float epsilon) {
    owe(vram_seconds(2 * bytes_of(in)));
    real.rms_norm(device, out, in, weight, epsilon);
}

static void rope(Device *device, Buffer x, uint32_t head_size, Buffer angles, RopePairing pairing) {
    owe(vram_seconds(2 * bytes_of(x)));
    real.rope(device, x, head_size, angles, pairing);
}

static void add(Device *device, Buffer x, Buffer addend, float factor) {
    owe(vram_seconds(3 * bytes_of(x)));
    real.add(device, x, addend, factor);
}

static void sum_rows(Device *device, Buffer out, Buffer parts, const uint32_t *part_rows, uint32_t per_row) {
    owe(vram_seconds((per_row + 1) * bytes_of(out)));
    real.sum_rows(device, out, parts, part_rows, per_row);
}

static void kv_store(Device *device, const KvCache *cache, uint32_t position, Buffer keys, Buffer values) {
    owe(vram_seconds(bytes_of(keys) + bytes_of(values) + keys.rows * kv_token_bytes(cache)));
    real.kv_store(device, cache, position, keys, values);
}

static void attend(Device *device, Buffer out, Buffer queries, const KvCache *cache, AttentionSpan span) {
    double pairs = queries.rows * (span.position + (queries.rows + 1) / 2.0);
    double operations = 2 * pairs * (queries.columns + out.columns);
    double bytes = (span.position + queries.rows) * kv_token_bytes(cache) + bytes_of(queries) + bytes_of(out);
    owe(fmax(vram_seconds(bytes), operations / modelled.constants.attention_rate));
    real.attend(device, out, queries, cache, span);
}

static void route(Device *device, Buffer ranking, Buffer logits, Buffer merits, const Router *router) {
    owe(vram_seconds(2 * bytes_of(logits)));
    routes_expect(ranking, router);
    real.route(device, ranking, logits, merits, router);
}

extern "C" Status __real_gpu_open(uint32_t number, Gpu **gpu);

extern "C" Status __wrap_gpu_open(uint32_t number, Gpu **gpu) {
    TRY(__real_gpu_open(number, gpu));
    cuda = cuda_of(*gpu);
    DeviceOps *ops = &cuda->device_ops;
    real = *ops;
    ops->upload = upload;
    ops->download = download;
    ops->rms_norm = rms_norm;
    ops->rope = rope;
    ops->add = add;
    ops->sum_rows = sum_rows;
    ops->kv_store = kv_store;
    ops->attend = attend;
    ops->route = route;
    token_wrap_operations(cuda);
    return STATUS_OK;
}
