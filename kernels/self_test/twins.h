/* Compares a GPU with the CPU. A scene is a function that makes random inputs and runs some operations on
 * them. It is played once on each device, its two "twins", with the same random numbers, and then all the
 * buffers that it made are compared.
 *
 * What a scene gets from here is freed when it ends. It needs no error paths: an allocation that fails ends
 * the scene at once. */
#ifndef KERNELS_SELF_TEST_TWINS_H
#define KERNELS_SELF_TEST_TWINS_H

#include "io/base/basics.h"
#include "kernels/gpu.h"
#include "kernels/self_test/samples.h"

typedef struct {
    Device *cpu;
    Gpu *gpu;
} TwinDevices;

typedef struct Twin Twin;
typedef void Scene(Twin *twin, const void *setting);

/* Says where the GPU's result first differs from the CPU's. It is empty if they agree. */
typedef struct {
    char text[160];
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
static inline uint32_t twin_cache_draws(KvType type) {
    return kv_is_rotated(type) ? 4 : 1;
}

/* A difference is no failure: the status tells of refused memory and of a GPU that has failed. */
Status twins_compare(TwinDevices devices, Scene *scene, const void *setting, Comparison comparison,
                     Difference *difference);
/* Plays the scene on the GPU alone. `seconds` receives the GPU's time from twin_start_clock to the scene's
 * end.
 */
Status twin_play_on_gpu(Gpu *gpu, Scene *scene, const void *setting, double *seconds);

/* ---- For scenes ---- */

Device *twin_device(const Twin *twin);
/* NULL in the CPU's twin. */
Gpu *twin_gpu(const Twin *twin);
/* Says that the inputs are ready, and that the operations to be timed follow. */
void twin_start_clock(Twin *twin);

uint32_t twin_random(Twin *twin, uint32_t bound);
/* It holds NaNs of every width. */
void *twin_host_memory(Twin *twin, size_t bytes);
/* Host memory with values that are uniform between -1 and 1. */
float *twin_floats(Twin *twin, size_t count);

/* On the scene's device, with arbitrary contents. It is not compared. */
DeviceMemory *twin_unset_memory(Twin *twin, size_t bytes);
/* The same, holding `contents`, or NaNs of every width if that is NULL. */
DeviceMemory *twin_memory(Twin *twin, const void *contents, size_t bytes);
/* Sentinels lie before, between and after its rows, and must survive. Its rows are aligned to 16 bytes only
 * if their length is. Without `values` it holds NaNs. */
Buffer twin_buffer_of(Twin *twin, const float *values, size_t rows, size_t columns);
/* The same, with values that are uniform between -1 and 1. */
Buffer twin_buffer(Twin *twin, size_t rows, size_t columns);
/* Sets one value. */
void twin_poke(Twin *twin, Buffer buffer, size_t row, size_t column, float value);
Operand twin_operand(Twin *twin, Buffer values);
/* `shape` with pages for `tokens` tokens. */
const KvCache *twin_cache(Twin *twin, KvCache shape, uint32_t tokens);

/* Random weights with the type, shape and scaling of `shape`.
 *
 * A tall matrix would take long to make, and much RAM. So the CPU gets only its first few hundred rows, and
 * the GPU gets those over and over. Size the output by the matrix that is returned: a buffer that is wider on
 * the GPU is compared with the CPU's columns over and over too. */
const Matrix *twin_matrix(Twin *twin, Matrix shape);
/* A random bias for such a matrix, which repeats as its rows do. */
Buffer twin_bias(Twin *twin, const Matrix *matrix);

#endif
