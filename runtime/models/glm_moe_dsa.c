/* GLM-5 and DeepSeek-V3.2: as DeepSeek-V3, but a token attends only to those that an indexer chooses. */
#include <string.h>

#include "runtime/layers/sparse/token_choice.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

/* Returns whether the current layer has its own indexer. If not, it shares the choice of the last layer that
 * has one. */
static bool has_indexer(NetworkBuilder *builder) {
    uint32_t layer = (uint32_t)builder->layer;
    if (builder_reads_gguf(builder))
        return config_flag_or(builder, "attention.indexer.types",
                              layer == 0 || weights_exist(builder, "indexer.attn_k"));
    const char *kind = config_text_or(builder, "indexer_types|index_topk_pattern", NULL);
    if (!kind) {
        const char *offset_key = "index_skip_topk_offset";
        uint32_t offset = config_value(builder, offset_key) ? config_count_or(builder, offset_key, 0) : 2;
        return layer < offset || (layer + 1 - offset) % config_count_or(builder, "index_topk_freq", 1) == 0;
    }
    if (strcmp(kind, "full") == 0 || strcmp(kind, "shared") == 0)
        return strcmp(kind, "full") == 0;
    if (strspn(kind, "FS") <= layer) /* a letter for each layer */
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "'%s' (indexer_types or index_topk_pattern) gives layer %u no known kind of indexer",
                     kind, layer);
    return builder_ok(builder) && kind[layer] == 'F';
}

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    MlaSpec spec = decoder->mla;
    spec.selector = token_choice_selector(builder, decoder->family, has_indexer(builder));
    return mla_create(builder, &spec);
}

static void build(NetworkBuilder *builder, DecoderDefaults defaults, Router router,
                  bool indexer_pairs_neighbours) {
    Decoder decoder = decoder_read(builder, defaults);
    decoder_read_mla(builder, &decoder, defaults.rope_base);
    decoder_read_deepseek_experts(builder, &decoder, router);
    bool neighbours = config_flag_or(builder, "indexer_rope_interleave", indexer_pairs_neighbours);
    const Rope *rope = rope_create(builder, (RopeSpec){.rotated = decoder.mla.shared_size,
                                                       .pairing = neighbours ? ROPE_NEIGHBOURS : ROPE_HALVES,
                                                       .default_base = defaults.rope_base,
                                                       .scales_scores = true});
    IndexerSpec indexer = indexer_read(builder, decoder.width, decoder.mla.query_rank, rope);
    decoder.family = token_choice_create(builder, &indexer);
    decoder.create_mixer = create_attention;
    decoder_build(builder, &decoder);
}

void build_glm_moe_dsa(NetworkBuilder *builder) {
    build(
        builder,
        (DecoderDefaults){.norm_epsilon = 1e-5f, .rope_base = 1e4f, .context = 202752, .own_attention = true},
        (Router){.renormalise = true, .scale = 2.5f, .scoring = SCORE_SIGMOID, .groups = 1, .top_groups = 1},
        true);
}

void build_deepseek_v32(NetworkBuilder *builder) {
    build(
        builder,
        (DecoderDefaults){.norm_epsilon = 1e-6f, .rope_base = 1e4f, .context = 163840, .own_attention = true},
        (Router){.renormalise = true, .scale = 2.5f, .scoring = SCORE_SIGMOID, .groups = 8, .top_groups = 4},
        false);
}
