/* Reads the settings that families share. */
#include <math.h>
#include <string.h>

#include "runtime/models/common/decoder.h"

static void check_activation(NetworkBuilder *builder, ActivationFunction expected) {
    static const struct {
        const char *name;
        ActivationFunction function;
    } known[] = {{"silu", ACTIVATION_SILU},
                 {"swish", ACTIVATION_SILU},
                 {"swigluoai", ACTIVATION_QUICK_GELU},
                 {"gelu", ACTIVATION_GELU},
                 {"situ", ACTIVATION_SITU},
                 {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
                 {"gelu_new", ACTIVATION_GELU_TANH}};
    const char *key = config_value(builder, "hidden_activation") ? "hidden_activation" : "hidden_act";
    const char *name = config_text_or(builder, key, NULL);
    for (size_t i = 0; name && i < COUNT_OF(known); i++)
        if (strcmp(name, known[i].name) == 0 && known[i].function == expected)
            return;
    if (name)
        builder_fail(builder, STATUS_UNSUPPORTED, "the activation '%s' (%s) is not supported for %s models",
                     name, key, builder->network->family);
}

/* Layers for multi-token prediction follow the others. Most GGUFs count them, but some state their number and
 * neither hold nor count them, so the tensors decide. */
static void read_layer_count(NetworkBuilder *builder) {
    Network *network = builder->network;
    /* Nemotron's newer configs only list their layers. */
    uint32_t stated = min_u64(json_array_size(config_value(builder, "layers_block_type")), MAX_DIMENSION);
    if (stated == 0)
        stated = config_count(builder, "num_hidden_layers|block_count");
    uint32_t extra = config_count_or(builder, PREDICTION_LAYER_KEYS, 0);
    if (builder_reads_gguf(builder) && extra >= stated)
        builder_fail(builder, STATUS_DAMAGED, "nextn_predict_layers must be less than block_count");
    extra = builder_ok(builder) ? min_u64(extra, MAX_LAYERS) : 0;
    for (uint32_t i = 0; i < extra; i++)
        weights_skip_prediction_layer(builder, stated + i);
    network->layer_count = stated;
    while (builder_reads_gguf(builder) && stated - network->layer_count < extra &&
           weights_skip_prediction_layer(builder, network->layer_count - 1))
        network->layer_count--;
    if (network->layer_count > MAX_LAYERS)
        builder_fail(builder, STATUS_UNSUPPORTED, "%u layers are more than the limit, %d",
                     network->layer_count, MAX_LAYERS);
}

void decoder_read_heads(NetworkBuilder *builder, AttentionSpec *attention) {
    attention->heads = config_count(builder, "num_attention_heads|attention.head_count");
    attention->kv_heads =
        config_count_or(builder, "num_key_value_heads|attention.head_count_kv", attention->heads);
    attention->head_size =
        config_count_or(builder, "head_dim|attention.key_length", attention->width / attention->heads);
    attention->scale = 1 / sqrtf((float)attention->head_size);
}

static void read_attention(NetworkBuilder *builder, AttentionSpec *attention, DecoderDefaults defaults) {
    decoder_read_heads(builder, attention);
    bool partial = defaults.rotated_share > 0;
    bool gguf = builder_reads_gguf(builder);
    uint32_t rotated =
        rope_rotated_count(builder, NULL, attention->head_size, partial ? defaults.rotated_share : 1);
    if (!partial && rotated != attention->head_size)
        config_refuse(
            builder,
            "rope_parameters.partial_rotary_factor|rope_scaling.partial_rotary_factor|partial_rotary_factor");
    rotated = config_count_or(builder, partial ? "rotary_dim|rope.dimension_count" : "rope.dimension_count",
                              rotated);
    attention->rope = rope_create(
        builder, (RopeSpec){.rotated = rotated,
                            .pairing = defaults.gguf_pairs_neighbours && gguf ? ROPE_NEIGHBOURS : ROPE_HALVES,
                            .default_base = defaults.rope_base,
                            .exact_ramp = defaults.exact_ramp});
}

/* Returns a width from the config, or 0 if it is absent or differs from layer to layer. */
static uint32_t stated_width(NetworkBuilder *builder, const char *keys) {
    return json_is_array(config_value(builder, keys)) ? 0 : config_count_or(builder, keys, 0);
}

Decoder decoder_read(NetworkBuilder *builder, DecoderDefaults defaults) {
    check_activation(builder, defaults.activation);
    weights_check_quantisation(builder);
    Network *network = builder->network;
    uint32_t width = config_count(builder, "hidden_size|embedding_length");
    network->stream_width = width;
    read_layer_count(builder);
    network->trained_context =
        config_count_or(builder, "max_position_embeddings|context_length", defaults.context);
    network->vocab_size = weights_row_count(builder, EMBEDDING_NAMES);
    if (network->vocab_size == 0)
        network->vocab_size = config_count_or(builder, "vocab_size", 1);

    float epsilon =
        config_real_or(builder, "rms_norm_eps|attention.layer_norm_rms_epsilon", defaults.norm_epsilon);
    Decoder decoder = {
        .width = width,
        .norm_names = {.before_mixer = "attn_norm|input_layernorm",
                       .before_feed_forward = "ffn_norm|post_attention_layernorm|post_attention_norm"},
        .norm_epsilon = epsilon,
        .after_norm_epsilon = epsilon,
        .attention = {.width = width, .norm_epsilon = epsilon},
        .mlp = {.names = &dense_mlp_names,
                .width = width,
                .inner_width = stated_width(builder, "intermediate_size|feed_forward_length"),
                .activation = {.function = defaults.activation}},
        .shared_expert = {.names = NULL,
                          .width = width,
                          .inner_width = stated_width(builder, "shared_expert_intermediate_size"),
                          .activation = {.function = defaults.activation}},
        .embedding_scale = 1,
        .residual_scale = 1,
        .logit_scale = 1};
    if (!defaults.own_attention)
        read_attention(builder, &decoder.attention, defaults);
    return decoder;
}

void decoder_read_mla(NetworkBuilder *builder, Decoder *decoder, float rope_base) {
    decoder->mla = mla_read(builder, decoder->width);
    RopePairing pairing = config_flag_or(builder, "rope_interleave", true) ? ROPE_NEIGHBOURS : ROPE_HALVES;
    decoder->mla.rope = rope_create(builder, (RopeSpec){.rotated = decoder->mla.shared_size,
                                                        .pairing = pairing,
                                                        .default_base = rope_base,
                                                        .scales_scores = true});
}

void decoder_read_experts(NetworkBuilder *builder, Decoder *decoder, bool renormalise) {
    MoeSpec *moe = &decoder->moe;
    moe->width = decoder->width;
    moe->inner_width = config_count(
        builder, "moe_intermediate_size|expert_feed_forward_length|intermediate_size|feed_forward_length");
    moe->activation = decoder->mlp.activation;
    moe->router.experts =
        config_count(builder, "num_experts|num_local_experts|n_routed_experts|expert_count");
    moe->router.top_k =
        config_count(builder, "num_experts_per_tok|num_experts_per_token|top_k_experts|expert_used_count");
    moe->router.renormalise = renormalise;
    float scale = config_real_or(builder, "expert_weights_scale", 0);
    moe->router.scale = scale != 0 ? scale : 1;
    moe->router_names = "ffn_gate_inp|mlp.gate|block_sparse_moe.gate";
    /* The first GGUFs had a tensor for each expert. */
    moe->expert_names = (ExpertNames){
        .gate =
            "ffn_gate_exps|mlp.experts.#.gate_proj|block_sparse_moe.experts.#.w1|mlp.switch_mlp.gate_proj|"
            "block_sparse_moe.switch_mlp.gate_proj|ffn_gate.#",
        .up = "ffn_up_exps|mlp.experts.#.up_proj|block_sparse_moe.experts.#.w3|mlp.switch_mlp.up_proj|"
              "block_sparse_moe.switch_mlp.up_proj|ffn_up.#",
        .down = "ffn_down_exps|mlp.experts.#.down_proj|block_sparse_moe.experts.#.w2|mlp.experts.down_proj|"
                "mlp.switch_mlp.down_proj|block_sparse_moe.switch_mlp.down_proj|ffn_down.#",
        .gate_up = "ffn_gate_up_exps|mlp.experts.gate_up_proj"};
}

static Scoring read_scoring(NetworkBuilder *builder, Scoring fallback) {
    static const struct {
        const char *name;
        uint32_t gguf_number;
    } known[] = {[SCORE_SOFTMAX] = {"softmax", 1},
                 [SCORE_SIGMOID] = {"sigmoid", 2},
                 [SCORE_SQRT_SOFTPLUS] = {"sqrtsoftplus", 4}};
    const char *keys = "scoring_func|moe_router_activation_func|expert_gating_func";
    bool gguf = builder_reads_gguf(builder);
    uint32_t number = gguf ? config_count_or(builder, keys, known[fallback].gguf_number) : 0;
    const char *name = gguf ? "" : config_text_or(builder, keys, known[fallback].name);
    for (Scoring scoring = 0; scoring < COUNT_OF(known); scoring++)
        if (number == known[scoring].gguf_number || strcmp(name, known[scoring].name) == 0)
            return scoring;
    config_refuse(builder, keys);
    return fallback;
}

/* topk_method only restates the scoring and the groups, but for "greedy", which switches the groups off. */
static void read_groups(NetworkBuilder *builder, Router *router, Router defaults) {
    router->groups = config_count_or(builder, "n_group|num_expert_group|expert_group_count", defaults.groups);
    router->top_groups = config_count_or(builder, "topk_group|expert_group_used_count", defaults.top_groups);
    bool softmax = router->scoring == SCORE_SOFTMAX;
    const char *method = config_text_or(builder, "topk_method", NULL);
    if (softmax && !builder_reads_gguf(builder) && (!method || strcmp(method, "greedy") == 0))
        router->groups = 1;
    else if (method && strcmp(method, softmax ? "group_limited_greedy" : "noaux_tc") != 0)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "the topk_method '%s' is not supported with this scoring_func", method);
}

void decoder_read_deepseek_experts(NetworkBuilder *builder, Decoder *decoder, Router defaults) {
    static const MlpNames shared_names = {
        .gate = "ffn_gate_shexp|mlp.shared_experts.gate_proj|block_sparse_moe.shared_experts.gate_proj",
        .up = "ffn_up_shexp|mlp.shared_experts.up_proj|block_sparse_moe.shared_experts.up_proj",
        .down = "ffn_down_shexp|mlp.shared_experts.down_proj|block_sparse_moe.shared_experts.down_proj"};
    decoder_read_experts(
        builder, decoder,
        config_flag_or(builder, "norm_topk_prob|moe_renormalize|expert_weights_norm", defaults.renormalise));
    MoeSpec *moe = &decoder->moe;
    if (!builder_reads_gguf(builder))
        moe->router.scale =
            config_real_or(builder, "routed_scaling_factor", defaults.scale != 0 ? defaults.scale : 1);
    moe->router.scoring = read_scoring(builder, defaults.scoring);
    read_groups(builder, &moe->router, defaults);
    if (moe->router.scoring != SCORE_SOFTMAX)
        moe->bias_names =
            "exp_probs_b.bias|mlp.gate.e_score_correction_bias|block_sparse_moe.gate.e_score_correction_bias|"
            "block_sparse_moe.e_score_correction_bias|mlp.e_score_correction_bias|exp_probs_b";
    uint32_t shared = config_count_or(builder, "n_shared_experts|num_shared_experts|expert_shared_count", 0);
    decoder->shared_expert.names = shared > 0 ? &shared_names : NULL;
    decoder->shared_expert.inner_width = min_u64((uint64_t)shared * moe->inner_width, MAX_DIMENSION);
}

bool decoder_kind_is(NetworkBuilder *builder, const char *kind, const char *special) {
    if (strcmp(kind, special) != 0 && strcmp(kind, "full_attention") != 0)
        builder_fail(builder, STATUS_UNSUPPORTED, "layers of the kind '%s' (layer_types) are not supported",
                     kind);
    return strcmp(kind, special) == 0;
}

bool decoder_layer_slides(NetworkBuilder *builder, uint32_t period) {
    const char *pattern = "attention.sliding_window_pattern";
    if (json_is_array(config_value(builder, pattern)))
        return config_flag_or(builder, pattern, false);
    const char *kind = config_text_or(builder, "layer_types", NULL);
    if (!kind)
        return ((uint32_t)builder->layer + 1) % config_count_or(builder, pattern, period) != 0;
    return decoder_kind_is(builder, kind, "sliding_attention");
}

bool decoder_layer_is_dense(NetworkBuilder *builder, const Decoder *decoder) {
    if (!decoder->moe.router_names || weights_exist(builder, decoder->mlp.names->up))
        return true;
    if (weights_exist(builder, decoder->moe.router_names))
        return false;
    /* With neither tensor, as when planning from a config alone, the config decides. */
    uint32_t layer = (uint32_t)builder->layer;
    const json_t *listed = config_value(builder, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(listed); i++)
        if (json_integer_value(json_array_get(listed, i)) == layer)
            return true;
    return layer < config_count_or(builder, "first_k_dense_replace|leading_dense_block_count", 0) ||
           (layer + 1) % config_count_or(builder, "decoder_sparse_step", 1) != 0 ||
           strcmp(config_text_or(builder, "mlp_layer_types", ""), "dense") == 0;
}
