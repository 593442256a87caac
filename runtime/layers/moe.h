/* A Mixture-of-Experts layer: a resident router, experts from the cache, and perhaps a shared expert. */
#ifndef RUNTIME_LAYERS_MOE_H
#define RUNTIME_LAYERS_MOE_H

#include "runtime/layers/experts.h"
#include "runtime/layers/norm.h"
#include "runtime/router.h"

typedef struct {
    uint32_t width, inner_width;
    Router router;
    const char *router_names;
    ExpertNames expert_names;
    const Layer *shared; /* its output is added; or NULL */
    /* What turns the stream into this layer's input, so that earlier layers can apply its router. */
    const Norm *input_norm;
} MoeSpec;

const Layer *moe_create(Builder *builder, const MoeSpec *spec);

#endif
