#include "runtime/models/common/decoder.h"

#include "runtime/layers/embedding.h"
#include "runtime/layers/hyper_connections/hyper.h"
#include "runtime/layers/residual.h"

const NormNames sandwich_norm_names = {.before_mixer = "attn_norm|input_layernorm",
                                       .after_mixer = "post_attention_norm|post_attention_layernorm",
                                       .before_feed_forward = "ffn_norm|pre_feedforward_layernorm",
                                       .after_feed_forward = "post_ffw_norm|post_feedforward_layernorm"};

static const Norm *create_norm(NetworkBuilder *builder, const Decoder *decoder, const char *names,
                               float epsilon) {
    return names ? norm_create_mapped(builder, names, decoder->width, epsilon, 1, decoder->norm_offset)
                 : NULL;
}

const Norm *decoder_norm(NetworkBuilder *builder, const Decoder *decoder, const char *names) {
    return create_norm(builder, decoder, names, decoder->norm_epsilon);
}

static void add_residual(NetworkBuilder *builder, const Decoder *decoder, const Norm *before,
                         const Layer *inner, const char *after_names) {
    const Norm *after = create_norm(builder, decoder, after_names, decoder->after_norm_epsilon);
    inner = sandwich_create(builder, before, inner, after);
    builder_add_step(builder, residual_create(builder, NULL, inner, decoder->residual_scale));
}

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (decoder->create_mixer)
        return decoder->create_mixer(builder, decoder);
    if (decoder->mla.heads > 0)
        return mla_create(builder, &decoder->mla);
    return attention_create(builder, &decoder->attention);
}

void decoder_add_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    const Norm *norm = decoder_norm(builder, decoder, decoder->norm_names.before_mixer);
    const Layer *mixer = create_mixer(builder, decoder);
    add_residual(builder, decoder, norm, mixer, decoder->norm_names.after_mixer);
}

const Layer *decoder_feed_forward(NetworkBuilder *builder, const Decoder *decoder, const Layer *from_stream) {
    if (decoder_layer_is_dense(builder, decoder))
        return mlp_create(builder, &decoder->mlp);
    MoeSpec moe = decoder->moe;
    moe.from_stream = from_stream;
    if (decoder->shared_expert.names)
        moe.shared = mlp_create(builder, &decoder->shared_expert);
    return moe_create(builder, &moe);
}

void decoder_add_feed_forward(NetworkBuilder *builder, const Decoder *decoder) {
    const Norm *norm = decoder_norm(builder, decoder, decoder->norm_names.before_feed_forward);
    add_residual(builder, decoder, norm, decoder_feed_forward(builder, decoder, norm_layer(norm)),
                 decoder->norm_names.after_feed_forward);
}

void decoder_add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    if (decoder->add_layer) {
        decoder->add_layer(builder, decoder);
        return;
    }
    decoder_add_mixer(builder, decoder);
    decoder_add_feed_forward(builder, decoder);
}

static void add_layers(NetworkBuilder *builder, const Decoder *decoder) {
    for (builder->layer = 0; builder->layer < (int)builder->network->layer_count && builder_ok(builder);
         builder->layer++)
        decoder_add_layer(builder, decoder);
    builder->layer = NO_LAYER;
}

static void build(NetworkBuilder *builder, const Decoder *decoder, const Layer *from_stream,
                  bool has_streams) {
    const Head *head =
        head_create(builder, from_stream, decoder->width, decoder->logit_scale, decoder->logit_cap);
    if (!head)
        return;
    const Layer *embedding = embedding_create(builder, decoder->width, decoder->embedding_scale,
                                              head->tied ? &head->weights : NULL);
    builder_add_step(builder,
                     has_streams ? hyper_start_create(builder, decoder->width, embedding) : embedding);
    if (decoder->norms_embeddings)
        builder_add_step(builder, norm_layer(norm_create(builder, decoder->embedding_norm_names,
                                                         decoder->width, decoder->norm_epsilon)));
    add_layers(builder, decoder);
    builder_add_step(builder, &head->layer);
    builder->network->family_has_draft_head = decoder->runs_draft_head;
    if (decoder->runs_draft_head)
        decoder_add_draft_head(builder, decoder, head);
}

void decoder_build(NetworkBuilder *builder, const Decoder *decoder) {
    const Norm *norm = norm_create_mapped(builder, "output_norm|model.norm|model.norm_f", decoder->width,
                                          decoder->norm_epsilon, 1, decoder->final_norm_offset);
    build(builder, decoder, norm_layer(norm), false);
}

void decoder_build_blocks(NetworkBuilder *builder, const Decoder *decoder, const Layer *head_reader) {
    build(builder, decoder, head_reader, false);
}

void decoder_build_streams(NetworkBuilder *builder, const Decoder *decoder, const Layer *head_reader) {
    build(builder, decoder, head_reader, true);
}
