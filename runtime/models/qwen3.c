/* Dense Qwen3: Llama's layers, with queries and keys normalised head by head. */
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

void build_qwen3(NetworkBuilder *builder) {
    config_refuse(builder, "use_sliding_window");
    Decoder decoder =
        decoder_read(builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .rope_base = 1e4f, .context = 32768});
    decoder.attention.qk_norm = QK_NORM_PER_HEAD;
    decoder_build(builder, &decoder);
}
