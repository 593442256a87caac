/* The two ways to run a layer's routed experts: one for a layer on the CPU, and one for a layer on the GPU.
 */
#ifndef RUNTIME_MOE_EXECUTORS_H
#define RUNTIME_MOE_EXECUTORS_H

#include "runtime/moe/expert_batch.h"

typedef struct {
    /* Runs every expert that the layer has asked the cache for, and fills batch->outputs. */
    Status (*run)(const Experts *experts, Pass *pass, const Operand *input, const ExpertBatch *batch);
    /* Takes the scratch that `run` will. NULL if that is none. */
    void (*measure)(const Experts *experts, Scratch *scratch, const Network *network, uint32_t tokens);
    /* Fetching a result stalls the device. So later layers' routers are applied together with the layer's
     * own, and all the rankings come in one transfer. Otherwise they are applied afterwards, while the disk
     * works. */
    bool fetches_once;
} ExpertExecutor;

extern const ExpertExecutor cpu_expert_executor;
extern const ExpertExecutor gpu_expert_executor;

static inline const ExpertExecutor *expert_executor(Place place) {
    return place == ON_GPU ? &gpu_expert_executor : &cpu_expert_executor;
}

#endif
