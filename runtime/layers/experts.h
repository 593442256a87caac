/* The routed experts of one MoE layer: where they lie on disk, and their arithmetic as they arrive. */
#ifndef RUNTIME_LAYERS_EXPERTS_H
#define RUNTIME_LAYERS_EXPERTS_H

#include "runtime/builder.h"

typedef struct {
    const char *gate, *up, *down;
    const char *gate_up; /* a stack in which each expert's gate rows come before its up rows; or NULL */
} ExpertNames;

typedef enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES } ExpertMatrix;

typedef struct {
    StoredMatrix matrices[EXPERT_MATRICES]; /* of the first expert; the others differ only in place */
} Experts;

/* Adds the layer to the network's MoE layers. */
void experts_init(Experts *experts, Builder *builder, const ExpertNames *names, uint32_t width,
                  uint32_t inner_width);

/* A chunk's pairs of a token and an expert, sorted by expert. Each pair has a row in `inner` and in
 * `outputs`, so experts may finish in any order. */
typedef struct {
    uint32_t *starts;    /* the first row of each expert, and then the number of rows */
    uint32_t *tokens;    /* by row */
    uint32_t *pair_rows; /* by token * top_k + rank */
    Operand inner;
    Buffer outputs;
} ExpertBatch;

ExpertBatch expert_batch_take(const Experts *experts, Pass *pass, CacheShape shape);
/* routes: tokens x top_k */
void expert_batch_sort(ExpertBatch *batch, const uint16_t *routes, uint32_t tokens, CacheShape shape);
/* Runs every expert that the cache was asked for, filling batch->outputs. */
Status experts_run(const Experts *experts, Pass *pass, const Operand *input, const ExpertBatch *batch);

#endif
