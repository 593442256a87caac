/* OLMoE: queries and keys are normalised across all heads at once. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_olmoe(NetworkBuilder *builder) {
    Decoder decoder =
        decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-5f, .rope_base = 1e4f, .context = 4096});
    decoder.attention.qk_norm = QK_NORM_WHOLE;
    decoder.attention.clamp = config_real_or(builder, "clip_qkv|attention.clamp_kqv", 0);
    decoder_read_experts(builder, &decoder,
                         config_flag_or(builder, "norm_topk_prob|expert_weights_norm", false));
    decoder_build(builder, &decoder);
}
