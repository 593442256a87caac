/* MiMo-V2: mostly short windows with sinks, values that are smaller than the keys, and DeepSeek-V3's router.
 */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

#define ROTATED_SHARE 0.334f

typedef struct {
    const Rope *windowed, *full;
} MimoRopes;

static const Rope *create_rope(NetworkBuilder *builder, RopeSpec spec) {
    uint32_t head_size = config_count(builder, "head_dim|attention.key_length");
    spec.pairing = ROPE_HALVES;
    spec.rotated = config_count_or(builder, "rope.dimension_count",
                                   rope_rotated_count(builder, spec.section, head_size, ROTATED_SHARE));
    return rope_create(builder, spec);
}

/* The published configs and the GGUFs list the layers that have a window by numbers, and transformers by
 * name. */
static bool layer_slides(NetworkBuilder *builder) {
    const char *keys = "hybrid_layer_pattern|attention.sliding_window_pattern";
    const json_t *entry = json_array_get(config_value(builder, keys), (size_t)builder->layer);
    if (config_value(builder, keys) && !json_is_boolean(entry))
        return config_count_or(builder, keys, 0) != 0;
    if (entry)
        return json_is_true(entry);
    return decoder_layer_slides(builder, 6) && (builder->layer > 0 || config_value(builder, "layer_types"));
}

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    const MimoRopes *ropes = decoder->family;
    bool gguf = builder_reads_gguf(builder);
    bool slides = layer_slides(builder);
    AttentionSpec spec = decoder->attention;
    decoder_read_heads(builder, &spec);
    spec.value_size = config_count_or(builder, "v_head_dim|attention.value_length", spec.head_size);
    spec.value_scale = config_real_or(builder, "attention_value_scale|attention.value_scale", 0);
    spec.rope = slides ? ropes->windowed : ropes->full;
    spec.fused = weights_exist(builder, "attn_qkv|self_attn.qkv_proj");
    spec.fp8_shards = spec.kv_heads;
    const char *sink_key = slides ? "add_swa_attention_sink_bias" : "add_full_attention_sink_bias";
    spec.has_sinks = gguf ? weights_exist(builder, "attn_sinks") : config_flag_or(builder, sink_key, slides);
    if (slides) {
        spec.window = config_count(builder, "sliding_window|sliding_window_size|attention.sliding_window");
        if (!gguf)
            spec.kv_heads = config_count_or(builder, "swa_num_key_value_heads", 2 * spec.kv_heads);
    }
    return attention_create(builder, &spec);
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    Decoder layer = *decoder;
    if (config_value(builder, "moe_layer_freq") && config_count_or(builder, "moe_layer_freq", 0) == 0)
        layer.moe.router_names = NULL;
    decoder_add_mixer(builder, &layer);
    decoder_add_feed_forward(builder, &layer);
}

/* The configs can give the windowed layers other heads, but no published model does. */
static void refuse_difference(NetworkBuilder *builder, const char *windowed_key, const char *full_key) {
    uint32_t full = config_count_or(builder, full_key, 0);
    if (config_count_or(builder, windowed_key, full) != full)
        config_refuse(builder, windowed_key);
}

void build_mimo_v2(NetworkBuilder *builder) {
    refuse_difference(builder, "swa_num_attention_heads", "num_attention_heads");
    refuse_difference(builder, "swa_head_dim", "head_dim");
    refuse_difference(builder, "swa_v_head_dim", "v_head_dim");
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = config_real_or(builder, "layernorm_epsilon", 1e-5f),
                                   .context = 131072,
                                   .own_attention = true});
    MimoRopes ropes;
    ropes.full = create_rope(builder, (RopeSpec){.default_base = 5e6f, .section = "full_attention"});
    ropes.windowed = create_rope(
        builder,
        (RopeSpec){.default_base = 1e4f,
                   .section = "sliding_attention",
                   .base_keys =
                       "rope_parameters.sliding_attention.rope_theta|swa_rope_theta|rope.freq_base_swa",
                   .unscaled = builder_reads_gguf(builder)});
    decoder.family = &ropes;
    decoder.create_mixer = create_attention;
    decoder.add_layer = add_layer;
    decoder_read_deepseek_experts(builder, &decoder, (Router){.renormalise = true, .scoring = SCORE_SIGMOID});
    decoder_build(builder, &decoder);
}
