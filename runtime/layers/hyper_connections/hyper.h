/* Manifold-constrained hyper-connections. The residual stream is several streams side by side. A layer
 * reads a weighted sum of them; then they are mixed with each other, and each gets a share of the layer's
 * output. All these weights are computed from the streams, token by token. */
#ifndef RUNTIME_LAYERS_HYPER_CONNECTIONS_HYPER_H
#define RUNTIME_LAYERS_HYPER_CONNECTIONS_HYPER_H

#include "runtime/layers/norm.h"

typedef struct {
    uint32_t width, streams; /* the width is each stream's */
    uint32_t rounds;         /* Sinkhorn iterations, which balance the mixing matrix */
    float epsilon, norm_epsilon;
} HyperSpec;

typedef struct {
    const char *projection, *bases, *scales;
} HyperNames;

/* Turns the streams into a layer's input, through `norm`. With `writes`, it also computes the weights with
 * which the layer's output goes back into the streams. */
const Layer *hyper_reader_create(NetworkBuilder *builder, const HyperSpec *spec, const HyperNames *names,
                                 const Norm *norm, bool writes);
/* A step that runs `inner` on what the reader reads. The reader must have been created with `writes`. */
const Layer *hyper_step_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner);
/* The first step: copies the embedding into every stream. */
const Layer *hyper_start_create(NetworkBuilder *builder, uint32_t width, const Layer *embedding);

#endif
