/* Stands in for this folder in a build without CUDA. */
#include "kernels/gpu.h"

Status gpu_find(uint32_t number, GpuCard *card) {
    *card = (GpuCard){.number = number};
    return FAIL(STATUS_UNSUPPORTED, "this build has no CUDA; install the CUDA Toolkit and build again");
}

Status gpu_open(uint32_t number, Gpu **gpu) {
    GpuCard card;
    *gpu = NULL;
    return gpu_find(number, &card);
}
