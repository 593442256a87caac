/* The last step: turns the stream into logits, for the tokens whose logits the pass wants. */
#ifndef RUNTIME_LAYERS_HEAD_H
#define RUNTIME_LAYERS_HEAD_H

#include "runtime/layers/norm.h"

typedef struct {
    Layer layer;
    const Norm *norm;
    Matrix weights;
    bool tied; /* the weights are the embedding table */
    float scale;
} Head;

const Head *head_create(Builder *builder, const Norm *norm, uint32_t width, float scale);

#endif
