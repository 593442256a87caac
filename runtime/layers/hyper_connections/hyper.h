/* Manifold-constrained hyper-connections. The residual stream is several streams side by side. A layer
 * reads a weighted sum of them; then they are mixed with each other, and each gets a share of the layer's
 * output. All these weights are computed from the streams, token by token.
 *
 * In the single-pass form, the weights for reading lag by one step: a layer reads with those that the step
 * before it computed. They travel in some further columns at the end of the residual stream. */
#ifndef RUNTIME_LAYERS_HYPER_CONNECTIONS_HYPER_H
#define RUNTIME_LAYERS_HYPER_CONNECTIONS_HYPER_H

#include "runtime/layers/norm.h"

typedef struct {
    uint32_t width, streams; /* the width is each stream's */
    uint32_t rounds;         /* Sinkhorn iterations, which balance the mixing matrix */
    float epsilon, norm_epsilon;
    bool single_pass;
} HyperSpec;

typedef struct {
    const char *projection, *bases, *scales;
} HyperNames;

/* The names of a layer's two sets of weights. */
extern const HyperNames hyper_mixer_names, hyper_feed_forward_names;

/* Reads the settings from the config, and widens the network's stream to match. */
HyperSpec hyper_read(NetworkBuilder *builder, uint32_t width, float norm_epsilon, bool single_pass);

/* Turns the streams into a layer's input, through `norm`. With `writes`, it also computes the weights with
 * which the layer's output goes back into the streams. */
const Layer *hyper_reader_create(NetworkBuilder *builder, const HyperSpec *spec, const HyperNames *names,
                                 const Norm *norm, bool writes);
/* Creates a reader of the single-pass form, which writes. `previous` is the reader of the step before it, or
 * NULL in the first step, which reads the first stream. */
const Layer *hyper_lagging_reader_create(NetworkBuilder *builder, const HyperSpec *spec,
                                         const HyperNames *names, const Norm *norm, const Layer *previous);
/* Turns the streams into the head's input, through `norm`, with no weights of its own. It takes the streams'
 * mean, or in the single-pass form the weights that the last step computed. */
const Layer *hyper_plain_reader_create(NetworkBuilder *builder, const HyperSpec *spec, const Norm *norm);
/* A step that runs `inner` on what the reader reads. The reader must have been created with `writes`. */
const Layer *hyper_step_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner);
/* The first step: copies the embedding into every stream. */
const Layer *hyper_start_create(NetworkBuilder *builder, uint32_t width, const Layer *embedding);

#endif
