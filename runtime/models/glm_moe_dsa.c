/* GLM-5 and DeepSeek-V3.2: as DeepSeek-V3, but a token attends only to those that an indexer chooses. */
#include "runtime/layers/sparse/token_choice.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

static const Layer *create_attention(NetworkBuilder *builder, const Decoder *decoder) {
    MlaSpec spec = decoder->mla;
    spec.selector = token_choice_selector(builder, decoder->family);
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
    IndexerSpec indexer = indexer_read(builder, decoder.width, decoder.mla.query_rank, rope, 1);
    decoder.family = token_choice_create(builder, &indexer, 0);
    decoder.create_mixer = create_attention;
    decoder.runs_draft_head = true;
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
