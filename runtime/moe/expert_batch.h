/* The work of one layer's routed experts in a pass, and the arithmetic that both executors share. */
#ifndef RUNTIME_MOE_EXPERT_BATCH_H
#define RUNTIME_MOE_EXPERT_BATCH_H

#include "runtime/moe/experts.h"

/* The pass's pairs of a token and an expert, sorted by expert. Each pair has a row in `inner` and in
 * `outputs`, so experts may finish in any order. */
typedef struct {
    uint32_t *starts;    /* the first row of each expert, and then the number of rows */
    uint32_t *tokens;    /* by row */
    float *weights;      /* by row; `outputs` are multiplied by them */
    uint32_t *pair_rows; /* by token * top_k + rank */
    Operand inner;
    Buffer outputs;
} ExpertBatch;

ExpertBatch expert_batch_take(const Experts *experts, Scratch *scratch, CacheShape shape, uint32_t tokens);
/* Groups the pairs by expert, with a counting sort. `routes` and `weights` are tokens x top_k. */
void expert_batch_sort(ExpertBatch *batch, const uint16_t *routes, const float *weights, uint32_t tokens,
                       CacheShape shape);

/* Returns how many tokens chose the expert. */
static inline uint32_t expert_batch_tokens(const ExpertBatch *batch, uint32_t expert) {
    return batch->starts[expert + 1] - batch->starts[expert];
}

/* Returns the expert's rows of a buffer that has one for each pair. */
static inline Buffer expert_batch_rows(const ExpertBatch *batch, Buffer pairs, uint32_t expert) {
    return buffer_rows(pairs, batch->starts[expert], expert_batch_tokens(batch, expert));
}

/* A device that runs experts, and all that they need there. */
typedef struct {
    const Experts *experts;
    const ExpertBatch *batch;
    Device *device;
    Operand input, inner;
    Buffer outputs;
    Buffer biases[EXPERT_MATRICES];
} ExpertWorker;

enum { MOST_LAUNCHED = 64 }; /* experts in one product call */

/* Returns a worker on the running layer's own device. */
ExpertWorker expert_worker(const Experts *experts, const Pass *pass, const Operand *input,
                           const ExpertBatch *batch);
/* Returns the CPU's worker for a layer that runs on the GPU. The caller gives it its three buffers. */
ExpertWorker expert_worker_on_host(const Experts *experts, const Pass *pass, const ExpertBatch *batch);
/* Multiplies by whichever matrices of up to MOST_LAUNCHED experts have just been read. */
void expert_worker_run(const ExpertWorker *worker, const Arrival *arrivals, uint32_t count);

/* Returns how much of an expert's work an arrival allows. The gate and up matrices come with the first, and
 * the down matrix once the expert is whole. */
static inline double arrival_share(const Arrival *arrival) {
    return ((arrival->first ? 2.0 : 0.0) + (arrival->whole ? 1.0 : 0.0)) / EXPERT_MATRICES;
}

/* Gives the layer's experts to `run` as the cache delivers them, until all have come. An expert's slot is
 * released once `run` has had it whole. */
typedef void ArrivalHandler(void *user, const Arrival *arrivals, uint32_t count);
Status experts_await(Pass *pass, ArrivalHandler *run, void *user);

#endif
