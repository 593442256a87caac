/* The last step: turns the stream into logits, for the tokens whose logits the pass wants. */
#ifndef RUNTIME_LAYERS_HEAD_H
#define RUNTIME_LAYERS_HEAD_H

#include "runtime/builder/builder.h"

typedef struct Head Head;
struct Head {
    Layer layer;
    const Head *original; /* whose weights it has: itself, unless it is a variant */
    const Layer *from_stream;
    Matrix weights;
    bool tied; /* the weights are the embedding table */
    float scale;
    float cap; /* a soft bound on the logits, unless 0 */
};

/* `from_stream` turns rows of the stream into rows of `width` values: a norm, usually. */
const Head *head_create(NetworkBuilder *builder, const Layer *from_stream, uint32_t width, float scale,
                        float cap);
/* Returns a step that has the same weights, and reads the stream in another way. */
const Layer *head_variant(NetworkBuilder *builder, const Head *head, const Layer *from_stream);

#endif
