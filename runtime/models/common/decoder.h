/* The transformer that most families share: in each layer a mixer, attention as a rule, and then a
 * feed-forward layer, each behind an RMS norm. A family reads the common settings, changes what differs, and
 * builds. */
#ifndef RUNTIME_MODELS_COMMON_DECODER_H
#define RUNTIME_MODELS_COMMON_DECODER_H

#include "runtime/layers/attention/attention.h"
#include "runtime/layers/attention/mla.h"
#include "runtime/layers/head.h"
#include "runtime/layers/mlp.h"
#include "runtime/moe/moe.h"

/* What transformers assumes for a family where a config is silent. */
typedef struct {
    float norm_epsilon, rope_base;
    uint32_t context;
    bool gguf_pairs_neighbours;    /* the GGUF converter permutes the rows of Q and K */
    float rotated_share;           /* of each head; 0 if the family can only rotate all of it */
    bool exact_ramp;               /* as in RopeSpec */
    ActivationFunction activation; /* a config that names another is refused */
    bool own_attention;            /* the family sets `attention` or `mla` itself */
} DecoderDefaults;

/* The tensor names of a layer's norms. Those after the mixer and the feed-forward layer may be NULL. */
typedef struct {
    const char *before_mixer, *after_mixer, *before_feed_forward, *after_feed_forward;
} NormNames;

extern const NormNames sandwich_norm_names;

typedef struct Decoder Decoder;
struct Decoder {
    uint32_t width;
    NormNames norm_names;
    float norm_epsilon, after_norm_epsilon;
    float norm_offset, final_norm_offset; /* added to the stored weights */
    AttentionSpec attention;
    MlaSpec mla; /* in place of `attention`, if it has heads */
    MlpSpec mlp;
    MoeSpec moe;           /* for the layers that have a router; the others are dense */
    MlpSpec shared_expert; /* unless it has no names */
    float embedding_scale, residual_scale, logit_scale, logit_cap;
    bool norms_embeddings;
    const char *embedding_norm_names; /* NULL if that norm has no weight */

    /* A family may set either hook, which is then called for each layer. `family` is for the hooks' own data.
     */
    const Layer *(*create_mixer)(NetworkBuilder *builder, const Decoder *decoder);
    void (*add_layer)(NetworkBuilder *builder, const Decoder *decoder);
    void *family;

    /* The family's MTP head is run if the model has one. It is built as the layer after the last. */
    bool runs_draft_head;
    /* For a head with several streams: what turns the head's streams into the output matrix's input. */
    const Layer *(*create_draft_reader)(NetworkBuilder *builder, const Decoder *decoder);
};

/* Reads the settings that all families share. */
Decoder decoder_read(NetworkBuilder *builder, DecoderDefaults defaults);
/* Sets the numbers of heads, their size and the scores' scale. */
void decoder_read_heads(NetworkBuilder *builder, AttentionSpec *attention);
/* Sets `moe`, with the tensor names that most families use. */
void decoder_read_experts(NetworkBuilder *builder, Decoder *decoder, bool renormalise);
/* Sets `moe` for DeepSeek's MoE layer and its descendants. The scoring, scale and groups come from the
 * config, or else from `defaults`. It adds any shared experts, and a selection bias unless the scores are a
 * softmax. */
void decoder_read_deepseek_experts(NetworkBuilder *builder, Decoder *decoder, Router defaults);
/* Sets `mla`, with DeepSeek's RoPE. */
void decoder_read_mla(NetworkBuilder *builder, Decoder *decoder, float rope_base);
/* Returns whether an entry of layer_types is `special`. Refuses any other but "full_attention". */
bool decoder_kind_is(NetworkBuilder *builder, const char *kind, const char *special);
/* Returns whether the current layer has a window. If the config does not say, all but every period-th have
 * one. */
bool decoder_layer_slides(NetworkBuilder *builder, uint32_t period);
/* Returns whether the current layer's feed-forward part has no router. */
bool decoder_layer_is_dense(NetworkBuilder *builder, const Decoder *decoder);

void decoder_build(NetworkBuilder *builder, const Decoder *decoder);
/* Builds a decoder whose stream is that of block_residuals.h. `head_reader` turns it into the head's input.
 */
void decoder_build_blocks(NetworkBuilder *builder, const Decoder *decoder, const Layer *head_reader);
/* Builds a decoder with several residual streams, each of which starts as the embedding. `head_reader` turns
 * them into the head's input. */
void decoder_build_streams(NetworkBuilder *builder, const Decoder *decoder, const Layer *head_reader);

/* These two are steps of decoder_build. */
void decoder_add_layer(NetworkBuilder *builder, const Decoder *decoder);
void decoder_add_draft_head(NetworkBuilder *builder, const Decoder *decoder, const Head *model_head);

/* The parts of a layer, for an `add_layer`. */

/* Returns NULL if `names` is NULL. */
const Norm *decoder_norm(NetworkBuilder *builder, const Decoder *decoder, const char *names);
const Layer *decoder_feed_forward(NetworkBuilder *builder, const Decoder *decoder, const Layer *from_stream);
void decoder_add_mixer(NetworkBuilder *builder, const Decoder *decoder);
void decoder_add_feed_forward(NetworkBuilder *builder, const Decoder *decoder);

#endif
