/* MiniMax-M3: sigmoid scores with a bias, a shared expert, and gpt-oss's activation. In all but the first
 * layers, each KV head attends only to the blocks of tokens that an indexer chooses for it. */
#include <string.h>

#include "runtime/layers/sparse/head_indexer.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

static bool layer_is_sparse(NetworkBuilder *builder) {
    if (builder_reads_gguf(builder))
        return config_flag_or(builder, "attention.indexer.types", weights_exist(builder, "indexer.k_proj"));
    const char *kind = config_text_or(builder, "layer_types", NULL);
    if (kind)
        return decoder_kind_is(builder, kind, "minimax_m3_sparse");
    return config_count_or(builder, "sparse_attention_config.sparse_attention_freq", 0) > 0;
}

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    AttentionSpec spec = decoder->attention;
    if (layer_is_sparse(builder))
        spec.selector = head_indexer_create(builder, &spec);
    return attention_create(builder, &spec);
}

static void add_layer(NetworkBuilder *builder, const Decoder *shared) {
    Decoder decoder = *shared;
    if (config_value(builder, "moe_layer_freq") && config_count_or(builder, "moe_layer_freq", 0) == 0)
        decoder.moe.router_names = NULL;
    decoder_add_mixer(builder, &decoder);
    decoder_add_feed_forward(builder, &decoder);
}

static void refuse_variants(NetworkBuilder *builder) {
    static const char *const required[] = {"use_gemma_norm", "use_qk_norm", "use_routing_bias",
                                           "sparse_attention_config.use_sparse_attention"};
    for (size_t i = 0; i < COUNT_OF(required); i++)
        if (!config_flag_or(builder, required[i], true))
            builder_fail(builder, STATUS_UNSUPPORTED, "a MiniMax-M3 model without %s is not supported",
                         required[i]);
    if (strcmp(config_text_or(builder, "qk_norm_type", "per_head"), "per_head") != 0)
        config_refuse(builder, "qk_norm_type");
    if (config_real_or(builder, "swiglu_alpha", QUICK_GELU_SLOPE) != QUICK_GELU_SLOPE)
        builder_fail(builder, STATUS_UNSUPPORTED, "a swiglu_alpha other than 1.702 is not supported");
    config_refuse(builder, "attention_output_gate");
}

static void read_feed_forward(NetworkBuilder *builder, Decoder *decoder) {
    /* The last spellings are those that transformers saves. */
    static const MlpNames dense_names = {.gate = "ffn_gate|mlp.gate_proj|block_sparse_moe.gate_proj",
                                         .up = "ffn_up|mlp.up_proj|block_sparse_moe.up_proj",
                                         .down = "ffn_down|mlp.down_proj|block_sparse_moe.down_proj"};
    static const MlpNames shared_names = {.gate = "ffn_gate_shexp|block_sparse_moe.shared_experts.gate_proj",
                                          .up = "ffn_up_shexp|block_sparse_moe.shared_experts.up_proj",
                                          .down = "ffn_down_shexp|block_sparse_moe.shared_experts.down_proj"};
    Activation activation = {
        .function = ACTIVATION_QUICK_GELU, .limit = config_real_or(builder, "swiglu_limit", 7), .offset = 1};
    decoder->mlp.names = &dense_names;
    decoder->mlp.activation = activation;
    decoder->mlp.inner_width = config_count_or(builder, "dense_intermediate_size", decoder->mlp.inner_width);
    decoder_read_deepseek_experts(builder, decoder,
                                  (Router){.renormalise = true, .scale = 2, .scoring = SCORE_SIGMOID});
    decoder->shared_expert.names = &shared_names;
    decoder->shared_expert.inner_width =
        config_count_or(builder, "shared_intermediate_size", decoder->moe.inner_width);
    decoder->shared_expert.activation = activation;
}

void build_minimax_m3(NetworkBuilder *builder) {
    refuse_variants(builder);
    /* transformers saves the activation's name as "silu", and still computes the other. */
    bool misnamed = strcmp(config_text_or(builder, "hidden_act", ""), "silu") == 0;
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-6f,
                                   .rope_base = 5e6f,
                                   .context = 524288,
                                   .rotated_share = 1,
                                   .activation = misnamed ? ACTIVATION_SILU : ACTIVATION_QUICK_GELU});
    /* A checkpoint stores every norm's weights less one. */
    decoder.norm_offset = builder_reads_gguf(builder) ? 0 : 1;
    decoder.final_norm_offset = decoder.norm_offset;
    decoder.attention.norm_offset = decoder.norm_offset;
    decoder.attention.qk_norm = QK_NORM_PER_HEAD;
    read_feed_forward(builder, &decoder);
    decoder.create_mixer = create_attention;
    decoder.add_layer = add_layer;
    decoder_build(builder, &decoder);
}
