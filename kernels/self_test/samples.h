/* Random inputs for kernels, and the comparison of their results. The benchmarks and tests use these too. */
#ifndef KERNELS_SELF_TEST_SAMPLES_H
#define KERNELS_SELF_TEST_SAMPLES_H

#include "kernels/device.h"

/* Draws values that are uniform between -1 and 1. `seed` is the generator's state. */
void sample_floats(uint64_t *seed, float *values, size_t count);
/* Overwrites a matrix with arbitrary codes and finite scales of either sign. */
void sample_weights(uint64_t *seed, const Matrix *matrix);
/* Sets only the scales. */
void sample_scales(uint64_t *seed, const Matrix *matrix);
/* A matrix without memory, scaled as published models of its type are. */
Matrix sample_shape(WeightType type, size_t rows, size_t columns);

/* Returns the largest difference, divided by the largest expected magnitude. It is infinite unless all
 * values are finite. */
double relative_error(const float *actual, const float *expected, size_t count);
/* What summing in another order may cost in float32, as a relative_error. */
#define ROUNDING_TOLERANCE 2e-5

/* A kernel's speed. A multiply-add counts as two operations. */
typedef struct {
    double bytes_per_second, operations_per_second;
    double seconds; /* of one call, on a GPU */
} Rates;

static inline Buffer host_buffer(float *values, size_t rows, size_t columns) {
    return (Buffer){.memory = (DeviceMemory *)values,
                    .rows = (uint32_t)rows,
                    .columns = (uint32_t)columns,
                    .stride = (uint32_t)columns};
}

#endif
