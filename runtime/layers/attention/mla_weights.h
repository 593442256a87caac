/* The two stacks of per-head matrices in latent attention: one takes queries into the latent's space, and one
 * takes attended latents to values. */
#ifndef RUNTIME_LAYERS_ATTENTION_MLA_WEIGHTS_H
#define RUNTIME_LAYERS_ATTENTION_MLA_WEIGHTS_H

#include "runtime/layers/attention/mla.h"

/* Both have one plane. */
typedef struct {
    MlaSpec spec;
    Matrix keys;   /* (heads * latent_size) x plain_size */
    Matrix values; /* (heads * value_size) x latent_size */
} MlaWeights;

/* `weights` must have its spec set, and lie in memory from builder_allocate. */
void mla_weights_init(MlaWeights *weights, NetworkBuilder *builder);

#endif
