/* Mamba-2: a state-space layer in which each head forgets at one rate, and a group of heads shares its keys
 * (B) and queries (C). */
#ifndef RUNTIME_LAYERS_RECURRENT_MAMBA_H
#define RUNTIME_LAYERS_RECURRENT_MAMBA_H

#include "runtime/layers/recurrent/delta_memory.h"

/* Reads the layer's sizes from the config. The spec's key heads are Mamba's groups. */
DeltaSpec mamba_read(NetworkBuilder *builder, uint32_t width, float norm_epsilon);
const Layer *mamba_create(NetworkBuilder *builder, const DeltaSpec *spec);

#endif
