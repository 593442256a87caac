/* Qwen3.5 and Qwen3.6. For text, the three axes of their RoPE have one position, which makes it the plain
 * kind. */
#include "runtime/models/common/qwen_hybrid.h"
#include "runtime/models/families.h"

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    if (!qwen_hybrid_layer_is_linear(builder, NULL))
        return attention_create(builder, &decoder->attention);
    DeltaSpec spec = qwen_hybrid_read_delta(builder, decoder);
    spec.tiled = builder_reads_gguf(builder);
    return delta_net_create(builder, &spec, (DeltaNetFusion){0});
}

void build_qwen3_5_moe(NetworkBuilder *builder) {
    Decoder decoder = qwen_hybrid_read(builder, 0.25f);
    decoder.moe.router.renormalise = true; /* it has no setting for this */
    decoder.create_mixer = create_mixer;
    decoder_build(builder, &decoder);
}
