/* Gated DeltaNet: linear attention in which each head forgets at one rate. */
#ifndef RUNTIME_LAYERS_RECURRENT_DELTA_NET_H
#define RUNTIME_LAYERS_RECURRENT_DELTA_NET_H

#include "runtime/layers/recurrent/delta_memory.h"

/* Which projections are stored as one matrix, whose rows are grouped by key head. */
typedef struct {
    bool qkv_and_gates, strengths_and_decays;
} DeltaNetFusion;

const Layer *delta_net_create(NetworkBuilder *builder, const DeltaSpec *spec, DeltaNetFusion fusion);

#endif
