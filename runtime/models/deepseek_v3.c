/* DeepSeek-V3, Kimi K2 and GLM-4.7-Flash: as DeepSeek-V2, with sigmoid scores and a bias that balances the
 * experts. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_deepseek_v3(NetworkBuilder *builder) {
    config_refuse(builder, "attention.temperature_scale");
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .context = 4096, .own_attention = true});
    decoder_read_mla(builder, &decoder, 1e4f);
    /* Older GGUFs do not record the groups. The published models with this many experts all have these. */
    bool grouped = config_count_or(builder, "expert_count", 256) == 256;
    decoder_read_deepseek_experts(builder, &decoder,
                                  (Router){.renormalise = !builder_reads_gguf(builder),
                                           .scale = 2.5f,
                                           .scoring = SCORE_SIGMOID,
                                           .groups = grouped ? 8 : 1,
                                           .top_groups = grouped ? 4 : 1});
    decoder.runs_draft_head = true;
    decoder_build(builder, &decoder);
}
