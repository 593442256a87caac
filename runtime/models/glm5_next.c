/* GLM-5.3-Flash: several residual streams, and DeepSeek's experts with a clamped gate. Most layers have Kimi
 * Delta Attention. The others have latent attention without RoPE, over the runs of tokens that an indexer
 * chooses. */
#include "runtime/layers/hyper_connections/hyper.h"
#include "runtime/layers/recurrent/delta_attention.h"
#include "runtime/layers/residual.h"
#include "runtime/layers/sparse/token_choice.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

/* transformers' defaults. */
#define GATE_LOWER_BOUND (-5.0f)
#define SWIGLU_LIMIT 10.0f
enum { POOL_TOKENS = 16 };

typedef struct {
    HyperSpec hyper;
    TokenChoice *choice;
} Glm5Next;

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    const Glm5Next *family = decoder->family;
    if (!builder_is_in_draft_head(builder) &&
        delta_attention_in_layer(builder, "deepseek_sparse_attention")) {
        DeltaSpec delta =
            delta_attention_read(builder, decoder->width, decoder->norm_epsilon, GATE_LOWER_BOUND);
        return delta_attention_create(builder, &delta);
    }
    MlaSpec mla = decoder->mla;
    mla.selector = token_choice_selector(builder, family->choice);
    return mla_create(builder, &mla);
}

static const Layer *create_feed_forward(NetworkBuilder *builder, const Decoder *shared, const Layer *reader) {
    Decoder decoder = *shared;
    float limit = config_real_or(builder, "swiglu_limit|swiglu_clamp_exp", SWIGLU_LIMIT);
    decoder.moe.activation.limit = limit;
    decoder.shared_expert.activation.limit = config_real_or(builder, "swiglu_clamp_shexp", limit);
    decoder.mlp.activation.limit = decoder.shared_expert.activation.limit;
    return decoder_feed_forward(builder, &decoder, reader);
}

/* The MTP head has a single stream. */
static void add_draft_layer(NetworkBuilder *builder, const Decoder *decoder) {
    decoder_add_mixer(builder, decoder);
    const Norm *norm = decoder_norm(builder, decoder, decoder->norm_names.before_feed_forward);
    builder_add_step(
        builder, residual_create(builder, norm, create_feed_forward(builder, decoder, norm_layer(norm)), 1));
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    if (builder_is_in_draft_head(builder)) {
        add_draft_layer(builder, decoder);
        return;
    }
    const Glm5Next *family = decoder->family;
    const Norm *norm = decoder_norm(builder, decoder, decoder->norm_names.before_mixer);
    const Layer *reader = hyper_reader_create(builder, &family->hyper, &hyper_mixer_names, norm, true);
    builder_add_step(builder, hyper_step_create(builder, reader, create_mixer(builder, decoder)));
    norm = decoder_norm(builder, decoder, decoder->norm_names.before_feed_forward);
    reader = hyper_reader_create(builder, &family->hyper, &hyper_feed_forward_names, norm, true);
    builder_add_step(builder,
                     hyper_step_create(builder, reader, create_feed_forward(builder, decoder, reader)));
}

static void require_flag(NetworkBuilder *builder, const char *keys) {
    if (!config_flag_or(builder, keys, true))
        builder_fail(builder, STATUS_UNSUPPORTED, "a glm5_next model without %s is not supported", keys);
}

void build_glm5_next(NetworkBuilder *builder) {
    require_flag(builder, "mhc");
    require_flag(builder, "index_kpool_compress");
    require_flag(builder, "index_kpool_always_select_tail|attention.indexer.kpool_select_tail");
    config_refuse(builder, "qk_rope_head_dim|rope.dimension_count");
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-5f, .context = 1 << 20, .own_attention = true});
    decoder.mla = mla_read(builder, decoder.width);
    decoder.mla.norm_epsilon = decoder.norm_epsilon;
    decoder_read_deepseek_experts(
        builder, &decoder,
        (Router){.renormalise = true, .scale = 2.5f, .scoring = SCORE_SIGMOID, .groups = 1, .top_groups = 1});
    uint32_t pool = config_count_or(builder, "index_kpool|attention.indexer.kpool", POOL_TOKENS);
    IndexerSpec indexer = indexer_read(builder, decoder.width, decoder.mla.query_rank, NULL, pool);
    Glm5Next family = {.hyper = hyper_read(builder, decoder.width, decoder.norm_epsilon, false),
                       .choice = token_choice_create(builder, &indexer, pool)};
    decoder.family = &family;
    decoder.add_layer = add_layer;
    decoder.create_mixer = create_mixer;
    decoder.runs_draft_head = true;

    const Norm *norm = decoder_norm(builder, &decoder, "output_norm|model.norm");
    decoder_build_streams(builder, &decoder, hyper_plain_reader_create(builder, &family.hyper, norm));
}
