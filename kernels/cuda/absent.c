/* Stands in for this folder in a build without CUDA. */
#include "kernels/gpu.h"

Status gpu_open(uint32_t number, Gpu **gpu) {
    (void)number;
    *gpu = NULL;
    return FAIL(STATUS_UNSUPPORTED, "this build has no CUDA; install the CUDA Toolkit and build again");
}
