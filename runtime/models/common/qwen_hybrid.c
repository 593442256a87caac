#include "runtime/models/common/qwen_hybrid.h"

#include <stdio.h>
#include <string.h>

/* MLX has its own names for experts. It also stores a convolution as channels x taps x 1, where PyTorch has
 * channels x 1 x taps, and that is all that marks a dense model. */
static bool is_mlx_conversion(const NetworkBuilder *builder) {
    char name[96];
    snprintf(name, sizeof name, "%slayers.0.linear_attn.conv1d.weight", builder->prefix);
    const Tensor *convolution = source_tensor(builder->source, name);
    if (convolution && convolution->rank == 3 && convolution->shape[1] > 1)
        return true;
    return weights_exist(builder, "model.layers.0.mlp.switch_mlp.up_proj");
}

/* The original checkpoints store each norm's weights minus 1. The converters to GGUF and to MLX have added
 * the 1 already. */
static float norm_offset(const NetworkBuilder *builder) {
    return builder_reads_gguf(builder) || is_mlx_conversion(builder) ? 0 : 1;
}

Decoder qwen_hybrid_read(NetworkBuilder *builder, float rotated_share) {
    config_refuse(builder, "use_sliding_window");
    if (!config_flag_or(builder, "attn_output_gate", true))
        builder_fail(builder, STATUS_UNSUPPORTED, "attention without attn_output_gate is not supported");
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f,
                                                              .rope_base = 1e4f,
                                                              .context = 32768,
                                                              .rotated_share = rotated_share});
    decoder.norm_offset = norm_offset(builder);
    decoder.final_norm_offset = decoder.norm_offset;
    decoder.attention.norm_offset = decoder.norm_offset;
    decoder.attention.qk_norm = QK_NORM_PER_HEAD;
    decoder.attention.gate = GATE_WITH_QUERIES;
    decoder.runs_draft_head = true;
    return decoder;
}

void qwen_hybrid_read_experts(NetworkBuilder *builder, Decoder *decoder) {
    bool renormalise = config_flag_or(builder, "norm_topk_prob|expert_weights_norm|norm_top_k_prob", true);
    decoder_read_experts(builder, decoder, renormalise);
    decoder->shared_expert.names = &gated_shared_expert_names;
}

DeltaSpec qwen_hybrid_read_delta(NetworkBuilder *builder, const Decoder *decoder) {
    DeltaSpec spec = {.width = decoder->width, .gate = NORM_GATE_SILU, .norm_epsilon = decoder->norm_epsilon};
    spec.key_heads = config_count(builder, "linear_num_key_heads|ssm.group_count");
    spec.value_heads = config_count(builder, "linear_num_value_heads|ssm.time_step_rank");
    spec.key_size = config_count(builder, "linear_key_head_dim|ssm.state_size");
    spec.value_size = builder_reads_gguf(builder) ? config_count(builder, "ssm.inner_size") / spec.value_heads
                                                  : config_count(builder, "linear_value_head_dim");
    spec.taps = config_count_or(builder, "linear_conv_kernel_dim|ssm.conv_kernel", 4);
    return spec;
}

bool qwen_hybrid_layer_is_linear(NetworkBuilder *builder, const char *other_kind) {
    if (builder_is_in_draft_head(builder))
        return false;
    const char *kind = config_text_or(builder, "layer_types", NULL);
    if (!kind) {
        uint32_t interval = config_count_or(builder, "full_attention_interval", 4);
        bool between_full_layers = ((uint32_t)builder->layer + 1) % interval != 0;
        return config_flag_or(builder, "attention.recurrent_layers", between_full_layers);
    }
    if (other_kind && strcmp(kind, other_kind) == 0)
        return false;
    return decoder_kind_is(builder, kind, "linear_attention");
}
