#include "kernels/self_test/twins.h"

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    HOST_ALIGNMENT = 64,
    SENTINELS = 4, /* before each row of a buffer, and after the last */
    /* Of a matrix on the CPU: three of the GPU's tiles, so that a row taken from the wrong tile differs. */
    DISTINCT_ROWS = 384,
};

/* A NaN, so that reading one shows too. No arithmetic gives these bits. */
static const uint32_t SENTINEL = 0xffc0ffee;

typedef struct TwinAllocation {
    struct TwinAllocation *next;
    void *host;
    DeviceMemory *vram;
    Buffer buffer; /* has memory if this allocation is compared */
} TwinAllocation;

struct Twin {
    Device *device;
    Gpu *gpu;
    uint64_t seed;
    TwinAllocation *first, *last;
    GpuMark clock_start;
    Status failure;
    jmp_buf on_failure;
};

static _Noreturn void end_scene(Twin *twin, Status status) {
    twin->failure = status;
    longjmp(twin->on_failure, 1);
}

static TwinAllocation *add_allocation(Twin *twin) {
    TwinAllocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        end_scene(twin, FAIL_NO_MEMORY());
    if (twin->last)
        twin->last->next = allocation;
    else
        twin->first = allocation;
    twin->last = allocation;
    return allocation;
}

static void free_allocations(Twin *twin) {
    for (TwinAllocation *allocation = twin->first, *next; allocation; allocation = next) {
        next = allocation->next;
        if (allocation->vram)
            twin->gpu->ops->release(twin->gpu, allocation->vram);
        free(allocation->host);
        free(allocation);
    }
}

Device *twin_device(const Twin *twin) {
    return twin->device;
}

Gpu *twin_gpu(const Twin *twin) {
    return twin->gpu;
}

void twin_start_clock(Twin *twin) {
    if (twin->gpu)
        twin->clock_start = twin->gpu->ops->mark(twin->gpu, GPU_COMPUTE);
}

uint32_t twin_random(Twin *twin, uint32_t bound) {
    return random_below(&twin->seed, bound);
}

void *twin_host_memory(Twin *twin, size_t bytes) {
    TwinAllocation *allocation = add_allocation(twin);
    allocation->host = aligned_alloc(HOST_ALIGNMENT, round_up(bytes + 1, HOST_ALIGNMENT));
    if (!allocation->host)
        end_scene(twin, FAIL_NO_MEMORY());
    return memset(allocation->host, 0xff, bytes);
}

float *twin_floats(Twin *twin, size_t count) {
    float *values = twin_host_memory(twin, count * sizeof *values);
    sample_floats(&twin->seed, values, count);
    return values;
}

static void allocate_vram(Twin *twin, TwinAllocation *allocation, size_t bytes) {
    Status status = twin->gpu->ops->allocate(twin->gpu, bytes, &allocation->vram);
    if (status != STATUS_OK)
        end_scene(twin, status);
}

DeviceMemory *twin_unset_memory(Twin *twin, size_t bytes) {
    if (!twin->gpu)
        return twin_host_memory(twin, bytes);
    TwinAllocation *allocation = add_allocation(twin);
    allocate_vram(twin, allocation, bytes);
    return allocation->vram;
}

/* Hands the newest host memory to the scene's device. A GPU gets a copy, and the host's is freed. */
static DeviceMemory *move_to_device(Twin *twin, size_t bytes) {
    TwinAllocation *allocation = twin->last;
    if (!twin->gpu)
        return allocation->host;
    allocate_vram(twin, allocation, bytes);
    twin->gpu->ops->copy_in(twin->gpu, GPU_COMPUTE, allocation->vram, allocation->host, bytes);
    free(allocation->host);
    allocation->host = NULL;
    return allocation->vram;
}

DeviceMemory *twin_memory(Twin *twin, const void *contents, size_t bytes) {
    void *host = twin_host_memory(twin, bytes);
    if (contents)
        memcpy(host, contents, bytes);
    return move_to_device(twin, bytes);
}

static size_t values_with_sentinels(Buffer buffer) {
    return SENTINELS + (size_t)buffer.rows * buffer.stride;
}

/* The buffer is still in host memory, for the caller to fill and then to finish. */
static Buffer begin_buffer(Twin *twin, size_t rows, size_t columns) {
    Buffer buffer = {.rows = rows, .columns = columns, .stride = columns + SENTINELS};
    float *all = twin_host_memory(twin, values_with_sentinels(buffer) * sizeof *all);
    for (size_t row = 0; row <= rows; row++)
        for (size_t i = 0; i < SENTINELS; i++)
            memcpy(all + row * buffer.stride + i, &SENTINEL, sizeof SENTINEL);
    buffer.memory = (DeviceMemory *)(all + SENTINELS);
    return buffer;
}

static float *host_row(Buffer buffer, size_t row) {
    return (float *)buffer.memory + row * buffer.stride;
}

static Buffer finish_buffer(Twin *twin, Buffer buffer) {
    float *all = (float *)move_to_device(twin, values_with_sentinels(buffer) * sizeof *all);
    buffer.memory = (DeviceMemory *)(all + SENTINELS);
    twin->last->buffer = buffer;
    return buffer;
}

Buffer twin_buffer_of(Twin *twin, const float *values, size_t rows, size_t columns) {
    Buffer buffer = begin_buffer(twin, rows, columns);
    for (size_t row = 0; values && row < rows; row++)
        memcpy(host_row(buffer, row), values + row * columns, columns * sizeof *values);
    return finish_buffer(twin, buffer);
}

Buffer twin_buffer(Twin *twin, size_t rows, size_t columns) {
    Buffer buffer = begin_buffer(twin, rows, columns);
    for (size_t row = 0; row < rows; row++)
        sample_floats(&twin->seed, host_row(buffer, row), columns);
    return finish_buffer(twin, buffer);
}

void twin_poke(Twin *twin, Buffer buffer, size_t row, size_t column, float value) {
    twin->device->ops->upload(twin->device, buffer_columns(buffer_rows(buffer, row, 1), column, 1), &value);
}

Operand twin_operand(Twin *twin, Buffer values) {
    const DeviceOps *ops = twin->device->ops;
    Operand operand = {values, twin_memory(twin, NULL, ops->operand_bytes(values.rows, values.columns))};
    ops->reset_operand(twin->device, &operand);
    return operand;
}

const KvCache *twin_cache(Twin *twin, KvCache shape, uint32_t tokens) {
    size_t count = divide_up(tokens, KV_PAGE_TOKENS);
    size_t page_bytes = round_up(twin->device->ops->kv_page_bytes(&shape), HOST_ALIGNMENT);
    DeviceMemory **pages = twin_host_memory(twin, count * sizeof *pages);
    /* The pages are in one allocation and not in order, as they are in a session. */
    char *memory = (char *)twin_memory(twin, NULL, count * page_bytes);
    for (size_t i = 0; i < count; i++)
        pages[i] = (DeviceMemory *)(memory + (count - 1 - i) * page_bytes);
    KvCache *cache = twin_host_memory(twin, sizeof *cache);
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

static const uint8_t *repeat_in_vram(Twin *twin, const uint8_t *sample, size_t sample_bytes, size_t bytes) {
    Gpu *gpu = twin->gpu;
    DeviceMemory *vram = twin_unset_memory(twin, bytes);
    gpu->ops->copy_in(gpu, GPU_COMPUTE, vram, sample, sample_bytes);
    for (size_t filled = sample_bytes; filled < bytes; filled *= 2)
        gpu->ops->copy_within(gpu, GPU_COMPUTE, (DeviceMemory *)((char *)vram + filled), vram,
                              min_u64(filled, bytes - filled));
    return (const uint8_t *)vram;
}

const Matrix *twin_matrix(Twin *twin, Matrix shape) {
    Matrix *matrix = twin_host_memory(twin, sizeof *matrix);
    *matrix = shape;
    matrix->rows = distinct_rows(&shape);
    matrix_place(matrix, twin_host_memory(twin, matrix_bytes(matrix)));
    sample_weights(&twin->seed, matrix);
    if (!twin->gpu)
        return matrix;

    TwinAllocation *sample = twin->last;
    for (uint32_t i = 0; i < type_traits(shape.type)->plane_count; i++) {
        Plane *plane = &matrix->planes[i];
        plane->data = repeat_in_vram(twin, plane->data, matrix_plane_rows(matrix, i) * plane->row_stride,
                                     matrix_plane_rows(&shape, i) * plane->row_stride);
    }
    matrix->rows = shape.rows;
    free(sample->host);
    sample->host = NULL;
    return matrix;
}

Buffer twin_bias(Twin *twin, const Matrix *matrix) {
    uint32_t distinct = distinct_rows(matrix);
    Buffer bias = begin_buffer(twin, 1, matrix->rows);
    float *values = host_row(bias, 0);
    sample_floats(&twin->seed, values, distinct);
    for (size_t i = distinct; i < matrix->rows; i++)
        values[i] = values[i - distinct];
    return finish_buffer(twin, bias);
}

static Status play(Twin *twin, Scene *scene, const void *setting) {
    if (setjmp(twin->on_failure) != 0)
        return twin->failure;
    scene(twin, setting);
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
            if (isfinite(right) ? fabsf(value - right) <= tolerance * largest : !isfinite(value))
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

static const TwinAllocation *next_buffer(const TwinAllocation *allocation) {
    while (allocation && !allocation->buffer.memory)
        allocation = allocation->next;
    return allocation;
}

static Status compare_buffers(const Twin *cpu, const Twin *gpu, double tolerance, Difference *difference) {
    const TwinAllocation *expected = next_buffer(cpu->first);
    const TwinAllocation *actual = next_buffer(gpu->first);
    if (!expected)
        return FAIL(STATUS_INVALID, "the scene made no buffer to compare");
    while (expected && actual && difference->text[0] == '\0') {
        TRY(compare_buffer(gpu->gpu, expected->buffer, actual->buffer, tolerance, difference));
        expected = next_buffer(expected->next);
        actual = next_buffer(actual->next);
    }
    if ((expected == NULL) != (actual == NULL))
        return FAIL(STATUS_INVALID, "the scene made different buffers on the two devices");
    return STATUS_OK;
}

static Status compare_draw(TwinDevices devices, Scene *scene, const void *setting, double tolerance,
                           uint64_t seed, Difference *difference) {
    Twin cpu = {.device = devices.cpu, .seed = seed};
    Twin gpu = {.device = &devices.gpu->device, .gpu = devices.gpu, .seed = seed};
    difference->text[0] = '\0';
    /* The GPU goes first, so that it computes while the CPU does. */
    Status status = play(&gpu, scene, setting);
    if (status == STATUS_OK)
        status = play(&cpu, scene, setting);
    if (status == STATUS_OK)
        status = compare_buffers(&cpu, &gpu, tolerance, difference);
    free_allocations(&cpu);
    free_allocations(&gpu);
    return status;
}

Status twins_compare(TwinDevices devices, Scene *scene, const void *setting, Comparison comparison,
                     Difference *difference) {
    for (uint32_t draw = 0; draw < comparison.draws; draw++) {
        TRY(compare_draw(devices, scene, setting, comparison.tolerance, comparison.seed + draw, difference));
        if (difference->text[0] == '\0')
            break;
    }
    return STATUS_OK;
}

Status twin_play_on_gpu(Gpu *gpu, Scene *scene, const void *setting, double *seconds) {
    Twin twin = {.device = &gpu->device, .gpu = gpu};
    Status status = play(&twin, scene, setting);
    GpuMark end = gpu->ops->mark(gpu, GPU_COMPUTE);
    if (status == STATUS_OK)
        status = gpu->ops->wait_for(gpu, end);
    *seconds = gpu->ops->seconds_between(gpu, twin.clock_start, end);
    free_allocations(&twin);
    return status;
}
