/* Qwen3.5 and its successors, dense or with experts. For text, the three axes of their RoPE have one
 * position, which makes it the plain kind. */
#include "runtime/models/common/qwen_hybrid.h"
#include "runtime/models/families.h"

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (!qwen_hybrid_layer_is_linear(builder, NULL))
        return attention_create(builder, &decoder->attention);
    DeltaSpec spec = qwen_hybrid_read_delta(builder, decoder);
    /* Converters to GGUF reorder the value heads. Only Ollama's files say so. */
    spec.tiled = builder_reads_gguf(builder) && config_flag_or(builder, "ssm.v_head_reordered", true);
    return delta_net_create(builder, &spec, (DeltaNetFusion){0});
}

void build_qwen3_5(NetworkBuilder *builder) {
    Decoder decoder = qwen_hybrid_read(builder, 0.25f);
    decoder.create_mixer = create_mixer;
    decoder_build(builder, &decoder);
}

void build_qwen3_5_moe(NetworkBuilder *builder) {
    Decoder decoder = qwen_hybrid_read(builder, 0.25f);
    qwen_hybrid_read_experts(builder, &decoder);
    decoder.moe.router.renormalise = true; /* it has no setting for this */
    decoder.create_mixer = create_mixer;
    decoder_build(builder, &decoder);
}
