/* MiniMax-M2: sigmoid scores with a bias, and queries and keys normalised across all heads at once. */
#include <string.h>

#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

static void refuse_other_attention(NetworkBuilder *builder) {
    const json_t *kinds = config_value(builder, "attn_type_list");
    for (size_t i = 0; i < json_array_size(kinds); i++)
        if (json_integer_value(json_array_get(kinds, i)) != 1)
            builder_fail(builder, STATUS_UNSUPPORTED, "linear attention (attn_type_list) is not supported");
    if (strcmp(config_text_or(builder, "qk_norm_type", "per_layer"), "per_layer") != 0)
        config_refuse(builder, "qk_norm_type");
    config_refuse(builder, "sliding_window");
}

void build_minimax_m2(NetworkBuilder *builder) {
    refuse_other_attention(builder);
    config_refuse(builder, "shared_intermediate_size");
    Decoder decoder = decoder_read(
        builder,
        (DecoderDefaults){.norm_epsilon = 1e-6f, .rope_base = 5e6f, .context = 196608, .rotated_share = 1});
    decoder.attention.qk_norm = config_flag_or(builder, "use_qk_norm", true) ? QK_NORM_WHOLE : QK_NORM_NONE;
    decoder_read_deepseek_experts(builder, &decoder, (Router){.renormalise = true, .scoring = SCORE_SIGMOID});
    if (!config_flag_or(builder, "use_routing_bias", true))
        decoder.moe.bias_names = NULL;
    decoder_build(builder, &decoder);
}
