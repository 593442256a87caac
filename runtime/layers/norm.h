/* RMS normalisation with a learnt weight. */
#ifndef RUNTIME_LAYERS_NORM_H
#define RUNTIME_LAYERS_NORM_H

#include "runtime/builder/builder.h"

typedef struct {
    Layer layer;
    Buffer weight;
    float epsilon;
    float factor, offset;
} Norm;

/* Creates a norm that normalises each run of `width` values: a whole row, or one head. With NULL names it has
 * no weight. */
const Norm *norm_create(NetworkBuilder *builder, const char *names, uint32_t width, float epsilon);
/* Does the same, and turns each stored weight w into factor * w + offset. */
const Norm *norm_create_mapped(NetworkBuilder *builder, const char *names, uint32_t width, float epsilon,
                               float factor, float offset);
void norm_apply(const Norm *norm, Pass *pass, Buffer in, Buffer out);

/* Returns the norm as a layer, or NULL for NULL. */
static inline const Layer *norm_layer(const Norm *norm) {
    return (const Layer *)norm;
}

#endif
