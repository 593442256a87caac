/* Kimi Linear: Kimi Delta Attention in most layers, latent attention without RoPE in the others, and
 * DeepSeek's experts. */
#include "runtime/layers/recurrent/delta_attention.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

/* These options belong to later models that keep this model_type. */
static const char *const unsupported_options[] = {
    "attn_res_block_size", "routed_expert_hidden_size", "mla_use_output_gate",
    "linear_attn_config.use_full_rank_gate", "linear_attn_config.gate_lower_bound"};

static bool layer_is_linear(NetworkBuilder *builder) {
    if (builder_reads_gguf(builder))
        return config_count_or(builder, "attention.head_count_kv", 0) == 0;
    const char *kind = config_text_or(builder, "layer_types", NULL);
    if (kind)
        return decoder_kind_is(builder, kind, "linear_attention");
    const json_t *numbers = config_value(builder, "linear_attn_config.kda_layers"); /* counted from 1 */
    if (!json_is_array(numbers))
        builder_fail(builder, STATUS_DAMAGED, "config.json lacks the list linear_attn_config.kda_layers");
    for (size_t i = 0; i < json_array_size(numbers); i++)
        if (json_integer_value(json_array_get(numbers, i)) == builder->layer + 1)
            return true;
    return false;
}

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (!layer_is_linear(builder))
        return mla_create(builder, &decoder->mla);
    DeltaSpec spec = {
        .width = decoder->width, .gate = NORM_GATE_SIGMOID, .norm_epsilon = decoder->norm_epsilon};
    spec.key_heads =
        config_count(builder, "linear_attn_config.num_heads|linear_num_heads|attention.head_count");
    spec.key_size = config_count(builder, "linear_attn_config.head_dim|linear_head_dim|kda.head_dim");
    spec.value_heads = spec.key_heads;
    spec.value_size = spec.key_size;
    spec.taps = config_count_or(
        builder, "linear_attn_config.short_conv_kernel_size|linear_conv_kernel_dim|ssm.conv_kernel", 4);
    return delta_attention_create(builder, &spec);
}

void build_kimi_linear(NetworkBuilder *builder) {
    static const MlpNames dense_names = {.gate = "ffn_gate|mlp.gate_proj|block_sparse_moe.gate_proj",
                                         .up = "ffn_up|mlp.up_proj|block_sparse_moe.up_proj",
                                         .down = "ffn_down|mlp.down_proj|block_sparse_moe.down_proj"};
    for (size_t i = 0; i < COUNT_OF(unsupported_options); i++)
        config_refuse(builder, unsupported_options[i]);
    if (!config_flag_or(builder, "mla_use_nope", true))
        builder_fail(builder, STATUS_UNSUPPORTED, "latent attention without mla_use_nope is not supported");
    uint32_t context = config_count_or(builder, "model_max_length", 1048576);
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-5f, .context = context, .own_attention = true});
    decoder.mla = mla_read(builder, decoder.width);
    decoder.mlp.names = &dense_names;
    decoder_read_deepseek_experts(
        builder, &decoder,
        (Router){
            .scoring = SCORE_SIGMOID, .renormalise = true, .scale = 2.446f, .groups = 1, .top_groups = 1});
    decoder.create_mixer = create_mixer;
    decoder_build(builder, &decoder);
}
