/* Nemotron-H and Nemotron-3: a layer has one part, which is Mamba-2, attention without RoPE, an MLP or
 * experts. The last two have no gate, and square a ReLU. */
#include <string.h>

#include "runtime/layers/recurrent/mamba.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

/* Each has its letter in hybrid_override_pattern. */
typedef enum { BLOCK_MAMBA = 'M', BLOCK_ATTENTION = '*', BLOCK_MLP = '-', BLOCK_EXPERTS = 'E' } BlockKind;

static BlockKind kind_in_gguf(NetworkBuilder *builder) {
    if (config_count_or(builder, "feed_forward_length", 0) > 0)
        return config_count_or(builder, "expert_count", 0) > 0 ? BLOCK_EXPERTS : BLOCK_MLP;
    return config_count_or(builder, "attention.head_count_kv", 0) > 0 ? BLOCK_ATTENTION : BLOCK_MAMBA;
}

static BlockKind kind_in_pattern(NetworkBuilder *builder) {
    const char *pattern = config_text_or(builder, "hybrid_override_pattern", "");
    if (strlen(pattern) == builder->network->layer_count && strchr("M*-E", pattern[builder->layer]))
        return (BlockKind)pattern[builder->layer];
    builder_fail(builder, STATUS_DAMAGED,
                 "hybrid_override_pattern in config.json must have M, *, - or E for each layer");
    return BLOCK_MAMBA;
}

static BlockKind block_kind(NetworkBuilder *builder) {
    static const struct {
        const char *name;
        BlockKind kind;
    } known[] = {{"mamba", BLOCK_MAMBA},
                 {"linear_attention", BLOCK_MAMBA},
                 {"attention", BLOCK_ATTENTION},
                 {"full_attention", BLOCK_ATTENTION},
                 {"mlp", BLOCK_MLP},
                 {"moe", BLOCK_EXPERTS}};
    if (builder_reads_gguf(builder))
        return kind_in_gguf(builder);
    const char *name = config_text_or(builder, "layers_block_type", NULL);
    if (!name)
        return kind_in_pattern(builder);
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].kind;
    builder_fail(builder, STATUS_UNSUPPORTED, "layers of the kind '%s' (layers_block_type) are not supported",
                 name);
    return BLOCK_MAMBA;
}

static void read_experts(NetworkBuilder *builder, Decoder *decoder) {
    static const MlpNames shared_names = {.up = "ffn_up_shexp|mixer.shared_experts.up_proj",
                                          .down = "ffn_down_shexp|mixer.shared_experts.down_proj"};
    decoder_read_deepseek_experts(
        builder, decoder,
        (Router){.scoring = SCORE_SIGMOID, .renormalise = true, .groups = 1, .top_groups = 1});
    MoeSpec *moe = &decoder->moe;
    moe->router_names = "ffn_gate_inp|mixer.gate";
    moe->bias_names = "exp_probs_b.bias|mixer.gate.e_score_correction_bias";
    moe->expert_names =
        (ExpertNames){.up = "ffn_up_exps|mixer.experts.#.up_proj|mixer.experts.up_proj",
                      .down = "ffn_down_exps|mixer.experts.#.down_proj|mixer.experts.down_proj"};
    moe->latent_width =
        config_value(builder, "moe_latent_size") ? config_count(builder, "moe_latent_size") : 0;
    moe->to_latent_names = "ffn_latent_down|mixer.fc1_latent_proj";
    moe->from_latent_names = "ffn_latent_up|mixer.fc2_latent_proj";
    decoder->shared_expert.names = &shared_names;
    decoder->shared_expert.inner_width =
        config_count(builder, "moe_shared_expert_intermediate_size|expert_shared_feed_forward_length");
}

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (block_kind(builder) == BLOCK_MAMBA) {
        DeltaSpec spec = mamba_read(builder, decoder->width, decoder->norm_epsilon);
        return mamba_create(builder, &spec);
    }
    AttentionSpec attention = decoder->attention;
    decoder_read_heads(builder, &attention);
    return attention_create(builder, &attention);
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    BlockKind kind = block_kind(builder);
    if (kind == BLOCK_MAMBA || kind == BLOCK_ATTENTION) {
        decoder_add_mixer(builder, decoder);
        return;
    }
    Decoder own = *decoder;
    if (kind == BLOCK_EXPERTS)
        read_experts(builder, &own);
    decoder_add_feed_forward(builder, &own);
}

static void require_activation(NetworkBuilder *builder, const char *key, const char *wanted) {
    const char *name = config_text_or(builder, key, wanted);
    if (strcmp(name, wanted) != 0)
        builder_fail(builder, STATUS_UNSUPPORTED, "the activation '%s' (%s) is not supported, only %s", name,
                     key, wanted);
}

void build_nemotron_h(NetworkBuilder *builder) {
    static const MlpNames mlp_names = {.up = "ffn_up|mixer.up_proj", .down = "ffn_down|mixer.down_proj"};
    require_activation(builder, "mamba_hidden_act", "silu");
    require_activation(builder, "mlp_hidden_act", "relu2");
    config_refuse(builder, "mlp_bias");
    config_refuse(builder, "sliding_window");
    if (json_is_array(config_value(builder, "expert_used_count|block_configs")))
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "experts that differ in number and size from layer to layer, as in Nemotron's Puzzle "
                     "models, are not supported");
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.context = 4096, .activation = ACTIVATION_RELU, .own_attention = true});
    decoder.norm_epsilon = config_real_or(
        builder, "layer_norm_epsilon|attention.layer_norm_rms_epsilon|attention.layer_norm_epsilon", 1e-5f);
    decoder.norm_names =
        (NormNames){.before_mixer = "attn_norm|norm", .before_feed_forward = "attn_norm|norm"};
    decoder.mlp.names = &mlp_names;
    decoder.create_mixer = create_mixer;
    decoder.add_layer = add_layer;
    decoder_build(builder, &decoder);
}
