/* The arithmetic of one layer's routed experts, as they arrive from the cache. In a layer on the GPU, those
 * in VRAM run there, while each of the others is either uploaded or run by the CPU. */
#ifndef RUNTIME_MOE_EXPERT_RUN_H
#define RUNTIME_MOE_EXPERT_RUN_H

#include "runtime/moe/experts.h"

/* A chunk's pairs of a token and an expert, sorted by expert. Each pair has a row in `inner` and in
 * `outputs`, so experts may finish in any order. */
typedef struct {
    uint32_t *starts;    /* the first row of each expert, and then the number of rows */
    uint32_t *tokens;    /* by row */
    float *weights;      /* by row; `outputs` are multiplied by them */
    uint32_t *pair_rows; /* by token * top_k + rank */
    Operand inner;
    Buffer outputs;
    /* The same on the CPU, in a layer on the GPU whose experts it may share. */
    Operand host_input, host_inner;
    Buffer host_outputs;
} ExpertBatch;

ExpertBatch expert_batch_take(const Experts *experts, Pass *pass, CacheShape shape);
/* routes and weights: tokens x top_k */
void expert_batch_sort(ExpertBatch *batch, const uint16_t *routes, const float *weights, uint32_t tokens,
                       CacheShape shape);
/* Runs every expert that the cache was asked for, filling batch->outputs. */
Status experts_run(const Experts *experts, Pass *pass, const Operand *input, const ExpertBatch *batch);

#endif
