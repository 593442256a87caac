/* Qwen4's per-layer embedding: a step that looks up the n-grams that end at each token, and adds what it
 * finds to each residual stream as far as it agrees with that stream. */
#ifndef RUNTIME_LAYERS_NGRAM_NGRAM_MEMORY_H
#define RUNTIME_LAYERS_NGRAM_NGRAM_MEMORY_H

#include "runtime/layers/hyper_connections/gated_streams.h"

/* `number` is this layer's index among those that have an n-gram table. */
const Layer *ngram_memory_create(NetworkBuilder *builder, const GatedStreamsSpec *spec, uint32_t number);

#endif
