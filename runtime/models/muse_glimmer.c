/* Muse Glimmer: dense, with gated attention. Only its windowed layers have RoPE. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

enum { PERIOD = 4 }; /* one layer in this many has full attention */

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    AttentionSpec spec = decoder->attention;
    /* Where config.json is silent, the period is counted from the last layer. */
    bool gguf = builder_reads_gguf(builder);
    bool usual = (builder->network->layer_count - 1 - (uint32_t)builder->layer) % PERIOD != 0;
    bool slides =
        gguf || config_value(builder, "layer_types") ? decoder_layer_slides(builder, PERIOD) : usual;
    if (slides)
        spec.window = config_count_or(builder, "sliding_window|attention.sliding_window", 2048);
    bool has_rope_by_default = gguf ? slides : usual;
    if (config_real_or(builder, "layer_rope_theta", has_rope_by_default ? 1.0f : 0.0f) == 0)
        spec.rope = NULL;
    return attention_create(builder, &spec);
}

void build_muse_glimmer(NetworkBuilder *builder) {
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-5f,
                                                              .rope_base = 1e4f,
                                                              .context = 131072,
                                                              .gguf_pairs_neighbours = true});
    decoder.create_mixer = create_attention;
    decoder.attention.gate = GATE_PER_VALUE;
    decoder.norm_names = sandwich_norm_names;
    decoder.after_norm_epsilon = config_real_or(builder, "post_norm_eps", 1e-8f);
    decoder.norms_embeddings = true;
    decoder.logit_scale = config_real_or(builder, "output_multiplier|logit_scale", 0.19611614f);
    decoder.logit_cap = config_real_or(builder, "final_logit_softcapping", 20);
    /* The GGUF converter adds the 1 to the norms' weights, and puts the queries' factor into weights of their
     * own. */
    if (builder_reads_gguf(builder)) {
        decoder.attention.qk_norm = QK_NORM_PER_HEAD;
    } else {
        decoder.norm_offset = 1;
        decoder.attention.qk_norm = QK_NORM_BARE;
        decoder.attention.scale *= config_real_or(builder, "qk_scale_factor", 3.87f);
    }
    decoder_build(builder, &decoder);
}
