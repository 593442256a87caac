/* Granite MoE: Mixtral's mathematics with four multipliers, and each layer's experts in two stacks. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_granitemoe(NetworkBuilder *builder) {
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f,
                                                              .rope_base = 1e4f,
                                                              .context = 2048,
                                                              .gguf_pairs_neighbours = true});
    decoder.attention.scale = config_real_or(builder, "attention_multiplier|attention.scale",
                                             builder_reads_gguf(builder) ? decoder.attention.scale : 1);
    decoder.embedding_scale = config_real_or(builder, "embedding_multiplier|embedding_scale", 1);
    decoder.residual_scale = config_real_or(builder, "residual_multiplier|residual_scale", 1);
    decoder.logit_scale = 1 / config_real_or(builder, "logits_scaling|logit_scale", 1);
    decoder_read_experts(builder, &decoder, true);
    decoder.moe.router_names = "ffn_gate_inp|block_sparse_moe.router.layer|block_sparse_moe.router";
    ExpertNames *names = &decoder.moe.expert_names;
    names->gate_up = "ffn_gate_up_exps|block_sparse_moe.input_linear|block_sparse_moe.experts.gate_up_proj";
    names->gate = "ffn_gate_exps|block_sparse_moe.switch_mlp.gate_proj";
    names->up = "ffn_up_exps|block_sparse_moe.switch_mlp.up_proj";
    names->down = "ffn_down_exps|block_sparse_moe.output_linear|block_sparse_moe.experts.down_proj|"
                  "block_sparse_moe.switch_mlp.down_proj";
    decoder_build(builder, &decoder);
}
