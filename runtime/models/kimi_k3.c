/* Kimi K3: Kimi Linear with attention over earlier residuals, experts that work on a narrower latent, SiTU,
 * and a gate on latent attention. */
#include "runtime/layers/block_residuals.h"
#include "runtime/layers/recurrent/delta_attention.h"
#include "runtime/layers/residual.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

/* A GGUF has the keys' weight multiplied into the query. */
typedef struct {
    const char *query, *key_norm, *norm;
} ReaderNames;

/* Mixes the blocks of the first `layers` layers, and normalises the mix. */
static const Layer *create_reader(NetworkBuilder *builder, const Decoder *decoder, const ReaderNames *names,
                                  uint32_t layers) {
    const BlockSpec *spec = decoder->family;
    StoredMatrix query = weights_stored(builder, names->query, 1, spec->width);
    const Layer *mix = block_mix_create(builder, spec, blocks_of_layers(spec, layers), query,
                                        builder_reads_gguf(builder) ? NULL : names->key_norm);
    return sandwich_create(builder, NULL, mix, decoder_norm(builder, decoder, names->norm));
}

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (delta_attention_in_layer(builder, "full_attention")) {
        DeltaSpec delta = delta_attention_read(builder, decoder->width, decoder->norm_epsilon, 0);
        return delta_attention_create(builder, &delta);
    }
    MlaSpec mla = decoder->mla;
    mla.gated = config_flag_or(builder, "mla_use_output_gate", weights_exist(builder, "attn_gate"));
    return mla_create(builder, &mla);
}

static const Layer *create_feed_forward(NetworkBuilder *builder, const Decoder *shared, const Layer *reader) {
    Decoder decoder = *shared;
    const char *norm = "ffn_routed_norm|block_sparse_moe.routed_expert_norm";
    if (decoder.moe.latent_width > 0 && !decoder_layer_is_dense(builder, &decoder) &&
        config_flag_or(builder, "latent_moe_use_norm", weights_exist(builder, norm)))
        decoder.moe.output_norm = norm_create(builder, norm, decoder.moe.latent_width, decoder.norm_epsilon);
    return decoder_feed_forward(builder, &decoder, reader);
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    static const ReaderNames before_mixer = {.query = "attn_res_score|self_attention_res_proj",
                                             .key_norm = "self_attention_res_norm",
                                             .norm = "attn_norm|input_layernorm"};
    static const ReaderNames before_feed_forward = {.query = "ffn_res_score|mlp_res_proj",
                                                    .key_norm = "mlp_res_norm",
                                                    .norm = "ffn_norm|post_attention_layernorm"};
    const BlockSpec *blocks = decoder->family;
    uint32_t layer = (uint32_t)builder->layer;
    const Layer *reader = create_reader(builder, decoder, &before_mixer, layer);
    builder_add_step(builder, block_step_create(builder, blocks, reader, create_mixer(builder, decoder)));
    reader = create_reader(builder, decoder, &before_feed_forward, layer + 1);
    builder_add_step(
        builder, block_step_create(builder, blocks, reader, create_feed_forward(builder, decoder, reader)));
}

void build_kimi_k3(NetworkBuilder *builder) {
    static const ReaderNames before_head = {.query = "output_res_score|model.output_attn_res_proj",
                                            .key_norm = "model.output_attn_res_norm",
                                            .norm = "output_norm|model.norm"};
    if (!config_flag_or(builder, "mla_use_nope", true))
        builder_fail(builder, STATUS_UNSUPPORTED, "latent attention without mla_use_nope is not supported");
    if (config_count_or(builder, "moe_layer_freq", 1) != 1)
        config_refuse(builder, "moe_layer_freq");
    config_refuse(builder, "dsa_config");
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-5f,
                                                              .context = 1 << 20,
                                                              .activation = ACTIVATION_SITU,
                                                              .own_attention = true});
    decoder.mla = mla_read(builder, decoder.width);
    decoder.mlp.activation = mlp_read_situ(builder, "activation_situ_beta|activation.situ_beta",
                                           "activation_situ_linear_beta|activation.situ_linear_beta");
    decoder.shared_expert.activation = decoder.mlp.activation;
    decoder_read_deepseek_experts(
        builder, &decoder,
        (Router){.scoring = SCORE_SIGMOID, .renormalise = true, .groups = 1, .top_groups = 1});
    const char *latent = "routed_expert_hidden_size|expert_latent_length";
    decoder.moe.latent_width = config_value(builder, latent) ? config_count(builder, latent) : 0;
    decoder.moe.to_latent_names = "ffn_routed_down|block_sparse_moe.routed_expert_down_proj";
    decoder.moe.from_latent_names = "ffn_routed_up|block_sparse_moe.routed_expert_up_proj";

    BlockSpec blocks = {.width = decoder.width,
                        .layers_per_block = config_count(builder, "attn_res_block_size|attn_res.block_size"),
                        .epsilon = decoder.norm_epsilon,
                        .scale = 1};
    blocks_widen_stream(builder, &blocks, 0);
    decoder.family = &blocks;
    decoder.add_layer = add_layer;
    decoder_build_blocks(builder, &decoder,
                         create_reader(builder, &decoder, &before_head, builder->network->layer_count));
}
