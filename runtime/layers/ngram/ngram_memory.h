/* A step that looks up the n-grams that end at each token, and adds what it finds to each residual stream as
 * far as it agrees with that stream. DeepSeek calls this Engram. Qwen4's per-layer embedding adds a
 * convolution. */
#ifndef RUNTIME_LAYERS_NGRAM_NGRAM_MEMORY_H
#define RUNTIME_LAYERS_NGRAM_NGRAM_MEMORY_H

#include "runtime/layers/hyper_connections/gated_streams.h"
#include "runtime/layers/hyper_connections/hyper.h"
#include "runtime/layers/ngram/engram_constants.h"

/* Creates Qwen4's form. `number` is this layer's index among those that have an n-gram table. */
const Layer *ngram_memory_create(NetworkBuilder *builder, const GatedStreamsSpec *spec, uint32_t number);
/* Creates DeepSeek's form, in one of the layers of ENGRAM_LAYER_KEYS. */
const Layer *engram_memory_create(NetworkBuilder *builder, const HyperSpec *hyper, const Engram *engram);

#endif
