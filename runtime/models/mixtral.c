/* Mixtral: a few large experts, whose weights are renormalised. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_mixtral(NetworkBuilder *builder) {
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-5f,
                                                              .rope_base = 1e6f,
                                                              .context = 131072,
                                                              .gguf_pairs_neighbours = true});
    decoder.attention.window = config_count_or(builder, "sliding_window|attention.sliding_window", 0);
    decoder_read_experts(builder, &decoder, true);
    decoder_build(builder, &decoder);
}
