#include "tests/unit/kernels/harness.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_OWNED = 16384, MAX_TESTS = 64, ROW_GAP = 3, POISON = 0xff };

static struct {
    void *address;
    size_t bytes;
} mappings[MAX_OWNED];
static Device *devices[MAX_OWNED];
static size_t mapping_count, device_count;
static uint64_t seed;

void *guarded(size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = round_up(max_u64(bytes, 1), page);
    uint8_t *address = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(address != MAP_FAILED && mapping_count < MAX_OWNED);
    mappings[mapping_count].address = address;
    mappings[mapping_count++].bytes = usable + 2 * page;
    assert_int_equal(mprotect(address + page, usable, PROT_READ | PROT_WRITE), 0);
    memset(address + page, POISON, usable);
    return address + page + usable - bytes;
}

float *random_floats(size_t count) {
    float *values = guarded(count * sizeof *values);
    sample_floats(&seed, values, count);
    return values;
}

Buffer random_buffer(size_t rows, size_t columns) {
    size_t stride = columns + ROW_GAP;
    Buffer buffer = {guarded((rows ? rows * stride - ROW_GAP : 0) * sizeof(float)), rows, columns, stride};
    for (size_t row = 0; row < rows; row++)
        sample_floats(&seed, row_of(buffer, row), columns);
    return buffer;
}

void assert_gaps_untouched(Buffer buffer) {
    uint8_t poison[ROW_GAP * sizeof(float)];
    memset(poison, POISON, sizeof poison);
    for (size_t row = 0; row + 1 < buffer.rows; row++)
        assert_memory_equal(row_of(buffer, row) + buffer.columns, poison, sizeof poison);
}

void assert_same_rows(Buffer a, Buffer b) {
    for (size_t row = 0; row < a.rows; row++)
        assert_memory_equal(row_of(a, row), row_of(b, row), a.columns * sizeof(float));
}

Matrix random_scaled_matrix(Matrix shape) {
    for (uint32_t plane = 0; plane < type_traits(shape.type)->plane_count; plane++) {
        size_t stride = matrix_plane_row_bytes(&shape, plane) + ROW_GAP;
        shape.planes[plane] = (Plane){guarded(matrix_plane_rows(&shape, plane) * stride - ROW_GAP), stride};
    }
    sample_weights(&seed, &shape);
    return shape;
}

Matrix random_matrix(WeightType type, size_t rows, size_t columns) {
    return random_scaled_matrix(sample_shape(type, rows, columns));
}

Device *open_device(CpuLevel level, uint32_t threads) {
    assert_true(device_count < MAX_OWNED);
    assert_ok(cpu_device_create(&(CpuOptions){level, threads, 1 << 16}, &devices[device_count]));
    return devices[device_count++];
}

void check_close(const float *actual, const float *expected, size_t count, double tolerance, const char *file,
                 int line) {
    double error = relative_error(actual, expected, count);
    if (error > tolerance) {
        print_error("%zu values are off by %g, more than %g\n", count, error, tolerance);
        _fail(file, line);
    }
}

typedef struct {
    char name[96];
    void (*run)(CpuLevel level);
    CpuLevel level;
} Case;

static void run_case(void **state) {
    const Case *test = *state;
    seed = 0;
    test->run(test->level);
}

static int release_all(void **state) {
    (void)state;
    for (; device_count; device_count--)
        devices[device_count - 1]->ops->destroy(devices[device_count - 1]);
    for (; mapping_count; mapping_count--)
        munmap(mappings[mapping_count - 1].address, mappings[mapping_count - 1].bytes);
    return 0;
}

int run_at_each_level(const LevelTest *tests, size_t count, CpuLevel first) {
    static Case cases[MAX_TESTS];
    static struct CMUnitTest units[MAX_TESTS];
    size_t total = 0;
    assert_true(count * CPU_LEVEL_COUNT <= MAX_TESTS);
    for (CpuLevel level = first; level < CPU_LEVEL_COUNT; level++) {
        if (!cpu_level_available(level)) {
            printf("# skipped: this processor cannot run the level %s\n", cpu_level_name(level));
            continue;
        }
        for (size_t i = 0; i < count; i++, total++) {
            Case *test = &cases[total];
            *test = (Case){.run = tests[i].run, .level = level};
            snprintf(test->name, sizeof test->name, "%s at %s", tests[i].name, cpu_level_name(level));
            units[total] = (struct CMUnitTest){test->name, run_case, NULL, release_all, test};
        }
    }
    return _cmocka_run_group_tests("levels", units, total, NULL, NULL);
}
