/* Kimi Delta Attention: linear attention in which each channel of a key forgets at its own rate. */
#ifndef RUNTIME_LAYERS_RECURRENT_DELTA_ATTENTION_H
#define RUNTIME_LAYERS_RECURRENT_DELTA_ATTENTION_H

#include "runtime/layers/recurrent/delta_memory.h"

/* Returns whether the current layer has Kimi Delta Attention. `other_kind` is what layer_types may call the
 * other layers, besides "full_attention". */
bool delta_attention_in_layer(NetworkBuilder *builder, const char *other_kind);
/* Reads the current layer's settings. `default_lower_bound` serves a config.json that does not mention the
 * bound; 0 stands for none. */
DeltaSpec delta_attention_read(NetworkBuilder *builder, uint32_t width, float norm_epsilon,
                               float default_lower_bound);
/* Keys and values have the same heads and size. */
const Layer *delta_attention_create(NetworkBuilder *builder, const DeltaSpec *spec);

#endif
