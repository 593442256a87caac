/* What surrounds a layer: its norms, and the sum with the stream. */
#ifndef RUNTIME_LAYERS_RESIDUAL_H
#define RUNTIME_LAYERS_RESIDUAL_H

#include "runtime/layers/norm.h"

/* out = after(inner(before(in))). Either norm may be NULL. */
const Layer *sandwich_create(NetworkBuilder *builder, const Norm *before, const Layer *inner,
                             const Norm *after);
/* A step: stream += scale * inner(norm(stream)). The norm may be NULL. */
const Layer *residual_create(NetworkBuilder *builder, const Norm *norm, const Layer *inner, float scale);
/* A step that multiplies the stream by a tensor of one value. */
const Layer *rescale_create(NetworkBuilder *builder, const char *names);

#endif
