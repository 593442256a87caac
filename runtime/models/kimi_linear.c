/* Kimi Linear: Kimi Delta Attention in most layers, latent attention without RoPE in the others, and
 * DeepSeek's experts. */
#include "runtime/layers/recurrent/delta_attention.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

/* These options belong to later models that keep this model_type. */
static const char *const unsupported_options[] = {"attn_res_block_size", "routed_expert_hidden_size",
                                                  "mla_use_output_gate"};

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (!delta_attention_in_layer(builder, "full_attention"))
        return mla_create(builder, &decoder->mla);
    DeltaSpec spec = delta_attention_read(builder, decoder->width, decoder->norm_epsilon, 0);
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
