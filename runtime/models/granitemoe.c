/* Granite MoE: Mixtral's mathematics with four multipliers, and each layer's experts in two stacks. Granite 4
 * adds a shared expert, which may be the only one, and its H models have Mamba-2 in most layers. */
#include <string.h>

#include "runtime/layers/recurrent/mamba.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

static void read_multipliers(NetworkBuilder *builder, Decoder *decoder) {
    decoder->embedding_scale = config_real_or(builder, "embedding_multiplier|embedding_scale", 1);
    decoder->residual_scale = config_real_or(builder, "residual_multiplier|residual_scale", 1);
    decoder->logit_scale = 1 / config_real_or(builder, "logits_scaling|logit_scale", 1);
}

static void read_attention_multiplier(NetworkBuilder *builder, AttentionSpec *attention) {
    attention->scale = config_real_or(builder, "attention_multiplier|attention.scale",
                                      builder_reads_gguf(builder) ? attention->scale : 1);
}

static void read_experts(NetworkBuilder *builder, Decoder *decoder) {
    decoder_read_experts(builder, decoder, true);
    decoder->moe.router_names = "ffn_gate_inp|block_sparse_moe.router.layer|block_sparse_moe.router";
    ExpertNames *names = &decoder->moe.expert_names;
    names->gate_up = "ffn_gate_up_exps|block_sparse_moe.input_linear|block_sparse_moe.experts.gate_up_proj";
    names->gate = "ffn_gate_exps|block_sparse_moe.switch_mlp.gate_proj";
    names->up = "ffn_up_exps|block_sparse_moe.switch_mlp.up_proj";
    names->down = "ffn_down_exps|block_sparse_moe.output_linear|block_sparse_moe.experts.down_proj|"
                  "block_sparse_moe.switch_mlp.down_proj";
}

void build_granitemoe(NetworkBuilder *builder) {
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f,
                                                              .rope_base = 1e4f,
                                                              .context = 2048,
                                                              .gguf_pairs_neighbours = true});
    read_attention_multiplier(builder, &decoder.attention);
    read_multipliers(builder, &decoder);
    read_experts(builder, &decoder);
    decoder_build(builder, &decoder);
}

static bool layer_is_mamba(NetworkBuilder *builder) {
    if (builder_reads_gguf(builder))
        return config_count_or(builder, "attention.head_count_kv", 0) == 0;
    const char *kind = config_text_or(builder, "layer_types|layers_block_type", "mamba");
    if (strcmp(kind, "attention") == 0)
        return false;
    return strcmp(kind, "mamba") == 0 || decoder_kind_is(builder, kind, "linear_attention");
}

static const Layer *create_hybrid_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (!layer_is_mamba(builder)) {
        AttentionSpec attention = decoder->attention;
        decoder_read_heads(builder, &attention);
        read_attention_multiplier(builder, &attention);
        return attention_create(builder, &attention);
    }
    DeltaSpec spec = mamba_read(builder, decoder->width, decoder->norm_epsilon);
    /* With several groups, transformers normalises them together and llama.cpp apart. */
    if (spec.key_heads > 1)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "Granite with %u Mamba groups (mamba_n_groups) is not supported, only with one",
                     spec.key_heads);
    return mamba_create(builder, &spec);
}

/* Returns NULL for a model without RoPE, as the H models are. A GGUF shows that by "finetuned". */
static const Rope *create_hybrid_rope(NetworkBuilder *builder, uint32_t width) {
    bool gguf = builder_reads_gguf(builder);
    if (gguf ? !config_flag_or(builder, "rope.scaling.finetuned", true)
             : strcmp(config_text_or(builder, "position_embedding_type", "nope"), "rope") != 0)
        return NULL;
    uint32_t heads = config_count(builder, "num_attention_heads|attention.head_count");
    return rope_create(builder, (RopeSpec){.rotated = config_count_or(
                                               builder, "head_dim|rope.dimension_count", width / heads),
                                           .pairing = gguf ? ROPE_NEIGHBOURS : ROPE_HALVES,
                                           .default_base = 1e4f});
}

void build_granitemoehybrid(NetworkBuilder *builder) {
    static const MlpNames checkpoint_names = {.gate_up = "shared_mlp.input_linear",
                                              .down = "shared_mlp.output_linear"};
    static const MlpNames gguf_shared_names = {
        .gate = "ffn_gate_shexp", .up = "ffn_up_shexp", .down = "ffn_down_shexp"};
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .context = 2048, .own_attention = true});
    read_multipliers(builder, &decoder);
    decoder.attention.rope = create_hybrid_rope(builder, decoder.width);
    decoder.create_mixer = create_hybrid_mixer;
    uint32_t shared_width =
        config_count_or(builder, "shared_intermediate_size|expert_shared_feed_forward_length", 0);
    bool gguf = builder_reads_gguf(builder);
    if (config_count_or(builder, "num_local_experts|expert_count", 0) > 0) {
        read_experts(builder, &decoder);
        if (shared_width > 0)
            decoder.shared_expert.names = gguf ? &gguf_shared_names : &checkpoint_names;
        decoder.shared_expert.inner_width = shared_width;
    } else if (!gguf) {
        decoder.mlp.names = &checkpoint_names;
        decoder.mlp.inner_width = shared_width;
    }
    decoder_build(builder, &decoder);
}
