/* The last step: turns the stream into logits, for the tokens whose logits the pass wants. */
#ifndef RUNTIME_LAYERS_HEAD_H
#define RUNTIME_LAYERS_HEAD_H

#include "runtime/builder/builder.h"

typedef struct {
    Layer layer;
    const Layer *from_stream;
    Matrix weights;
    bool tied; /* the weights are the embedding table */
    float scale;
    float cap; /* a soft bound on the logits, unless 0 */
} Head;

/* `from_stream` turns rows of the stream into rows of `width` values: a norm, usually. */
const Head *head_create(NetworkBuilder *builder, const Layer *from_stream, uint32_t width, float scale,
                        float cap);

#endif
