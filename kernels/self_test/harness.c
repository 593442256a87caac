#include "kernels/self_test/harness.h"

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    HOST_ALIGNMENT = 64,
    SENTINELS = 4, /* before each row of a buffer, and after the last */
    /* The rows of a matrix that the CPU gets: three of the GPU's tiles, so that a row taken from the wrong
     * tile differs. */
    DISTINCT_ROWS = 384,
};

/* The sentinel is a NaN, so that a kernel which reads one is caught too. No arithmetic gives these bits. */
static const uint32_t SENTINEL = 0xffc0ffee;

typedef struct HarnessAllocation {
    struct HarnessAllocation *next;
    void *host;
    DeviceMemory *vram;
    Buffer buffer; /* has memory if this allocation is compared */
} HarnessAllocation;

struct Harness {
    Device *device;
    Gpu *gpu;
    uint64_t seed;
    HarnessAllocation *first, *last;
    GpuMark clock_start;
    Status failure;
    jmp_buf on_failure;
};

static _Noreturn void end_test(Harness *harness, Status status) {
    harness->failure = status;
    longjmp(harness->on_failure, 1);
}

static HarnessAllocation *add_allocation(Harness *harness) {
    HarnessAllocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        end_test(harness, FAIL_NO_MEMORY());
    if (harness->last)
        harness->last->next = allocation;
    else
        harness->first = allocation;
    harness->last = allocation;
    return allocation;
}

static void free_allocations(Harness *harness) {
    HarnessAllocation *allocation = harness->first;
    while (allocation) {
        HarnessAllocation *next = allocation->next;
        if (allocation->vram)
            harness->gpu->ops->release(harness->gpu, allocation->vram);
        free(allocation->host);
        free(allocation);
        allocation = next;
    }
}

Device *harness_device(const Harness *harness) {
    return harness->device;
}

Gpu *harness_gpu(const Harness *harness) {
    return harness->gpu;
}

void harness_start_clock(Harness *harness) {
    if (harness->gpu)
        harness->clock_start = harness->gpu->ops->timed_mark(harness->gpu, GPU_COMPUTE);
}

uint32_t harness_random(Harness *harness, uint32_t bound) {
    return random_below(&harness->seed, bound);
}

void *harness_host_memory(Harness *harness, size_t bytes) {
    HarnessAllocation *allocation = add_allocation(harness);
    allocation->host = aligned_alloc(HOST_ALIGNMENT, round_up(bytes + 1, HOST_ALIGNMENT));
    if (!allocation->host)
        end_test(harness, FAIL_NO_MEMORY());
    return memset(allocation->host, 0xff, bytes);
}

float *harness_floats(Harness *harness, size_t count) {
    float *values = harness_host_memory(harness, count * sizeof *values);
    sample_floats(&harness->seed, values, count);
    return values;
}

static void allocate_vram(Harness *harness, HarnessAllocation *allocation, size_t bytes) {
    Status status = harness->gpu->ops->allocate(harness->gpu, bytes, &allocation->vram);
    if (status != STATUS_OK)
        end_test(harness, status);
}

DeviceMemory *harness_unset_memory(Harness *harness, size_t bytes) {
    if (!harness->gpu)
        return harness_host_memory(harness, bytes);
    HarnessAllocation *allocation = add_allocation(harness);
    allocate_vram(harness, allocation, bytes);
    return allocation->vram;
}

/* Hands the newest host memory to the test's device. A GPU gets a copy, and the host's is freed. */
static DeviceMemory *move_to_device(Harness *harness, size_t bytes) {
    HarnessAllocation *allocation = harness->last;
    if (!harness->gpu)
        return allocation->host;
    allocate_vram(harness, allocation, bytes);
    harness->gpu->ops->copy_in(harness->gpu, GPU_COMPUTE, allocation->vram, allocation->host, bytes);
    free(allocation->host);
    allocation->host = NULL;
    return allocation->vram;
}

DeviceMemory *harness_memory(Harness *harness, const void *contents, size_t bytes) {
    void *host = harness_host_memory(harness, bytes);
    if (contents)
        memcpy(host, contents, bytes);
    return move_to_device(harness, bytes);
}

static size_t values_with_sentinels(Buffer buffer) {
    return SENTINELS + (size_t)buffer.rows * buffer.stride;
}

/* The buffer is still in host memory, for the caller to fill and then to finish. */
static Buffer begin_buffer(Harness *harness, size_t rows, size_t columns) {
    Buffer buffer = {.rows = rows, .columns = columns, .stride = columns + SENTINELS};
    float *all = harness_host_memory(harness, values_with_sentinels(buffer) * sizeof *all);
    for (size_t row = 0; row <= rows; row++)
        for (size_t i = 0; i < SENTINELS; i++)
            memcpy(all + row * buffer.stride + i, &SENTINEL, sizeof SENTINEL);
    buffer.memory = (DeviceMemory *)(all + SENTINELS);
    return buffer;
}

static float *host_row(Buffer buffer, size_t row) {
    return (float *)buffer.memory + row * buffer.stride;
}

static Buffer finish_buffer(Harness *harness, Buffer buffer) {
    float *all = (float *)move_to_device(harness, values_with_sentinels(buffer) * sizeof *all);
    buffer.memory = (DeviceMemory *)(all + SENTINELS);
    harness->last->buffer = buffer;
    return buffer;
}

Buffer harness_buffer_of(Harness *harness, const float *values, size_t rows, size_t columns) {
    Buffer buffer = begin_buffer(harness, rows, columns);
    for (size_t row = 0; values && row < rows; row++)
        memcpy(host_row(buffer, row), values + row * columns, columns * sizeof *values);
    return finish_buffer(harness, buffer);
}

Buffer harness_buffer(Harness *harness, size_t rows, size_t columns) {
    Buffer buffer = begin_buffer(harness, rows, columns);
    for (size_t row = 0; row < rows; row++)
        sample_floats(&harness->seed, host_row(buffer, row), columns);
    return finish_buffer(harness, buffer);
}

void harness_poke(Harness *harness, Buffer buffer, size_t row, size_t column, float value) {
    harness->device->ops->upload(harness->device, buffer_columns(buffer_rows(buffer, row, 1), column, 1),
                                 &value);
}

Operand harness_operand(Harness *harness, Buffer values) {
    const DeviceOps *ops = harness->device->ops;
    Operand operand = {values,
                       harness_memory(harness, NULL, ops->operand_bytes(values.rows, values.columns))};
    ops->reset_operand(harness->device, &operand);
    return operand;
}

const KvCache *harness_cache(Harness *harness, KvCache shape, uint32_t tokens) {
    size_t count = divide_up(tokens, KV_PAGE_TOKENS);
    size_t page_bytes = round_up(harness->device->ops->kv_page_bytes(&shape), HOST_ALIGNMENT);
    DeviceMemory **pages = harness_host_memory(harness, count * sizeof *pages);
    /* The pages are in one allocation and not in order, as they are in a session. */
    char *memory = (char *)harness_memory(harness, NULL, count * page_bytes);
    for (size_t i = 0; i < count; i++)
        pages[i] = (DeviceMemory *)(memory + (count - 1 - i) * page_bytes);
    KvCache *cache = harness_host_memory(harness, sizeof *cache);
    *cache = shape;
    cache->pages = pages;
    return cache;
}

/* Rows that share their scales must repeat together. */
static uint32_t distinct_rows(const Matrix *matrix) {
    uint64_t tile = (uint64_t)1 << matrix->scaling.row_shift;
    if (matrix->scaling.skipped_rows > 0)
        return matrix->rows;
    return min_u64(matrix->rows, tile < matrix->rows ? round_up(DISTINCT_ROWS, tile) : DISTINCT_ROWS);
}

static const uint8_t *repeat_in_vram(Harness *harness, const uint8_t *sample, size_t sample_bytes,
                                     size_t bytes) {
    Gpu *gpu = harness->gpu;
    DeviceMemory *vram = harness_unset_memory(harness, bytes);
    gpu->ops->copy_in(gpu, GPU_COMPUTE, vram, sample, sample_bytes);
    for (size_t filled = sample_bytes; filled < bytes; filled *= 2)
        gpu->ops->copy_within(gpu, GPU_COMPUTE, (DeviceMemory *)((char *)vram + filled), vram,
                              min_u64(filled, bytes - filled));
    return (const uint8_t *)vram;
}

const Matrix *harness_matrix(Harness *harness, Matrix shape) {
    Matrix *matrix = harness_host_memory(harness, sizeof *matrix);
    *matrix = shape;
    matrix->rows = distinct_rows(&shape);
    matrix_place(matrix, harness_host_memory(harness, matrix_bytes(matrix)));
    sample_weights(&harness->seed, matrix);
    if (!harness->gpu)
        return matrix;

    HarnessAllocation *sample = harness->last;
    for (uint32_t i = 0; i < type_traits(shape.type)->plane_count; i++) {
        Plane *plane = &matrix->planes[i];
        plane->data = repeat_in_vram(harness, plane->data, matrix_plane_rows(matrix, i) * plane->row_stride,
                                     matrix_plane_rows(&shape, i) * plane->row_stride);
    }
    matrix->rows = shape.rows;
    free(sample->host);
    sample->host = NULL;
    return matrix;
}

Buffer harness_bias(Harness *harness, const Matrix *matrix) {
    uint32_t distinct = distinct_rows(matrix);
    Buffer bias = begin_buffer(harness, 1, matrix->rows);
    float *values = host_row(bias, 0);
    sample_floats(&harness->seed, values, distinct);
    for (size_t i = distinct; i < matrix->rows; i++)
        values[i] = values[i - distinct];
    return finish_buffer(harness, bias);
}

static Status run_test_function(Harness *harness, KernelTest *kernel_test, const void *setting) {
    if (setjmp(harness->on_failure) != 0)
        return harness->failure;
    kernel_test(harness, setting);
    return STATUS_OK;
}

static float largest_finite(Buffer buffer) {
    float largest = 0;
    for (size_t row = 0; row < buffer.rows; row++)
        for (const float *value = host_row(buffer, row); value < host_row(buffer, row) + buffer.columns;
             value++)
            if (isfinite(*value))
                largest = fmaxf(largest, fabsf(*value));
    return largest;
}

static bool has_sentinels(Buffer buffer) {
    for (size_t row = 0; row <= buffer.rows; row++)
        for (size_t i = 1; i <= SENTINELS; i++)
            if (memcmp((const char *)(host_row(buffer, row) - i), &SENTINEL, sizeof SENTINEL) != 0)
                return false;
    return true;
}

/* Both buffers are in host memory. */
static void find_difference(Buffer expected, Buffer actual, double tolerance, Difference *difference) {
    if (!has_sentinels(actual)) {
        snprintf(difference->text, sizeof difference->text, "the GPU wrote outside a buffer of %u x %u",
                 actual.rows, actual.columns);
        return;
    }
    float largest = largest_finite(expected);
    for (size_t row = 0; row < actual.rows; row++) {
        for (size_t column = 0; column < actual.columns; column++) {
            float right = host_row(expected, row)[column % expected.columns];
            float value = host_row(actual, row)[column];
            bool agrees = isfinite(right) ? fabsf(value - right) <= tolerance * largest : !isfinite(value);
            if (agrees)
                continue;
            snprintf(difference->text, sizeof difference->text,
                     "the GPU has %g and the CPU %g, in row %zu and column %zu of %u x %u values up to %g",
                     value, right, row, column, actual.rows, actual.columns, largest);
            return;
        }
    }
}

static Status compare_buffer(Gpu *gpu, Buffer expected, Buffer on_gpu, double tolerance,
                             Difference *difference) {
    size_t bytes = values_with_sentinels(on_gpu) * sizeof(float);
    float *all = malloc(bytes);
    if (!all)
        return FAIL_NO_MEMORY();
    gpu->ops->copy_out(gpu, GPU_COMPUTE, all, (DeviceMemory *)((float *)on_gpu.memory - SENTINELS), bytes);
    Status status = gpu->device.ops->wait(&gpu->device);
    Buffer actual = on_gpu;
    actual.memory = (DeviceMemory *)(all + SENTINELS);
    if (status == STATUS_OK)
        find_difference(expected, actual, tolerance, difference);
    free(all);
    return status;
}

static const HarnessAllocation *next_buffer(const HarnessAllocation *allocation) {
    while (allocation && !allocation->buffer.memory)
        allocation = allocation->next;
    return allocation;
}

static Status compare_buffers(const Harness *cpu, const Harness *gpu, double tolerance,
                              Difference *difference) {
    const HarnessAllocation *expected = next_buffer(cpu->first);
    const HarnessAllocation *actual = next_buffer(gpu->first);
    if (!expected)
        return FAIL(STATUS_INVALID, "the test made no buffer to compare");
    while (expected && actual && difference->text[0] == '\0') {
        TRY(compare_buffer(gpu->gpu, expected->buffer, actual->buffer, tolerance, difference));
        expected = next_buffer(expected->next);
        actual = next_buffer(actual->next);
    }
    if ((expected == NULL) != (actual == NULL))
        return FAIL(STATUS_INVALID, "the test made different buffers on the two devices");
    return STATUS_OK;
}

static Status compare_draw(DevicePair devices, KernelTest *kernel_test, const void *setting, double tolerance,
                           uint64_t seed, Difference *difference) {
    Harness cpu = {.device = devices.cpu, .seed = seed};
    Harness gpu = {.device = &devices.gpu->device, .gpu = devices.gpu, .seed = seed};
    difference->text[0] = '\0';
    /* The GPU goes first, so that it computes while the CPU does. */
    Status status = run_test_function(&gpu, kernel_test, setting);
    if (status == STATUS_OK)
        status = run_test_function(&cpu, kernel_test, setting);
    if (status == STATUS_OK)
        status = compare_buffers(&cpu, &gpu, tolerance, difference);
    free_allocations(&cpu);
    free_allocations(&gpu);
    return status;
}

Status harness_compare(DevicePair devices, KernelTest *kernel_test, const void *setting,
                       Comparison comparison, Difference *difference) {
    for (uint32_t draw = 0; draw < comparison.draws; draw++) {
        TRY(compare_draw(devices, kernel_test, setting, comparison.tolerance, comparison.seed + draw,
                         difference));
        if (difference->text[0] == '\0')
            break;
    }
    return STATUS_OK;
}

Status harness_run_on_gpu(Gpu *gpu, KernelTest *kernel_test, const void *setting, double *seconds) {
    Harness harness = {.device = &gpu->device, .gpu = gpu};
    Status status = run_test_function(&harness, kernel_test, setting);
    GpuMark end = gpu->ops->timed_mark(gpu, GPU_COMPUTE);
    if (status == STATUS_OK)
        status = gpu->ops->wait_for(gpu, end);
    *seconds = gpu->ops->seconds_between(gpu, harness.clock_start, end);
    free_allocations(&harness);
    return status;
}
