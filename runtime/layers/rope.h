/* Rotary position embedding. The angles are computed once a pass for all layers that share them. */
#ifndef RUNTIME_LAYERS_ROPE_H
#define RUNTIME_LAYERS_ROPE_H

#include "runtime/builder.h"

typedef struct Rope Rope;

typedef struct {
    uint32_t rotated; /* values at the start of each head */
    RopePairing pairing;
    float default_base;
} RopeSpec;

/* Takes the base and any linear, Llama 3 or YaRN scaling from the config. */
const Rope *rope_create(Builder *builder, RopeSpec spec);
void rope_apply(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size);

#endif
