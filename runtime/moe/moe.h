/* A Mixture-of-Experts layer: a resident router, experts from the cache, and perhaps a shared expert. */
#ifndef RUNTIME_MOE_MOE_H
#define RUNTIME_MOE_MOE_H

#include "kernels/router.h"
#include "runtime/layers/norm.h"
#include "runtime/moe/experts.h"

typedef struct {
    uint32_t width, inner_width;
    Router router;
    const char *router_names;
    const char *bias_names, *scale_names, *table_names; /* for the router's arrays; each may be NULL */
    ExpertNames expert_names;
    Activation activation;
    const Layer *shared; /* its output is added; or NULL */
    /* What turns rows of the stream into the router's input, so that earlier layers can apply the router. */
    const Layer *from_stream;
    /* If set, the layer's input is the stream itself, of which the routed experts see this norm. */
    const Norm *expert_norm;
    const Norm *output_norm; /* of the routed experts' sum; or NULL */
    /* Unless this is 0, the routed experts work on rows of this width. One matrix projects their input down
     * to it, and another their sum back up, after `output_norm`. */
    uint32_t latent_width;
    const char *to_latent_names, *from_latent_names;
    const Layer *first_run; /* if this is a later run of a looped layer, what moe_create gave for its first */
} MoeSpec;

const Layer *moe_create(NetworkBuilder *builder, const MoeSpec *spec);

#endif
