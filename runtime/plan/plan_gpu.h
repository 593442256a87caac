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
    const char *unsupported;
    uint64_t books_bytes; /* in RAM */
} GpuPlan;

typedef struct {
    uint64_t budget;
    bool cpu_moe;
} GpuWishes;

/* What the layer needs and the GPU lacks, or NULL. */
const char *gpu_missing_kernel(const Network *network, const Gpu *gpu, int layer);
/* Sets the network's placements, and the limits in `wishes`. Fails if not one layer can go. */
Status plan_gpu_layers(Network *network, const PlanFacts *facts, GpuWishes gpu_wishes, PlanWishes *wishes,
                       GpuPlan *plan);
void plan_gpu_arena(const PlanFacts *facts, const Plan *host, GpuPlan *plan);

static inline uint64_t plan_gpu_bytes(const GpuPlan *plan) {
    return plan->dense_bytes + plan->upload_bytes + plan->arena.slabs * plan->arena.slab_bytes;
}

#endif
