#include "tests/cuda/twins.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu.h"

enum { MAX_ALLOCATIONS = 4096, MAX_BUFFERS = 512, MAX_COLUMNS = 8192, MAX_TESTS = 128, GAP = 4 };

/* A NaN, so that reading one shows too. No arithmetic gives these bits. */
static const uint32_t SENTINEL = 0xffc0ffee;

typedef struct {
    Device *device;
    uint64_t seed;
    void *host[MAX_ALLOCATIONS];
    DeviceMemory *vram[MAX_ALLOCATIONS];
    Buffer buffers[MAX_BUFFERS];
    size_t host_count, vram_count, buffer_count;
} Side;

static Gpu *gpu;
static Device *cpu;
static Side sides[2], *side;

Gpu *test_gpu(void) {
    if (!gpu)
        assert_ok(gpu_open(0, &gpu));
    return gpu;
}

static void clear_sides(void) {
    for (side = sides; side < sides + COUNT_OF(sides); side++) {
        while (side->vram_count > 0)
            gpu->ops->release(gpu, side->vram[--side->vram_count]);
        while (side->host_count > 0)
            free(side->host[--side->host_count]);
        side->buffer_count = 0;
    }
    side = sides;
}

static int close_devices(void **state) {
    (void)state;
    clear_sides();
    if (gpu)
        gpu->device.ops->destroy(&gpu->device);
    if (cpu)
        cpu->ops->destroy(cpu);
    gpu = NULL;
    cpu = NULL;
    return 0;
}

int run_suites(Suite extra, int argc, char **argv) {
    const Suite suites[] = {queue_suite,     row_suite,     multiply_suite, attention_suite,
                            recurrent_suite, routing_suite, sparse_suite,   extra};
    struct CMUnitTest tests[MAX_TESTS];
    size_t count = 0;
    for (const Suite *suite = suites; suite < suites + COUNT_OF(suites); suite++) {
        for (size_t i = 0; i < suite->count; i++, count++) {
            assert_true(count < MAX_TESTS);
            tests[count] = suite->tests[i];
            tests[count].teardown_func = close_devices;
        }
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return _cmocka_run_group_tests("cuda", tests, count, NULL, NULL) != 0;
}

uint32_t twin_random(uint32_t bound) {
    return random_below(&side->seed, bound);
}

void *twin_host_memory(size_t bytes) {
    assert_true(side->host_count < MAX_ALLOCATIONS);
    void *memory = side->host[side->host_count++] = aligned_alloc(64, round_up(bytes + 1, 64));
    assert_non_null(memory);
    return memset(memory, 0xff, bytes);
}

DeviceMemory *twin_memory(const void *contents, size_t bytes) {
    void *host = twin_host_memory(bytes);
    if (contents)
        memcpy(host, contents, bytes);
    if (side->device == cpu)
        return host;
    DeviceMemory **vram = &side->vram[side->vram_count++];
    assert_ok(gpu->ops->allocate(gpu, bytes, vram));
    gpu->ops->copy_in(gpu, GPU_COMPUTE, *vram, host, bytes);
    return *vram;
}

/* With the sentinels. */
static size_t value_count(Buffer buffer) {
    return GAP + (size_t)buffer.rows * buffer.stride;
}

Buffer twin_buffer_of(const float *values, size_t rows, size_t columns) {
    Buffer buffer = {NULL, rows, columns, columns + GAP};
    float *all = twin_host_memory(value_count(buffer) * sizeof *all);
    for (size_t i = 0; i < value_count(buffer); i++)
        if (i % buffer.stride < GAP)
            memcpy(&all[i], &SENTINEL, sizeof *all);
        else if (values)
            all[i] = *values++;
    buffer.memory = (DeviceMemory *)((float *)twin_memory(all, value_count(buffer) * sizeof *all) + GAP);
    assert_true(side->buffer_count < MAX_BUFFERS);
    return side->buffers[side->buffer_count++] = buffer;
}

float *twin_floats(size_t count) {
    float *values = twin_host_memory(count * sizeof *values);
    sample_floats(&side->seed, values, count);
    return values;
}

Buffer twin_buffer(size_t rows, size_t columns) {
    return twin_buffer_of(twin_floats(rows * columns), rows, columns);
}

const Matrix *twin_matrix(Matrix shape) {
    Matrix *matrix = twin_host_memory(sizeof *matrix);
    *matrix = shape;
    matrix_place(matrix, twin_host_memory(matrix_bytes(matrix)));
    sample_weights(&side->seed, matrix);
    for (uint32_t i = 0; i < type_traits(shape.type)->plane_count; i++) {
        Plane *plane = &matrix->planes[i];
        plane->data = (uint8_t *)twin_memory(plane->data, matrix_plane_rows(matrix, i) * plane->row_stride);
    }
    return matrix;
}

Operand twin_operand(Buffer values) {
    const DeviceOps *ops = side->device->ops;
    Operand operand = {values, twin_memory(NULL, ops->operand_bytes(values.rows, values.columns))};
    ops->reset_operand(side->device, &operand);
    return operand;
}

const KvCache *twin_cache(KvCache shape, uint32_t tokens) {
    size_t count = divide_up(tokens, KV_PAGE_TOKENS), bytes = side->device->ops->kv_page_bytes(&shape);
    DeviceMemory **pages = twin_host_memory(count * sizeof *pages);
    /* One allocation, as they have in a session, and not in order. */
    char *memory = (char *)twin_memory(NULL, count * round_up(bytes, 64));
    for (size_t i = 0; i < count; i++)
        pages[i] = (DeviceMemory *)(memory + (count - 1 - i) * round_up(bytes, 64));
    KvCache *cache = twin_host_memory(sizeof *cache);
    *cache = shape;
    cache->pages = pages;
    return cache;
}

void twin_poke(Buffer buffer, size_t row, size_t column, float value) {
    side->device->ops->upload(side->device, buffer_columns(buffer_rows(buffer, row, 1), column, 1), &value);
}

static void compare(size_t number, double tolerance, const char *file, int line) {
    Buffer buffer = sides[0].buffers[number];
    size_t count = value_count(buffer);
    const float *expected = (float *)buffer.memory - GAP;
    float *actual = twin_host_memory(count * sizeof *actual), largest = 0;
    gpu->ops->copy_out(gpu, GPU_COMPUTE, actual,
                       (DeviceMemory *)((float *)sides[1].buffers[number].memory - GAP),
                       count * sizeof *actual);
    assert_ok(gpu->device.ops->wait(&gpu->device));
    for (size_t i = 0; i < count; i++)
        largest = isfinite(expected[i]) ? fmaxf(largest, fabsf(expected[i])) : largest;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &actual[i], sizeof bits);
        if (i % buffer.stride < GAP ? bits == SENTINEL
            : isfinite(expected[i]) ? fabsf(actual[i] - expected[i]) <= tolerance * largest
                                    : !isfinite(actual[i]))
            continue;
        print_error("buffer %zu (%u x %u, largest %g), row %zu, column %d: the GPU has %g and the CPU %g\n",
                    number, buffer.rows, buffer.columns, largest, i / buffer.stride,
                    (int)(i % buffer.stride) - GAP, actual[i], expected[i]);
        _fail(file, line);
    }
}

void check_twins(Scene *scene, const void *setting, double tolerance, const char *file, int line) {
    static uint64_t scenes;
    if (!cpu)
        assert_ok(cpu_device_create(&(CpuOptions){CPU_REFERENCE, 1, MAX_COLUMNS}, &cpu));
    sides[0].device = cpu;
    sides[1].device = &test_gpu()->device;
    scenes++;
    for (side = sides; side < sides + COUNT_OF(sides); side++) {
        side->seed = scenes;
        scene(side->device, setting);
        assert_ok(side->device->ops->wait(side->device));
    }
    side = sides;
    assert_true(side->buffer_count > 0);
    assert_int_equal(sides[0].buffer_count, sides[1].buffer_count);
    for (size_t i = 0; i < side->buffer_count; i++)
        compare(i, tolerance, file, line);
    clear_sides();
}
