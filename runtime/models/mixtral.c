/* Mixtral: a few large experts, whose weights are renormalised. */
#include "runtime/models/decoder.h"
#include "runtime/models/families.h"

void build_mixtral(Builder *builder) {
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-5f,
                                                              .rope_base = 1e6f,
                                                              .context = 131072,
                                                              .gguf_pairs_neighbours = true});
    decoder.attention.window = config_count_or(builder, "sliding_window|attention.sliding_window", 0);
    decoder_read_experts(builder, &decoder, true);
    decoder.moe.router_names = "ffn_gate_inp|block_sparse_moe.gate|mlp.gate";
    /* The first GGUFs had a tensor for each expert. */
    ExpertNames *names = &decoder.moe.expert_names;
    names->gate =
        "ffn_gate_exps|block_sparse_moe.experts.#.w1|ffn_gate.#|block_sparse_moe.switch_mlp.gate_proj";
    names->up = "ffn_up_exps|block_sparse_moe.experts.#.w3|ffn_up.#|block_sparse_moe.switch_mlp.up_proj";
    names->down = "ffn_down_exps|block_sparse_moe.experts.#.w2|ffn_down.#|mlp.experts.down_proj|"
                  "block_sparse_moe.switch_mlp.down_proj";
    decoder_build(builder, &decoder);
}
