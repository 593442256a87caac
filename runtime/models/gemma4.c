/* Gemma 4: windowed and full layers with heads of different sizes, a norm on both sides of everything, and
 * experts beside a dense MLP. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "runtime/layers/residual.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

typedef struct {
    AttentionSpec windowed, full;
} Attentions;

/* Reads a size of the full-attention layers. transformers 5 saves the full layers' sizes layer by layer. The
 * first entry is taken for all; the tensors' shapes are checked against it later. */
static uint32_t full_layer_count(NetworkBuilder *builder, const char *key, const char *published_keys,
                                 uint32_t fallback) {
    json_t *layers = (json_t *)config_value(builder, "per_layer_config");
    if (!layers)
        return config_count_or(builder, published_keys, fallback);
    char keys[128];
    const char *first = json_object_iter_key(json_object_iter(layers));
    snprintf(keys, sizeof keys, "per_layer_config.%.16s.%s|%s", first ? first : "", key, key);
    return config_count_or(builder, keys, fallback);
}

static Attentions read_attentions(NetworkBuilder *builder, AttentionSpec common) {
    bool gguf = builder_reads_gguf(builder);
    common.heads = config_count(builder, "num_attention_heads|attention.head_count");
    common.qk_norm = QK_NORM_PER_HEAD;
    common.norms_values = true;
    common.scale = 1;
    Attentions both = {common, common};
    both.windowed.window = config_count_or(builder, "sliding_window|attention.sliding_window", 512);
    both.windowed.head_size = config_count_or(builder, "head_dim|attention.key_length_swa", 256);
    both.windowed.rope = rope_create(builder, (RopeSpec){.rotated = both.windowed.head_size,
                                                         .pairing = ROPE_HALVES,
                                                         .default_base = 1e4f,
                                                         .section = "sliding_attention",
                                                         .base_keys = gguf ? "rope.freq_base_swa" : NULL,
                                                         .unscaled = gguf});
    both.full.head_size = full_layer_count(builder, "head_dim", "global_head_dim|attention.key_length", 512);
    both.full.rope = rope_create(builder, (RopeSpec){.rotated = both.full.head_size,
                                                     .pairing = ROPE_HALVES,
                                                     .default_base = 1e6f,
                                                     .section = "full_attention"});
    both.full.keys_as_values = config_flag_or(builder, "attention_k_eq_v", false);
    if (both.full.keys_as_values)
        both.full.kv_heads =
            full_layer_count(builder, "num_key_value_heads", "num_global_key_value_heads", 0);
    return both;
}

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    const Attentions *both = decoder->family;
    bool last = (uint32_t)builder->layer + 1 == builder->network->layer_count;
    AttentionSpec spec = decoder_layer_slides(builder, 6) && !last ? both->windowed : both->full;
    if (!spec.kv_heads)
        spec.kv_heads = config_count(builder, "num_key_value_heads|attention.head_count_kv");
    if (builder_reads_gguf(builder))
        spec.keys_as_values = !spec.window && !weights_exist(builder, "attn_v");
    return attention_create(builder, &spec);
}

/* The router, the experts and the MLP each have their own norm of the stream. */
static void add_experts(NetworkBuilder *builder, const Decoder *decoder) {
    MoeSpec moe = decoder->moe;
    moe.from_stream =
        norm_layer(norm_create_mapped(builder, "ffn_gate_inp.scale|router.scale", decoder->width,
                                      decoder->norm_epsilon, 1 / sqrtf((float)decoder->width), 0));
    moe.expert_norm = decoder_norm(builder, decoder, "pre_ffw_norm_2|pre_feedforward_layernorm_2");
    moe.output_norm = decoder_norm(builder, decoder, "post_ffw_norm_2|post_feedforward_layernorm_2");
    const Norm *norm = decoder_norm(builder, decoder, decoder->norm_names.before_feed_forward);
    const Layer *mlp = mlp_create(builder, &decoder->mlp);
    moe.shared = sandwich_create(
        builder, norm, mlp, decoder_norm(builder, decoder, "post_ffw_norm_1|post_feedforward_layernorm_1"));
    norm = decoder_norm(builder, decoder, decoder->norm_names.after_feed_forward);
    builder_add_step(
        builder,
        residual_create(builder, NULL, sandwich_create(builder, NULL, moe_create(builder, &moe), norm), 1));
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    decoder_add_mixer(builder, decoder);
    if (decoder->moe.router_names)
        add_experts(builder, decoder);
    else
        decoder_add_feed_forward(builder, decoder);
    builder_add_step(builder, rescale_create(builder, "layer_output_scale|layer_scalar"));
}

static void read_experts(NetworkBuilder *builder, Decoder *decoder) {
    decoder_read_experts(builder, decoder, true);
    decoder->moe.router_names = "ffn_gate_inp|router.proj";
    decoder->moe.scale_names = "ffn_down_exps.scale|router.per_expert_scale";
    decoder->moe.expert_names = (ExpertNames){
        .gate = "ffn_gate_exps|experts.#.gate_proj|experts.switch_glu.gate_proj",
        .up = "ffn_up_exps|experts.#.up_proj|experts.switch_glu.up_proj",
        .down = "ffn_down_exps|experts.down_proj|experts.#.down_proj|experts.switch_glu.down_proj",
        .gate_up = "ffn_gate_up_exps|experts.gate_up_proj"};
}

void build_gemma4(NetworkBuilder *builder) {
    config_refuse(builder, "hidden_size_per_layer_input|embedding_length_per_layer_input");
    config_refuse(builder, "num_kv_shared_layers|attention.shared_kv_layers");
    if (strcmp(config_text_or(builder, "use_bidirectional_attention", "vision"), "vision") != 0)
        config_refuse(builder, "use_bidirectional_attention");
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f,
                                                              .context = 131072,
                                                              .activation = ACTIVATION_GELU_TANH,
                                                              .own_attention = true});
    Attentions attentions = read_attentions(builder, decoder.attention);
    decoder.family = &attentions;
    decoder.create_mixer = create_attention;
    decoder.add_layer = add_layer;
    decoder.norm_names = sandwich_norm_names;
    decoder.embedding_scale = sqrtf((float)decoder.width);
    decoder.logit_cap = config_real_or(builder, "final_logit_softcapping", 0);
    if (config_flag_or(builder, "enable_moe_block", config_count_or(builder, "expert_count", 0) > 0))
        read_experts(builder, &decoder);
    decoder_build(builder, &decoder);
}
