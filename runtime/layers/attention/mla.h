/* Multi-head latent attention. The cache holds one latent vector and one shared key part for each token. The
 * matrices that would expand them to heads are applied to the queries and to the outputs instead. */
#ifndef RUNTIME_LAYERS_ATTENTION_MLA_H
#define RUNTIME_LAYERS_ATTENTION_MLA_H

#include "runtime/layers/attention/attend.h"
#include "runtime/layers/attention/rope.h"

typedef struct {
    uint32_t width, heads;
    uint32_t query_rank; /* 0 if the queries have one projection */
    uint32_t latent_size;
    uint32_t plain_size;  /* the part of a head's key that comes from the latent */
    uint32_t shared_size; /* the part that all heads share, and that RoPE turns */
    uint32_t value_size;
    float norm_epsilon; /* of the two latents' norms */
    bool gated;         /* the sigmoid of another projection of the input multiplies the heads' outputs */
    const Rope *rope;   /* or NULL */
    const KeySelector *selector; /* or NULL */
} MlaSpec;

/* Reads the sizes from the config. The caller adds any RoPE and selector. */
MlaSpec mla_read(NetworkBuilder *builder, uint32_t width);
const Layer *mla_create(NetworkBuilder *builder, const MlaSpec *spec);

#endif
