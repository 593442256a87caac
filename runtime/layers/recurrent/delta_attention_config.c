/* Reads the settings of Kimi Delta Attention, which several families spell alike. */
#include <string.h>

#include "runtime/layers/recurrent/delta_attention.h"

/* Tells a null from an absent key, which config_value does not. */
static bool turns_off_lower_bound(const NetworkBuilder *builder) {
    const json_t *nested = config_value(builder, "linear_attn_config");
    if (nested)
        return json_is_null(json_object_get(nested, "gate_lower_bound")) &&
               json_is_false(json_object_get(nested, "safe_gate"));
    const json_t *text_config = config_value(builder, "text_config");
    return json_is_null(
        json_object_get(text_config ? text_config : builder->source->config, "linear_lower_bound"));
}

static float read_lower_bound(NetworkBuilder *builder, float fallback) {
    const char *keys = "linear_attn_config.gate_lower_bound|linear_lower_bound|kda.gate_lower_bound";
    /* A GGUF names its bound if it has one. */
    if (!config_value(builder, keys))
        return builder_reads_gguf(builder) || turns_off_lower_bound(builder) ? 0 : fallback;
    float bound = config_real_or(builder, keys, 0);
    if (bound >= 0)
        builder_fail(builder, STATUS_DAMAGED, "its gate_lower_bound is %g, and must be negative", bound);
    return bound;
}

DeltaSpec delta_attention_read(NetworkBuilder *builder, uint32_t width, float norm_epsilon,
                               float default_lower_bound) {
    DeltaSpec spec = {.width = width, .gate = NORM_GATE_SIGMOID, .norm_epsilon = norm_epsilon};
    spec.key_heads =
        config_count(builder, "linear_attn_config.num_heads|linear_num_heads|attention.head_count");
    spec.key_size = config_count(builder, "linear_attn_config.head_dim|linear_head_dim|kda.head_dim");
    spec.value_heads = spec.key_heads;
    spec.value_size = spec.key_size;
    spec.taps = config_count_or(
        builder, "linear_attn_config.short_conv_kernel_size|linear_conv_kernel_dim|ssm.conv_kernel", 4);
    spec.lower_bound = read_lower_bound(builder, default_lower_bound);
    spec.full_rank_gate = builder_reads_gguf(builder)
                              ? weights_exist(builder, "ssm_g")
                              : config_flag_or(builder, "linear_attn_config.use_full_rank_gate", false);
    return spec;
}

bool delta_attention_in_layer(NetworkBuilder *builder, const char *other_kind) {
    if (builder_reads_gguf(builder))
        return config_count_or(builder, "attention.head_count_kv", 0) == 0;
    const char *kind = config_text_or(builder, "layer_types", NULL);
    if (kind) {
        bool linear = strcmp(kind, "linear_attention") == 0;
        if (!linear && strcmp(kind, "full_attention") != 0 && strcmp(kind, other_kind) != 0)
            builder_fail(builder, STATUS_UNSUPPORTED,
                         "layers of the kind '%s' (layer_types) are not supported", kind);
        return linear;
    }
    const json_t *numbers = config_value(builder, "linear_attn_config.kda_layers"); /* counted from 1 */
    if (!json_is_array(numbers))
        builder_fail(builder, STATUS_DAMAGED, "config.json lacks the list linear_attn_config.kda_layers");
    for (size_t i = 0; i < json_array_size(numbers); i++)
        if (json_integer_value(json_array_get(numbers, i)) == builder->layer + 1)
            return true;
    return false;
}
