/* The inside of a MoE layer, for its two ways of running: moe.c, and moe_recorded.c for a token that the GPU
 * records. */
#ifndef RUNTIME_MOE_MOE_LAYER_H
#define RUNTIME_MOE_MOE_LAYER_H

#include "runtime/moe/executors.h"
#include "runtime/moe/look_ahead.h"
#include "runtime/moe/moe.h"

typedef struct {
    Layer layer;
    MoeSpec spec;
    RoutingLayer routing;
    Experts experts;
    Linear to_latent, from_latent;
} Moe;

typedef struct {
    Operand router_input, input; /* the same, unless the experts have a norm or a width of their own */
    Operand latent_sum;
    Choices choices;
    ExpertBatch batch;
    Buffer shared_output;
} MoeScratch;

/* Tells the cache which experts the layer needs, and starts reading those that are missing. */
void moe_fetch(const Moe *moe, Pass *pass, const Choices *choices);

/* Records the posting of the layer's choice, and the experts that are in VRAM. `ranked_rows` of the ranking
 * have been recorded. */
void moe_record_experts(const Moe *moe, Pass *pass, const MoeScratch *work, uint32_t ranked_rows);
void moe_measure_recorded(const Moe *moe, Scratch *scratch);

#endif
