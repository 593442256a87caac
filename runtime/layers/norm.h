/* RMS normalisation with a learnt weight. */
#ifndef RUNTIME_LAYERS_NORM_H
#define RUNTIME_LAYERS_NORM_H

#include "runtime/builder.h"

typedef struct {
    Buffer weight;
    float epsilon;
} Norm;

/* It normalises each run of `width` values: a whole row, or one head. */
const Norm *norm_create(Builder *builder, const char *names, uint32_t width, float epsilon);
void norm_apply(const Norm *norm, Pass *pass, Buffer in, Buffer out);

#endif
