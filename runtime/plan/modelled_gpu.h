/* A GPU that is not in this machine. It answers what a memory plan asks, and can compute nothing. */
#ifndef RUNTIME_PLAN_MODELLED_GPU_H
#define RUNTIME_PLAN_MODELLED_GPU_H

#include "kernels/gpu.h"

/* Its KV pages and operands have the sizes that they have on `cpu`. Close it as any other GPU. */
Status modelled_gpu_create(const Device *cpu, Gpu **gpu);

#endif
