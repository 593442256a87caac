/* gpt-oss: attention with sinks, windowed in every other layer, and biased experts with a clamped gate. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

static const ExpertNames expert_names = {
    .gate = "ffn_gate_exps|mlp.experts.gate_proj",
    .up = "ffn_up_exps|mlp.experts.up_proj",
    .down = "ffn_down_exps|mlp.experts.down_proj",
    .alternating = "mlp.experts.gate_up_proj",
    .gate_bias = "ffn_gate_exps.bias|mlp.experts.gate_proj.bias",
    .up_bias = "ffn_up_exps.bias|mlp.experts.up_proj.bias",
    .down_bias = "ffn_down_exps.bias|mlp.experts.down_proj_bias|mlp.experts.down_proj.bias",
    .alternating_bias = "mlp.experts.gate_up_proj_bias",
};

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    AttentionSpec spec = decoder->attention;
    if (decoder_layer_slides(builder, 2))
        spec.window = config_count_or(builder, "sliding_window|attention.sliding_window", 128);
    return attention_create(builder, &spec);
}

void build_gpt_oss(NetworkBuilder *builder) {
    /* No GGUF key says that YaRN's ramp is exact. */
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-5f,
                                                              .rope_base = 1.5e5f,
                                                              .context = 131072,
                                                              .exact_ramp = builder_reads_gguf(builder)});
    decoder.attention.has_sinks = true;
    decoder.create_mixer = create_attention;
    decoder_read_experts(builder, &decoder, true);
    decoder.moe.router_names = "ffn_gate_inp|mlp.router";
    decoder.moe.expert_names = expert_names;
    decoder.moe.activation = (Activation){
        .function = ACTIVATION_QUICK_GELU, .limit = config_real_or(builder, "swiglu_limit", 7), .offset = 1};
    decoder_build(builder, &decoder);
}
