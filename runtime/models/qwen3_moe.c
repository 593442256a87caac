/* Qwen3-MoE: queries and keys are normalised head by head. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_qwen3_moe(NetworkBuilder *builder) {
    Decoder decoder =
        decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .rope_base = 1e4f, .context = 32768});
    decoder.attention.qk_norm = QK_NORM_PER_HEAD;
    if (config_flag_or(builder, "use_sliding_window", false))
        decoder.attention.window = config_count_or(builder, "sliding_window", 0);
    /* GGUFs do not record it, and every published model renormalises. */
    bool renormalise =
        config_flag_or(builder, "norm_topk_prob|expert_weights_norm", builder_reads_gguf(builder));
    decoder_read_experts(builder, &decoder, renormalise);
    decoder.runs_draft_head = true;
    decoder_build(builder, &decoder);
}
