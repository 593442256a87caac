/* DeepSeek-V2: latent attention, and many small experts behind a softmax, beside shared ones. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_deepseek_v2(NetworkBuilder *builder) {
    /* The references disagree about norm_topk_prob: transformers ignores it, and with it DeepSeek's own code
     * drops the scaling factor. */
    config_refuse(builder, "norm_topk_prob");
    config_refuse(builder, "attention.temperature_scale");
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .context = 2048, .own_attention = true});
    decoder_read_mla(builder, &decoder, 1e4f);
    /* Older GGUFs do not record the groups. The published models with this many experts all have these. */
    bool large = config_count_or(builder, "expert_count", 0) == 160;
    decoder_read_deepseek_experts(
        builder, &decoder,
        (Router){.scoring = SCORE_SOFTMAX, .groups = large ? 8 : 1, .top_groups = large ? 3 : 1});
    decoder_build(builder, &decoder);
}
