/* Chooses the layers that run on the GPU, and shares its memory out. The host's plan is made between these
 * two calls, since either memory may be what limits the context and the chunk. */
#ifndef RUNTIME_PLAN_PLAN_GPU_H
#define RUNTIME_PLAN_PLAN_GPU_H

#include "runtime/plan/plan.h"

/* In VRAM, the parts lie in this order: weights, upload memory, arena. */
typedef struct {
    uint64_t budget, dense_bytes, upload_bytes;
    ArenaShape arena;
    uint32_t upload_experts; /* 0 if no routed expert runs on the GPU */
    uint32_t slots;
    uint32_t layers, unsupported_layers, failed_layers;
    const char *unsupported; /* the first operation or type that has no GPU kernel, or NULL */
    uint64_t metadata_bytes; /* of RAM, for the VRAM cache's metadata and the spot checks */
} GpuPlan;

typedef struct {
    uint64_t budget;
    bool cpu_moe;
} GpuWishes;

/* Returns the name of an operation or a type that the layer needs and the GPU lacks, or NULL. */
const char *gpu_missing_kernel(const Network *network, const Gpu *gpu, int layer);
/* Returns the number of MoE layers whose routed experts may run on the GPU, as the network is placed now. */
uint32_t layers_with_gpu_experts(const Network *network);
/* Sets the network's placements, and the limits in `wishes`. Fails if no layer can run on the GPU. */
Status plan_gpu_layers(Network *network, const PlanFacts *facts, GpuWishes gpu_wishes, PlanWishes *wishes,
                       GpuPlan *plan);
/* Sizes the GPU's arena for the context and the chunk that the host's plan has chosen. */
void plan_gpu_arena(const PlanFacts *facts, const Plan *host, GpuPlan *plan);

static inline uint64_t plan_gpu_bytes(const GpuPlan *plan) {
    return plan->dense_bytes + plan->upload_bytes + plan->arena.slabs * plan->arena.slab_bytes;
}

#endif
