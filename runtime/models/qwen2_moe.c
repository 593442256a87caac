/* Qwen1.5-MoE and Qwen2-MoE: biased projections, and a shared expert behind a sigmoid gate. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_qwen2_moe(NetworkBuilder *builder) {
    config_refuse(builder, "use_sliding_window");
    Decoder decoder =
        decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .rope_base = 1e4f, .context = 32768});
    decoder_read_experts(builder, &decoder,
                         config_flag_or(builder, "norm_topk_prob|expert_weights_norm", false));
    /* The first GGUFs leave the experts' width out: it is the dense width over top-k. */
    if (builder_reads_gguf(builder) && !config_value(builder, "expert_feed_forward_length"))
        decoder.moe.inner_width = max_u64(decoder.moe.inner_width / decoder.moe.router.top_k, 1);
    decoder.shared_expert.names = &gated_shared_expert_names;
    decoder_build(builder, &decoder);
}
