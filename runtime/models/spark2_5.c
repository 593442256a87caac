/* Spark-X2.5: dense, with a gate for each head, and one RoPE for its windowed layers and one for the others.
 */
#include <string.h>

#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    const AttentionSpec *windowed = decoder->family;
    return attention_create(builder, decoder_layer_slides(builder, 4) ? windowed : &decoder->attention);
}

static const Rope *create_rope(NetworkBuilder *builder, uint32_t head_size, bool windowed) {
    const char *section = windowed ? "sliding_attention" : "full_attention";
    bool own_keys = windowed && builder_reads_gguf(builder);
    uint32_t rotated =
        config_count_or(builder, own_keys ? "rope.dimension_count_swa" : "rope.dimension_count",
                        rope_rotated_count(builder, section, head_size, 1));
    return rope_create(builder, (RopeSpec){.rotated = rotated,
                                           .pairing = ROPE_HALVES,
                                           .default_base = 1e4f,
                                           .section = section,
                                           .base_keys = own_keys ? "rope.freq_base_swa" : NULL,
                                           .unscaled = own_keys});
}

void build_spark2_5(NetworkBuilder *builder) {
    if (strcmp(config_text_or(builder, "gate_attn_act_mode", "sigmoid"), "sigmoid") != 0)
        config_refuse(builder, "gate_attn_act_mode");
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f,
                                                              .context = 32768,
                                                              .activation = ACTIVATION_GELU,
                                                              .own_attention = true});
    AttentionSpec *full = &decoder.attention;
    decoder_read_heads(builder, full);
    full->fused = !weights_exist(builder, "blk.0.attn_q");
    bool gated = config_flag_or(builder, "headwise_attn_output_gate",
                                weights_exist(builder, "blk.0.attn_gate|model.layers.0.self_attn.g_proj"));
    full->gate = gated ? GATE_PER_HEAD : GATE_NONE;
    full->rope = create_rope(builder, full->head_size, false);
    AttentionSpec windowed = *full;
    windowed.window = config_count_or(builder, "sliding_window|attention.sliding_window", 0);
    windowed.rope = create_rope(builder, full->head_size, true);
    decoder.family = &windowed;
    decoder.create_mixer = create_attention;
    decoder_build(builder, &decoder);
}
