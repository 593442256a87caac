/* Chooses how a long prompt goes through the model. Chunk by chunk, each chunk reads most of the experts
 * again, which costs nothing while the arithmetic takes longer. Where the disk is the limit, as with a GPU,
 * it is faster to take the whole prompt through one layer after another, in pieces. */
#ifndef RUNTIME_PREFILL_ORDER_H
#define RUNTIME_PREFILL_ORDER_H

#include "runtime/model.h"

/* The next pass of a prompt. */
typedef struct {
    uint32_t rows;
    uint32_t piece_rows; /* 0 for a plain chunk */
} PrefillPass;

/* `wanted` tokens are to follow a sequence of `position` tokens. */
PrefillPass prefill_order_choose(const offload_model *model, uint32_t position, size_t wanted);
/* Learns from a pass for how long the disk was busy, and how long the arithmetic took. */
void prefill_order_record(offload_model *model, uint32_t rows, double reading_seconds,
                          double computing_seconds);

#endif
