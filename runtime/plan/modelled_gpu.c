#include "runtime/plan/modelled_gpu.h"

#include <stdlib.h>

typedef struct {
    Gpu gpu;
    DeviceOps device_ops;
} ModelledGpu;

/* The CUDA back end has a kernel for every type, which its tests assert. */
static bool has_weight_type(WeightType type) {
    return type < TYPE_COUNT;
}

static bool has_kv_type(KvType type) {
    return type < KV_TYPE_COUNT;
}

/* Closing a GPU releases its memory, of which this one never has any. */
static void release(Gpu *gpu, DeviceMemory *memory) {
    (void)gpu, (void)memory;
}

static void destroy(Device *device) {
    free(device);
}

Status modelled_gpu_create(const Device *cpu, Gpu **gpu) {
    static const GpuOps ops = {
        .release = release, .has_weight_type = has_weight_type, .has_kv_type = has_kv_type};
    ModelledGpu *modelled = malloc(sizeof *modelled);
    if (!modelled)
        return FAIL_NO_MEMORY();
    /* A plan looks at which operations exist. The CUDA back end has all of the CPU's but this one. */
    modelled->device_ops = *cpu->ops;
    modelled->device_ops.multiply_transposed = NULL;
    modelled->device_ops.destroy = destroy;
    modelled->gpu = (Gpu){.device = {.ops = &modelled->device_ops, .name = "cuda"},
                          .ops = &ops,
                          .card.model = "a modelled GPU"};
    *gpu = &modelled->gpu;
    return STATUS_OK;
}
