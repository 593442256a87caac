/* Llama and its many descendants: dense, so all of it is resident. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_llama(NetworkBuilder *builder) {
    Decoder decoder = decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f,
                                                              .rope_base = 1e4f,
                                                              .context = 2048,
                                                              .gguf_pairs_neighbours = true});
    decoder_build(builder, &decoder);
}
