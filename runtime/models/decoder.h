/* The plain transformer that several families share: in each layer, attention and then a feed-forward
 * layer, each behind an RMS norm. A family reads the common settings, changes what differs, and builds. */
#ifndef RUNTIME_MODELS_DECODER_H
#define RUNTIME_MODELS_DECODER_H

#include "runtime/layers/attention.h"
#include "runtime/layers/mlp.h"
#include "runtime/layers/moe.h"

/* What transformers assumes for a family where a config is silent. */
typedef struct {
    float norm_epsilon, rope_base;
    uint32_t context;
    bool gguf_pairs_neighbours; /* the GGUF converter permutes the rows of Q and K */
} DecoderDefaults;

typedef struct {
    uint32_t width;
    float norm_epsilon;
    AttentionSpec attention;
    MoeSpec moe;                   /* for the layers that have a router; the others are dense */
    const MlpNames *shared_expert; /* or NULL */
    float embedding_scale, residual_scale, logit_scale;
} Decoder;

Decoder decoder_read(Builder *builder, DecoderDefaults defaults);
/* Sets `moe`, with the tensor names that most families use. */
void decoder_read_experts(Builder *builder, Decoder *decoder, bool renormalise);
void decoder_build(Builder *builder, const Decoder *decoder);

#endif
