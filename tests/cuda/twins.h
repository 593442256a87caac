/* Plays one scene on the CPU's reference kernels and again on the GPU, with the same random numbers, and
 * compares all the buffers that it made. What a scene gets from here is freed when it ends. */
#ifndef TESTS_CUDA_TWINS_H
#define TESTS_CUDA_TWINS_H

#include "bench/samples.h"
#include "io/basics.h"
#include "kernels/gpu.h"
#include "tests/cuda/suites.h"

/* As relative errors: what rounding to 16 bits may cost, and to 8. */
#define HALF_TOLERANCE 2e-3
#define BYTE_TOLERANCE 2e-2

/* The GPU that the tests share. */
Gpu *test_gpu(void);

typedef void Scene(Device *device, const void *setting);
/* Where the CPU's value is not finite, the GPU's must not be either. */
#define assert_twins(scene, setting, tolerance) check_twins(scene, setting, tolerance, __FILE__, __LINE__)
void check_twins(Scene *scene, const void *setting, double tolerance, const char *file, int line);

uint32_t twin_random(uint32_t bound);
void *twin_host_memory(size_t bytes);
/* On the scene's device, holding `contents`, or NaNs of every width. It is not compared. */
DeviceMemory *twin_memory(const void *contents, size_t bytes);
/* Sentinels lie before, between and after its rows, and must survive. Its rows are aligned to 16 bytes only
 * if their length is. Without `values` it holds NaNs. */
Buffer twin_buffer_of(const float *values, size_t rows, size_t columns);
/* Uniform between -1 and 1. */
float *twin_floats(size_t count);
Buffer twin_buffer(size_t rows, size_t columns);
/* Random weights with the type, shape and scaling of `shape`. */
const Matrix *twin_matrix(Matrix shape);
Operand twin_operand(Buffer values);
/* `shape` with pages for `tokens` tokens. */
const KvCache *twin_cache(KvCache shape, uint32_t tokens);
/* Sets one value. */
void twin_poke(Buffer buffer, size_t row, size_t column, float value);

#endif
