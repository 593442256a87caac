/* The two stacks of matrices that lead between a latent attention layer's heads and its latent. */
#ifndef RUNTIME_LAYERS_ATTENTION_MLA_WEIGHTS_H
#define RUNTIME_LAYERS_ATTENTION_MLA_WEIGHTS_H

#include "runtime/layers/attention/mla.h"

/* Both have one plane. */
typedef struct {
    MlaSpec spec;
    Matrix keys;   /* (heads * latent_size) x plain_size */
    Matrix values; /* (heads * value_size) x latent_size */
} MlaWeights;

/* `weights` comes with its spec, and lies in memory from builder_allocate. */
void mla_weights_init(MlaWeights *weights, NetworkBuilder *builder);

#endif
