/* GLM-4.5 to 4.7: DeepSeek-V3's experts, and plain attention that rotates half of each head. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_glm4_moe(NetworkBuilder *builder) {
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){
                     .norm_epsilon = 1e-5f, .rope_base = 1e4f, .context = 131072, .rotated_share = 0.5f});
    if (config_flag_or(builder, "use_qk_norm", weights_exist(builder, "blk.0.attn_q_norm")))
        decoder.attention.qk_norm = QK_NORM_PER_HEAD;
    decoder_read_deepseek_experts(
        builder, &decoder, (Router){.renormalise = !builder_reads_gguf(builder), .scoring = SCORE_SIGMOID});
    decoder.runs_draft_head = true;
    decoder_build(builder, &decoder);
}
