#include "runtime/models/decoder.h"

#include <math.h>
#include <string.h>

#include "runtime/layers/embedding.h"
#include "runtime/layers/head.h"
#include "runtime/layers/residual.h"

static void refuse_other_mathematics(Builder *builder) {
    const char *activation = config_text_or(builder, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        builder_fail(builder, STATUS_UNSUPPORTED, "the activation '%s' (hidden_act) is not supported",
                     activation);
    if (config_real_or(builder, "rope_parameters.partial_rotary_factor|partial_rotary_factor", 1) != 1)
        config_refuse(builder, "rope_parameters.partial_rotary_factor|partial_rotary_factor");
    weights_check_quantisation(builder);
}

Decoder decoder_read(Builder *builder, DecoderDefaults defaults) {
    refuse_other_mathematics(builder);
    Network *network = builder->network;
    uint32_t width = network->stream_width = config_count(builder, "hidden_size|embedding_length");
    network->layer_count = config_count(builder, "num_hidden_layers|block_count");
    network->trained_context =
        config_count_or(builder, "max_position_embeddings|context_length", defaults.context);
    network->vocab_size = max_u64(weights_row_count(builder, EMBEDDING_NAMES), 1);
    if (network->layer_count > MAX_LAYERS)
        builder_fail(builder, STATUS_UNSUPPORTED, "%u layers are more than the limit, %d",
                     network->layer_count, MAX_LAYERS);

    AttentionSpec attention = {.width = width};
    attention.norm_epsilon =
        config_real_or(builder, "rms_norm_eps|attention.layer_norm_rms_epsilon", defaults.norm_epsilon);
    attention.heads = config_count(builder, "num_attention_heads|attention.head_count");
    attention.kv_heads =
        config_count_or(builder, "num_key_value_heads|attention.head_count_kv", attention.heads);
    attention.head_size = config_count_or(builder, "head_dim|attention.key_length", width / attention.heads);
    attention.scale = 1 / sqrtf((float)attention.head_size);
    bool neighbours = defaults.gguf_pairs_neighbours && builder_reads_gguf(builder);
    uint32_t rotated = config_count_or(builder, "rope.dimension_count", attention.head_size);
    if (rotated > attention.head_size)
        builder_fail(builder, STATUS_DAMAGED, "it rotates %u values of heads that have %u", rotated,
                     attention.head_size);
    attention.rope = rope_create(
        builder, (RopeSpec){rotated, neighbours ? ROPE_NEIGHBOURS : ROPE_HALVES, defaults.rope_base});
    return (Decoder){.width = width,
                     .norm_epsilon = attention.norm_epsilon,
                     .attention = attention,
                     .embedding_scale = 1,
                     .residual_scale = 1,
                     .logit_scale = 1};
}

void decoder_read_experts(Builder *builder, Decoder *decoder, bool renormalise) {
    MoeSpec *moe = &decoder->moe;
    moe->width = decoder->width;
    moe->inner_width = config_count(
        builder, "moe_intermediate_size|expert_feed_forward_length|intermediate_size|feed_forward_length");
    moe->router.experts = config_count(builder, "num_experts|num_local_experts|expert_count");
    moe->router.top_k = config_count(builder, "num_experts_per_tok|expert_used_count");
    moe->router.renormalise = renormalise;
    float scale = config_real_or(builder, "expert_weights_scale", 0);
    moe->router.scale = scale != 0 ? scale : 1;
    moe->router_names = "ffn_gate_inp|mlp.gate";
    moe->expert_names = (ExpertNames){
        .gate = "ffn_gate_exps|mlp.experts.#.gate_proj|mlp.switch_mlp.gate_proj",
        .up = "ffn_up_exps|mlp.experts.#.up_proj|mlp.switch_mlp.up_proj",
        .down = "ffn_down_exps|mlp.experts.#.down_proj|mlp.experts.down_proj|mlp.switch_mlp.down_proj",
        .gate_up = "ffn_gate_up_exps|mlp.experts.gate_up_proj"};
}

static const Layer *create_feed_forward(Builder *builder, const Decoder *decoder, const Norm *norm) {
    if (!decoder->moe.router_names || weights_exist(builder, dense_mlp_names.up))
        return mlp_create(builder, &dense_mlp_names, decoder->width);
    MoeSpec moe = decoder->moe;
    moe.input_norm = norm;
    if (decoder->shared_expert)
        moe.shared = mlp_create(builder, decoder->shared_expert, decoder->width);
    return moe_create(builder, &moe);
}

static void add_layer(Builder *builder, const Decoder *decoder) {
    const Norm *norm =
        norm_create(builder, "attn_norm|input_layernorm", decoder->width, decoder->norm_epsilon);
    const Layer *attention = attention_create(builder, &decoder->attention);
    builder_add_step(builder, residual_create(builder, norm, attention, decoder->residual_scale));

    norm = norm_create(builder, "ffn_norm|post_attention_layernorm", decoder->width, decoder->norm_epsilon);
    const Layer *feed_forward = create_feed_forward(builder, decoder, norm);
    builder_add_step(builder, residual_create(builder, norm, feed_forward, decoder->residual_scale));
}

void decoder_build(Builder *builder, const Decoder *decoder) {
    const Norm *norm = norm_create(builder, "output_norm|model.norm", decoder->width, decoder->norm_epsilon);
    const Head *head = head_create(builder, norm, decoder->width, decoder->logit_scale);
    if (!head)
        return;
    builder_add_step(builder, embedding_create(builder, decoder->width, decoder->embedding_scale,
                                               head->tied ? &head->weights : NULL));
    for (builder->layer = 0; builder->layer < (int)builder->network->layer_count && builder_ok(builder);
         builder->layer++)
        add_layer(builder, decoder);
    builder->layer = NO_LAYER;
    builder_add_step(builder, &head->layer);
}
