/* A step that adds a layer's output to the stream: stream += scale * layer(norm(stream)). */
#ifndef RUNTIME_LAYERS_RESIDUAL_H
#define RUNTIME_LAYERS_RESIDUAL_H

#include "runtime/layers/norm.h"

const Layer *residual_create(Builder *builder, const Norm *norm, const Layer *inner, float scale);

#endif
