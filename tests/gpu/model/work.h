/* How long the modelled GPU's kernels work. */
#ifndef TESTS_GPU_MODEL_WORK_H
#define TESTS_GPU_MODEL_WORK_H

#include <cuda_runtime.h>

/* Returns the seconds that a kernel which is being launched will spend on its bytes or its arithmetic. */
double work_seconds(const cudaLaunchConfig_t &config, const void *first_argument);

#endif
