/* Qwen3-Next, whose Gated DeltaNet has fused projections. */
#include "runtime/models/common/qwen_hybrid.h"
#include "runtime/models/families.h"

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (!qwen_hybrid_layer_is_linear(builder, NULL))
        return attention_create(builder, &decoder->attention);
    DeltaSpec spec = qwen_hybrid_read_delta(builder, decoder);
    /* Only the earliest GGUFs keep the QKV and gate projections fused, as the original checkpoints do. */
    DeltaNetFusion fusion = {.qkv_and_gates = !weights_exist(builder, "attn_qkv"),
                             .strengths_and_decays = true};
    return delta_net_create(builder, &spec, fusion);
}

void build_qwen3_next(NetworkBuilder *builder) {
    Decoder decoder = qwen_hybrid_read(builder, 0.25f);
    qwen_hybrid_read_experts(builder, &decoder);
    decoder.create_mixer = create_mixer;
    decoder_build(builder, &decoder);
}
