#include "kernels/self_test/timing.h"

#include <math.h>

enum { ROUNDS = 3, COPY_ALIGNMENT = 256 };

/* Makes one timed call, whose data starts at this place in the ring. */
typedef void TimedCall(Device *device, void *context, uint8_t *data);

/* The ring holds `count` copies of a call's data, `step` bytes apart. */
typedef struct {
    uint8_t *start;
    size_t step, count;
} Ring;

/* What a timing test is given. */
typedef struct {
    const GpuTimer *timer;
    const void *test;
    uint32_t products;
    double *seconds; /* receives the time of one call */
} Timing;

static Ring take_ring(Harness *harness, const GpuTimer *timer, size_t call_bytes) {
    Ring ring = {.step = round_up(call_bytes, COPY_ALIGNMENT)};
    ring.count = timer->ring_bytes / ring.step;
    ring.start = (uint8_t *)harness_unset_memory(harness, ring.count * ring.step);
    return ring;
}

static Status check_ring(const GpuTimer *timer, size_t call_bytes) {
    size_t least = round_up(call_bytes, COPY_ALIGNMENT);
    return timer->ring_bytes >= least ? STATUS_OK
                                      : FAIL(STATUS_NO_MEMORY, "--ring must be at least %zu bytes", least);
}

static void copy_in_vram(Gpu *gpu, uint8_t *to, const uint8_t *from, size_t bytes) {
    gpu->ops->copy_within(gpu, GPU_COMPUTE, (DeviceMemory *)to, (const DeviceMemory *)from, bytes);
}

/* Returns the GPU's time for each of the ring's first `calls` calls. A failure is left for the test's end.
 */
static double time_round(Gpu *gpu, Ring ring, size_t calls, TimedCall *call, void *context) {
    GpuMark start = gpu->ops->timed_mark(gpu, GPU_COMPUTE);
    for (size_t i = 0; i < calls; i++)
        call(&gpu->device, context, ring.start + i * ring.step);
    GpuMark end = gpu->ops->timed_mark(gpu, GPU_COMPUTE);
    (void)gpu->ops->wait_for(gpu, end);
    return gpu->ops->seconds_between(gpu, start, end) / (double)calls;
}

/* Returns the time of one call, whose data must be in the ring's first place. A trial call shows how many
 * fit in the timer's seconds, and the fastest of several such rounds counts. */
static double time_calls(const GpuTimer *timer, Ring ring, TimedCall *call, void *context) {
    (void)timer->gpu->device.ops->wait(&timer->gpu->device);
    double started = clock_seconds();
    double first = time_round(timer->gpu, ring, 1, call, context);
    size_t calls = (size_t)fmin((double)ring.count, timer->seconds / ROUNDS / (clock_seconds() - started));
    if (calls == 0)
        return first;
    for (size_t i = 1; i < calls; i++)
        copy_in_vram(timer->gpu, ring.start + i * ring.step, ring.start, ring.step);
    double fastest = INFINITY;
    for (int round = 0; round < ROUNDS; round++)
        fastest = fmin(fastest, time_round(timer->gpu, ring, calls, call, context));
    return fastest;
}

/* The tests in this file measure their own time, so the harness's is dropped. */
static Status run_test_function(KernelTest *kernel_test, const Timing *timing) {
    return harness_run_on_gpu(timing->timer->gpu, kernel_test, timing, &(double){0});
}

static void copy_half(Device *device, void *bytes, uint8_t *data) {
    copy_in_vram((Gpu *)device, data + *(size_t *)bytes, data, *(size_t *)bytes);
}

static void memory_test(Harness *harness, const void *setting) {
    const Timing *timing = setting;
    size_t half = timing->timer->ring_bytes / 2;
    Ring whole = {.start = (uint8_t *)harness_unset_memory(harness, 2 * half), .count = 1};
    *timing->seconds = time_calls(timing->timer, whole, copy_half, &half);
}

Status gpu_time_memory(const GpuTimer *timer, double *bytes_per_second) {
    double seconds = 0;
    TRY(run_test_function(memory_test, &(Timing){.timer = timer, .seconds = &seconds}));
    *bytes_per_second = (double)timer->ring_bytes / seconds;
    return STATUS_OK;
}

typedef struct {
    const ProductCase *test;
    uint32_t count;
    Operand input;
    Buffer out; /* for all the products */
} ProductCall;

static size_t plane_bytes(const Matrix *matrix, uint32_t plane) {
    return matrix_plane_rows(matrix, plane) * matrix_plane_row_bytes(matrix, plane);
}

/* Lays a matrix's planes out from `offset` on, each aligned, and moves the offset past them. */
static Matrix place_matrix(Matrix matrix, uint8_t *data, size_t *offset) {
    for (uint32_t i = 0; matrix.rows > 0 && i < type_traits(matrix.type)->plane_count; i++) {
        matrix.planes[i] = (Plane){data ? data + *offset : NULL, matrix_plane_row_bytes(&matrix, i)};
        *offset += round_up(plane_bytes(&matrix, i), COPY_ALIGNMENT);
    }
    return matrix;
}

static size_t product_call_bytes(const ProductCase *test, uint32_t count) {
    size_t bytes = 0;
    place_matrix(test->weights, NULL, &bytes);
    place_matrix(test->gate, NULL, &bytes);
    return count * bytes;
}

static void multiply(Device *device, void *context, uint8_t *data) {
    const ProductCall *call = context;
    const ProductCase *test = call->test;
    Matrix weights[MAX_TIMED_PRODUCTS];
    Matrix gates[MAX_TIMED_PRODUCTS];
    Product products[MAX_TIMED_PRODUCTS];
    size_t offset = 0;
    for (size_t i = 0; i < call->count; i++) {
        weights[i] = place_matrix(test->weights, data, &offset);
        gates[i] = place_matrix(test->gate, data, &offset);
        products[i] = (Product){.weights = &weights[i],
                                .gate = test->gate.rows > 0 ? &gates[i] : NULL,
                                .out = buffer_rows(call->out, i * test->tokens, test->tokens)};
    }
    device->ops->reset_operand(device, &call->input);
    device->ops->multiply(device, &call->input, products, call->count);
}

static void fill_matrix(Harness *harness, Matrix shape, uint8_t *data, size_t *offset) {
    if (shape.rows == 0)
        return;
    const Matrix *sample = harness_matrix(harness, shape);
    Matrix placed = place_matrix(shape, data, offset);
    for (uint32_t i = 0; i < type_traits(shape.type)->plane_count; i++)
        copy_in_vram(harness_gpu(harness), (uint8_t *)placed.planes[i].data, sample->planes[i].data,
                     plane_bytes(&shape, i));
}

static void products_test(Harness *harness, const void *setting) {
    const Timing *timing = setting;
    const ProductCase *test = timing->test;
    Ring ring = take_ring(harness, timing->timer, product_call_bytes(test, timing->products));
    size_t bytes = 0;
    fill_matrix(harness, test->weights, ring.start, &bytes);
    fill_matrix(harness, test->gate, ring.start, &bytes);
    for (size_t i = 1; i < timing->products; i++)
        copy_in_vram(harness_gpu(harness), ring.start + i * bytes, ring.start, bytes);
    ProductCall call = {.test = test, .count = timing->products};
    call.input = harness_operand(harness, harness_buffer(harness, test->tokens, test->weights.columns));
    call.out = harness_buffer_of(harness, NULL, (size_t)timing->products * test->tokens, test->weights.rows);
    *timing->seconds = time_calls(timing->timer, ring, multiply, &call);
}

Status gpu_time_products(const GpuTimer *timer, const ProductCase *product, uint32_t count, Rates *rates) {
    double seconds = 0;
    TRY(check_ring(timer, product_call_bytes(product, count)));
    TRY(run_test_function(
        products_test, &(Timing){.timer = timer, .test = product, .products = count, .seconds = &seconds}));
    size_t bytes =
        matrix_bytes(&product->weights) + (product->gate.rows > 0 ? matrix_bytes(&product->gate) : 0);
    double weights = (double)(product->weights.rows + product->gate.rows) * product->weights.columns;
    *rates = (Rates){.bytes_per_second = count * (double)bytes / seconds,
                     .operations_per_second = 2 * weights * count * product->tokens / seconds,
                     .seconds = seconds};
    return STATUS_OK;
}

typedef struct {
    const AttentionCase *test;
    DeviceMemory **pages;
    Buffer queries, out;
} AttentionCall;

static size_t page_count(const AttentionCase *test) {
    return divide_up(test->position + test->tokens, KV_PAGE_TOKENS);
}

static KvCache place_cache(const Device *device, const AttentionCall *call, uint8_t *data) {
    KvCache cache = call->test->shape;
    for (size_t i = 0; i < page_count(call->test); i++)
        call->pages[i] = (DeviceMemory *)(data + i * device->ops->kv_page_bytes(&cache));
    cache.pages = call->pages;
    return cache;
}

static void attend(Device *device, void *context, uint8_t *data) {
    const AttentionCall *call = context;
    KvCache cache = place_cache(device, call, data);
    device->ops->attend(device, call->out, call->queries, &cache,
                        (AttentionSpan){.position = call->test->position, .scale = 0.5f});
}

static size_t cache_bytes(const Gpu *gpu, const AttentionCase *test) {
    return page_count(test) * gpu->device.ops->kv_page_bytes(&test->shape);
}

static void attention_timing_test(Harness *harness, const void *setting) {
    const Timing *timing = setting;
    const AttentionCase *test = timing->test;
    Device *device = harness_device(harness);
    KvCache shape = test->shape;
    uint32_t context = test->position + test->tokens;
    Ring ring = take_ring(harness, timing->timer, cache_bytes(harness_gpu(harness), test));
    AttentionCall call = {.test = test};
    call.pages = harness_host_memory(harness, page_count(test) * sizeof *call.pages);
    call.queries = harness_buffer(harness, test->tokens, test->group * shape.heads * shape.key_size);
    call.out = harness_buffer_of(harness, NULL, test->tokens, test->group * shape.heads * shape.value_size);
    Buffer keys = harness_buffer(harness, context, shape.heads * shape.key_size);
    Buffer values = harness_buffer(harness, context, shape.heads * shape.value_size);
    KvCache cache = place_cache(device, &call, ring.start);
    device->ops->kv_store(device, &cache, 0, keys, values);
    *timing->seconds = time_calls(timing->timer, ring, attend, &call);
}

AttentionCase gpu_timed_attention(uint32_t context, uint32_t tokens) {
    return (AttentionCase){.shape = {.type = KV_F16, .heads = 4, .key_size = 128, .value_size = 128},
                           .group = 8,
                           .position = context - tokens,
                           .tokens = tokens};
}

Status gpu_time_attention(const GpuTimer *timer, const AttentionCase *attention, Rates *rates) {
    double seconds = 0;
    TRY(check_ring(timer, cache_bytes(timer->gpu, attention)));
    TRY(run_test_function(attention_timing_test,
                          &(Timing){.timer = timer, .test = attention, .seconds = &seconds}));
    const KvCache *shape = &attention->shape;
    double context = attention->position + attention->tokens;
    double keys_seen = context - (attention->tokens - 1) / 2.0;
    double width = (double)attention->group * shape->heads * (shape->key_size + shape->value_size);
    *rates = (Rates){.bytes_per_second = context * (double)kv_token_bytes(shape) / seconds,
                     .operations_per_second = 2 * width * attention->tokens * keys_seen / seconds,
                     .seconds = seconds};
    return STATUS_OK;
}
