/* Kimi Delta Attention: linear attention in which each channel of a key forgets at its own rate. */
#ifndef RUNTIME_LAYERS_RECURRENT_DELTA_ATTENTION_H
#define RUNTIME_LAYERS_RECURRENT_DELTA_ATTENTION_H

#include "runtime/layers/recurrent/delta_memory.h"

/* Keys and values have the same heads and size. */
const Layer *delta_attention_create(NetworkBuilder *builder, const DeltaSpec *spec);

#endif
