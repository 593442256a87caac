#include "bench/gpu_timing.h"

#include <math.h>
#include <stdlib.h>

#include "bench/samples.h"
#include "io/basics.h"
#include "io/machine.h"

enum { ROUNDS = 3, COPY_ALIGNMENT = 256, QUERY_HEADS = 32, KV_HEADS = 4, HEAD_SIZE = 128 };

/* The two devices round the inputs differently. */
#define TOLERANCE 0.03

Status gpu_timer_open(GpuTimer *timer, uint32_t number, size_t ring_bytes, uint32_t max_columns) {
    *timer = (GpuTimer){.ring_bytes = ring_bytes};
    TRY(gpu_open(number, &timer->gpu));
    TRY(timer->gpu->ops->allocate(timer->gpu, ring_bytes, &timer->ring));
    return cpu_device_create(&(CpuOptions){cpu_level_best(), machine_default_threads(), max_columns},
                             &timer->cpu);
}

static void free_blocks(GpuTimer *timer) {
    while (timer->host_count > 0)
        free(timer->host[--timer->host_count]);
    while (timer->vram_count > 0)
        timer->gpu->ops->release(timer->gpu, timer->vram[--timer->vram_count]);
}

void gpu_timer_close(GpuTimer *timer) {
    free_blocks(timer);
    if (timer->cpu)
        timer->cpu->ops->destroy(timer->cpu);
    if (timer->gpu) {
        timer->gpu->ops->release(timer->gpu, timer->ring);
        timer->gpu->device.ops->destroy(&timer->gpu->device);
    }
}

/* Memory for either device. The CPU's is the host's. */
static Status take(GpuTimer *timer, const Device *device, size_t bytes, DeviceMemory **memory) {
    if (device == timer->cpu) {
        *memory = timer->host[timer->host_count++] = aligned_alloc(64, round_up(bytes + 1, 64));
        return *memory ? STATUS_OK : FAIL_NO_MEMORY();
    }
    TRY(timer->gpu->ops->allocate(timer->gpu, bytes, memory));
    timer->vram[timer->vram_count++] = *memory;
    return STATUS_OK;
}

/* The same random values on both devices. */
typedef struct {
    Buffer cpu, gpu;
} Pair;

static Status take_pair(GpuTimer *timer, uint32_t rows, uint32_t columns, Pair *pair) {
    Device *device = &timer->gpu->device;
    size_t count = (size_t)rows * columns;
    pair->cpu = pair->gpu = host_buffer(NULL, rows, columns);
    TRY(take(timer, timer->cpu, count * sizeof(float), &pair->cpu.memory));
    TRY(take(timer, device, count * sizeof(float), &pair->gpu.memory));
    sample_floats(&(uint64_t){timer->host_count}, (float *)pair->cpu.memory, count);
    device->ops->upload(device, pair->gpu, (float *)pair->cpu.memory);
    return STATUS_OK;
}

static Status compare_last_row(GpuTimer *timer, Pair out, const char *kernel) {
    Device *device = &timer->gpu->device;
    DeviceMemory *actual;
    TRY(take(timer, timer->cpu, out.gpu.columns * sizeof(float), &actual));
    device->ops->download(device, (float *)actual, buffer_rows(out.gpu, out.gpu.rows - 1, 1));
    TRY(device->ops->wait(device));
    double error = relative_error((float *)actual, (float *)out.cpu.memory, out.gpu.columns);
    return error <= TOLERANCE ? STATUS_OK
                              : FAIL(STATUS_INVALID, "the GPU's %s kernel is wrong by %g", kernel, error);
}

/* The ring, filled with copies of its first bytes. */
typedef struct {
    size_t step, count;
} Copies;

static Status plan_copies(const GpuTimer *timer, size_t bytes, Copies *copies) {
    copies->step = round_up(bytes, COPY_ALIGNMENT);
    copies->count = timer->ring_bytes / copies->step;
    return copies->count > 0 ? STATUS_OK
                             : FAIL(STATUS_INVALID, "--ring must be at least %zu bytes", copies->step);
}

static DeviceMemory *in_ring(const GpuTimer *timer, size_t offset) {
    return (DeviceMemory *)((char *)timer->ring + offset);
}

typedef void Call(GpuTimer *timer, void *context, size_t ring_offset);

/* Each round calls once for each copy, and the fastest round counts. */
static Status time_calls(GpuTimer *timer, Copies copies, Call *call, void *context, double *seconds) {
    Gpu *gpu = timer->gpu;
    for (size_t i = 1; i < copies.count; i++)
        gpu->ops->copy_within(gpu, GPU_COMPUTE, in_ring(timer, i * copies.step), timer->ring, copies.step);
    *seconds = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        GpuMark start = gpu->ops->mark(gpu, GPU_COMPUTE);
        for (size_t i = 0; i < copies.count; i++)
            call(timer, context, i * copies.step);
        GpuMark end = gpu->ops->mark(gpu, GPU_COMPUTE);
        TRY(gpu->ops->wait_for(gpu, end));
        *seconds = fmin(*seconds, gpu->ops->seconds_between(gpu, start, end) / (double)copies.count);
    }
    return STATUS_OK;
}

static void copy_half(GpuTimer *timer, void *context, size_t ring_offset) {
    (void)ring_offset;
    size_t bytes = *(size_t *)context;
    timer->gpu->ops->copy_within(timer->gpu, GPU_COMPUTE, in_ring(timer, bytes), timer->ring, bytes);
}

Status gpu_time_memory(GpuTimer *timer, double *bytes_per_second) {
    size_t half = timer->ring_bytes / 2 / COPY_ALIGNMENT * COPY_ALIGNMENT;
    double seconds;
    TRY(time_calls(timer, (Copies){0, 1}, copy_half, &half, &seconds));
    *bytes_per_second = 2 * (double)half / seconds;
    return STATUS_OK;
}

typedef struct {
    Matrix weights;
    Operand input;
    Buffer out;
} ProductCall;

static void multiply(Device *device, const ProductCall *call) {
    device->ops->reset_operand(device, &call->input);
    device->ops->multiply(device, &call->input, &(Product){.weights = &call->weights, .out = call->out}, 1);
}

/* Its planes stay aligned, since rows are whole blocks of 256 weights. */
static void multiply_in_ring(GpuTimer *timer, void *context, size_t ring_offset) {
    ProductCall *call = context;
    matrix_place(&call->weights, (uint8_t *)in_ring(timer, ring_offset));
    multiply(&timer->gpu->device, call);
}

Status gpu_time_product(GpuTimer *timer, WeightType type, uint32_t rows, uint32_t columns, uint32_t tokens,
                        Rates *rates) {
    free_blocks(timer);
    Gpu *gpu = timer->gpu;
    Matrix shape = sample_shape(type, rows, columns);
    size_t bytes = matrix_bytes(&shape);
    Copies copies;
    Pair in, out;
    DeviceMemory *weights;
    TRY(plan_copies(timer, bytes, &copies));
    TRY(take_pair(timer, tokens, columns, &in));
    TRY(take_pair(timer, tokens, rows, &out));
    TRY(take(timer, timer->cpu, bytes, &weights));
    ProductCall check = {shape, {buffer_rows(in.cpu, tokens - 1, 1), NULL}, buffer_rows(out.cpu, 0, 1)};
    ProductCall call = {shape, {in.gpu, NULL}, out.gpu};
    TRY(take(timer, timer->cpu, timer->cpu->ops->operand_bytes(1, columns), &check.input.workspace));
    TRY(take(timer, &gpu->device, gpu->device.ops->operand_bytes(tokens, columns), &call.input.workspace));
    matrix_place(&check.weights, (uint8_t *)weights);
    sample_weights(&(uint64_t){type}, &check.weights);
    multiply(timer->cpu, &check);
    gpu->ops->copy_in(gpu, GPU_COMPUTE, timer->ring, weights, bytes);
    multiply_in_ring(timer, &call, 0);
    TRY(compare_last_row(timer, out, type_traits(type)->name));
    double seconds;
    TRY(time_calls(timer, copies, multiply_in_ring, &call, &seconds));
    *rates = (Rates){(double)bytes / seconds, 2. * rows * columns * tokens / seconds};
    return STATUS_OK;
}

typedef struct {
    KvCache cache;
    DeviceMemory **pages;
    uint32_t context;
    Buffer queries, out;
} AttentionCall;

static size_t cache_bytes(const Device *device, const AttentionCall *call) {
    return divide_up(call->context, KV_PAGE_TOKENS) * device->ops->kv_page_bytes(&call->cache);
}

static void place_pages(const Device *device, AttentionCall *call, DeviceMemory *memory) {
    size_t bytes = device->ops->kv_page_bytes(&call->cache);
    for (size_t i = 0; i < divide_up(call->context, KV_PAGE_TOKENS); i++)
        call->pages[i] = (DeviceMemory *)((char *)memory + i * bytes);
    call->cache.pages = call->pages;
}

static void attend(Device *device, const AttentionCall *call) {
    device->ops->attend(device, call->out, call->queries, &call->cache,
                        (AttentionSpan){.position = call->context - call->queries.rows, .scale = 0.5f});
}

static void attend_in_ring(GpuTimer *timer, void *context, size_t ring_offset) {
    place_pages(&timer->gpu->device, context, in_ring(timer, ring_offset));
    attend(&timer->gpu->device, context);
}

static void store_and_attend(Device *device, AttentionCall *call, DeviceMemory *memory, Buffer keys,
                             Buffer values) {
    place_pages(device, call, memory);
    device->ops->kv_store(device, &call->cache, 0, keys, values);
    attend(device, call);
}

Status gpu_time_attention(GpuTimer *timer, uint32_t context, uint32_t tokens, Rates *rates) {
    free_blocks(timer);
    Device *device = &timer->gpu->device;
    AttentionCall call = {{KV_F16, KV_HEADS, HEAD_SIZE, .value_size = HEAD_SIZE}, .context = context};
    Copies copies;
    Pair keys, values, queries, out;
    DeviceMemory *list, *cpu_pages;
    TRY(plan_copies(timer, cache_bytes(device, &call), &copies));
    TRY(take_pair(timer, context, KV_HEADS * HEAD_SIZE, &keys));
    TRY(take_pair(timer, context, KV_HEADS * HEAD_SIZE, &values));
    TRY(take_pair(timer, tokens, QUERY_HEADS * HEAD_SIZE, &queries));
    TRY(take_pair(timer, tokens, QUERY_HEADS * HEAD_SIZE, &out));
    TRY(take(timer, timer->cpu, divide_up(context, KV_PAGE_TOKENS) * sizeof *call.pages, &list));
    TRY(take(timer, timer->cpu, cache_bytes(timer->cpu, &call), &cpu_pages));
    call.pages = (DeviceMemory **)list;
    call.queries = buffer_rows(queries.cpu, tokens - 1, 1);
    call.out = buffer_rows(out.cpu, 0, 1);
    store_and_attend(timer->cpu, &call, cpu_pages, keys.cpu, values.cpu);
    call.queries = queries.gpu;
    call.out = out.gpu;
    store_and_attend(device, &call, timer->ring, keys.gpu, values.gpu);
    TRY(compare_last_row(timer, out, "attention"));
    double seconds, seen = context - (tokens - 1) / 2.;
    TRY(time_calls(timer, copies, attend_in_ring, &call, &seconds));
    *rates = (Rates){(double)(context * kv_token_bytes(&call.cache)) / seconds,
                     4. * QUERY_HEADS * HEAD_SIZE * tokens * seen / seconds};
    return STATUS_OK;
}
