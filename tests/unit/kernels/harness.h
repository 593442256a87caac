/* Runs each test once for each CPU level, with memory that faults on an overrun. What a test gets from
 * here is freed when it ends. */
#ifndef TESTS_UNIT_KERNELS_HARNESS_H
#define TESTS_UNIT_KERNELS_HARNESS_H

#include "io/base/basics.h"
#include "kernels/cpu/cpu.h"
#include "kernels/self_test/samples.h"
#include "tests/unit/support.h"

typedef struct {
    const char *name;
    void (*run)(CpuLevel level);
} LevelTest;

#define LEVEL_TEST(function)                                                                                 \
    { #function, function }

/* Levels that cannot run here are skipped. Returns the exit status. */
int run_at_each_level(const LevelTest *tests, size_t count, CpuLevel first);

/* Filled with NaNs of every width, and ending at a page that cannot be touched. It is aligned to any
 * power of two that divides `bytes`. */
void *guarded(size_t bytes);
float *random_floats(size_t count);
/* Rows lie further apart than they are long, with NaNs between them. */
Buffer random_buffer(size_t rows, size_t columns);
/* The same; and with more than one row, they start at odd addresses. */
Matrix random_matrix(WeightType type, size_t rows, size_t columns);
/* The same, with the type, shape and scaling of `shape`. */
Matrix random_scaled_matrix(Matrix shape);
Device *open_device(CpuLevel level, uint32_t threads);

static inline float *row_of(Buffer buffer, size_t row) {
    return (float *)buffer.memory + row * buffer.stride;
}

static inline double dot(const float *a, const float *b, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

#define assert_close(actual, expected, count, tolerance)                                                     \
    check_close(actual, expected, count, tolerance, __FILE__, __LINE__)
void check_close(const float *actual, const float *expected, size_t count, double tolerance, const char *file,
                 int line);
/* Fails if something wrote between the rows of a random_buffer. */
void assert_gaps_untouched(Buffer buffer);
/* Bit for bit. */
void assert_same_rows(Buffer a, Buffer b);

#endif
