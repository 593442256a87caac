/* The harness that compares a GPU with the CPU. A kernel test is a function that makes random inputs and runs
 * some operations on them. It runs once on each device with the same random numbers, and then all the buffers
 * that it made are compared.
 *
 * What a test gets from the harness is freed when it ends. It needs no error paths: an allocation that fails
 * ends the test at once. */
#ifndef KERNELS_SELF_TEST_HARNESS_H
#define KERNELS_SELF_TEST_HARNESS_H

#include "io/base/basics.h"
#include "kernels/gpu.h"
#include "kernels/self_test/samples.h"

/* The two devices that are compared. */
typedef struct {
    Device *cpu;
    Gpu *gpu;
} DevicePair;

/* The state of one run of a test on one device. */
typedef struct Harness Harness;
typedef void KernelTest(Harness *harness, const void *setting);

/* Says where the GPU's result first differs from the CPU's. It is empty if they agree. */
typedef struct {
    char text[192];
} Difference;

typedef struct {
    /* Relative to a buffer's largest value. Where the CPU's value is not finite, the GPU's must not be
     * either. */
    double tolerance;
    uint64_t seed;
    uint32_t draws; /* of random inputs, at least 1. The devices must agree on one of them. */
} Comparison;

/* A row of a rotated cache is quantised at the best of several widths. Where two nearly tie, the last bit of
 * a sum decides, so in a few draws of a hundred the devices differ although both are right. */
static inline uint32_t harness_cache_draws(KvType type) {
    return kv_is_rotated(type) ? 4 : 1;
}

/* Runs the test on both devices and compares their buffers. A difference is not a failure: the status only
 * tells of refused memory, or of a GPU that has failed. */
Status harness_compare(DevicePair devices, KernelTest *kernel_test, const void *setting,
                       Comparison comparison, Difference *difference);
/* Runs the test on the GPU alone. `seconds` receives the GPU's time from harness_start_clock to the test's
 * end. */
Status harness_run_on_gpu(Gpu *gpu, KernelTest *kernel_test, const void *setting, double *seconds);

/* ---- For use inside a test ---- */

Device *harness_device(const Harness *harness);
/* Returns NULL in the run on the CPU. */
Gpu *harness_gpu(const Harness *harness);
/* Says that the inputs are ready, and that the operations to be timed follow. */
void harness_start_clock(Harness *harness);

uint32_t harness_random(Harness *harness, uint32_t bound);
/* Returns host memory with all bits set, which reads as NaNs of every width. */
void *harness_host_memory(Harness *harness, size_t bytes);
/* Returns host memory with values that are uniform between -1 and 1. */
float *harness_floats(Harness *harness, size_t count);

/* Returns memory on the test's device, with arbitrary contents. It is not compared. */
DeviceMemory *harness_unset_memory(Harness *harness, size_t bytes);
/* The same, holding `contents`, or NaNs of every width if that is NULL. */
DeviceMemory *harness_memory(Harness *harness, const void *contents, size_t bytes);
/* Returns a buffer that will be compared, holding `values`, or NaNs if that is NULL. Sentinels lie before,
 * between and after its rows, and must survive. Its rows are aligned to 16 bytes only if their length is. */
Buffer harness_buffer_of(Harness *harness, const float *values, size_t rows, size_t columns);
/* The same, with values that are uniform between -1 and 1. */
Buffer harness_buffer(Harness *harness, size_t rows, size_t columns);
/* Sets one value. */
void harness_poke(Harness *harness, Buffer buffer, size_t row, size_t column, float value);
Operand harness_operand(Harness *harness, Buffer values);
/* Returns a cache of this shape, with pages for `tokens` tokens. */
const KvCache *harness_cache(Harness *harness, KvCache shape, uint32_t tokens);

/* Random weights with the type, shape and scaling of `shape`.
 *
 * A tall matrix would take long to make, and much RAM. So the CPU gets only its first few hundred rows, and
 * the GPU gets those over and over. Size the output by the matrix that is returned: a buffer that is wider on
 * the GPU is compared with the CPU's columns over and over too. */
const Matrix *harness_matrix(Harness *harness, Matrix shape);
/* A random bias for such a matrix, which repeats as its rows do. */
Buffer harness_bias(Harness *harness, const Matrix *matrix);

#endif
