/* DeepSeek-V4: several residual streams, compressed attention, and experts in every layer, which in the
 * first few are chosen by the token's id.
 *
 * V4.1 routes no layer by id. Its layers share their compressed entries, its hyper-connections are of the
 * single-pass form, and a few of its layers look up n-grams. */
#include <string.h>

#include "runtime/layers/hyper_connections/hyper.h"
#include "runtime/layers/ngram/ngram_memory.h"
#include "runtime/layers/sparse/shared_entries.h"
#include "runtime/models/common/decoder.h"
#include "runtime/models/families.h"

typedef struct {
    HyperSpec hyper;
    CompressedSpec windowed, indexed, heavy; /* the attention of each kind of layer */
} DeepSeekV4;

static uint32_t layer_ratio(NetworkBuilder *builder) {
    const char *ratios = "compress_ratios|attention.compress_ratios";
    if (!config_value(builder, "layer_types") && config_value(builder, ratios))
        return config_count_or(builder, ratios, 0);
    const char *kind = config_text_or(builder, "layer_types", "");
    if (strcmp(kind, "heavily_compressed_attention") == 0)
        return config_count_or(builder, "compress_rates.heavily_compressed_attention|compress_rate_hca", 128);
    if (strcmp(kind, "compressed_sparse_attention") == 0)
        return INDEXED_RATIO;
    if (strcmp(kind, "sliding_attention") != 0)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "neither compress_ratios nor layer_types gives layer %d a known kind", builder->layer);
    return 0;
}

static const Layer *create_attention(NetworkBuilder *builder, DeepSeekV4 *family) {
    uint32_t ratio = layer_ratio(builder);
    CompressedSpec *spec = &family->heavy;
    if (ratio == 0)
        spec = &family->windowed;
    else if (ratio == INDEXED_RATIO)
        spec = &family->indexed;
    if (ratio > MAX_DIMENSION || (spec->ratio && spec->ratio != ratio))
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "layer %d's compress_ratios entry, %u, is not supported: beside 0 and %d there may be one more",
            builder->layer, ratio, INDEXED_RATIO);
    if (spec->ratio != ratio)
        spec->lagging_rope = rope_variant(builder, spec->rope, ratio - 1, false);
    spec->ratio = ratio;
    return compressed_attention_create(builder, spec, NULL);
}

/* `usually_hashed` is the number of layers that route by id if the config does not say. */
static const Layer *create_experts(NetworkBuilder *builder, const Decoder *shared, const Layer *reader,
                                   uint32_t usually_hashed) {
    Decoder decoder = *shared;
    const char *hashed_layers = "num_hash_layers|hash_layer_count";
    const char *kind = config_text_or(builder, "mlp_layer_types", NULL);
    uint32_t first_scored =
        config_value(builder, hashed_layers) ? config_count_or(builder, hashed_layers, 0) : usually_hashed;
    bool routes_by_table = kind ? strcmp(kind, "hash_moe") == 0 : (uint32_t)builder->layer < first_scored;
    const char *bias = "exp_probs_b.bias|ffn.gate.bias|exp_probs_b";
    if (routes_by_table)
        decoder.moe.table_names = "ffn_gate_tid2eid|ffn.gate.tid2eid";
    else
        decoder.moe.bias_names = bias;
    /* A model that reads images has a second routing bias for their tokens. It also stores the first bias in
     * layers that route text by the table, where nothing reads it. */
    const char *image_bias = "exp_probs_b_vl.bias|ffn.gate.bias_vl";
    weights_skip(builder, image_bias);
    if (routes_by_table && weights_exist(builder, image_bias))
        weights_skip(builder, bias);
    float limit = config_real_or(builder, "swiglu_limit|swiglu_clamp_exp", 10);
    decoder.moe.activation.limit = limit;
    decoder.shared_expert.activation.limit = config_real_or(builder, "swiglu_clamp_shexp", limit);
    return decoder_feed_forward(builder, &decoder, reader);
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    DeepSeekV4 *family = decoder->family;
    const Layer *reader = hyper_reader_create(builder, &family->hyper, &hyper_mixer_names,
                                              decoder_norm(builder, decoder, "attn_norm"), true);
    builder_add_step(builder, hyper_step_create(builder, reader, create_attention(builder, family)));
    reader = hyper_reader_create(builder, &family->hyper, &hyper_feed_forward_names,
                                 decoder_norm(builder, decoder, "ffn_norm"), true);
    builder_add_step(builder,
                     hyper_step_create(builder, reader, create_experts(builder, decoder, reader, 3)));
}

/* Reads the attention of the layers that have only a window, and of those that also have entries. */
static void read_attention(NetworkBuilder *builder, const Decoder *decoder, bool norms_queries,
                           CompressedSpec *windowed, CompressedSpec *compressed) {
    CompressedSpec spec = {
        .width = decoder->width, .norm_epsilon = decoder->norm_epsilon, .norms_queries = norms_queries};
    spec.heads = config_count(builder, "num_attention_heads|attention.head_count");
    spec.head_size = config_count(builder, "head_dim|attention.key_length");
    spec.query_rank = config_count(builder, "q_lora_rank|attention.q_lora_rank");
    spec.window = config_count(builder, "sliding_window|attention.sliding_window");
    spec.groups = config_count(builder, "o_groups|attention.output_group_count");
    spec.group_rank = config_count(builder, "o_lora_rank|attention.output_lora_rank");
    uint32_t rotated = config_count_or(builder, "qk_rope_head_dim|rope.dimension_count",
                                       rope_rotated_count(builder, "main", spec.head_size, 0.125f));
    if (rotated > spec.head_size)
        builder_fail(builder, STATUS_DAMAGED, "it rotates %u values of heads that have %u", rotated,
                     spec.head_size);
    if (config_count_or(builder, "compress_rates.compressed_sparse_attention|compress_rate_csa",
                        INDEXED_RATIO) != INDEXED_RATIO)
        config_refuse(builder, "compress_rates.compressed_sparse_attention|compress_rate_csa");

    spec.rope = rope_create(builder, (RopeSpec){.rotated = rotated,
                                                .pairing = ROPE_NEIGHBOURS,
                                                .default_base = 1e4f,
                                                .section = "main",
                                                .unscaled = true});
    spec.inverse_rope = rope_variant(builder, spec.rope, 0, true);
    *windowed = spec;
    const char *base =
        "rope_parameters.compress.rope_theta|compress_rope_theta|attention.compress_rope_freq_base";
    spec.rope = rope_create(builder, (RopeSpec){.rotated = rotated,
                                                .pairing = ROPE_NEIGHBOURS,
                                                .default_base = 1.6e5f,
                                                .section = "compress",
                                                .base_keys = base,
                                                .unit_magnitude = true});
    spec.inverse_rope = rope_variant(builder, spec.rope, 0, true);
    spec.indexer = indexer_read(builder, spec.width, spec.query_rank, spec.rope, 1);
    spec.indexer.rope_start = spec.indexer.head_size - rotated;
    *compressed = spec;
}

static void read_experts(NetworkBuilder *builder, Decoder *decoder) {
    static const MlpNames shared = {.gate = "ffn_gate_shexp|ffn.shared_experts.w1",
                                    .up = "ffn_up_shexp|ffn.shared_experts.w3",
                                    .down = "ffn_down_shexp|ffn.shared_experts.w2"};
    decoder_read_deepseek_experts(builder, decoder, (Router){.scale = 1.5f, .scoring = SCORE_SQRT_SOFTPLUS});
    MoeSpec *moe = &decoder->moe;
    moe->router.renormalise = true; /* whatever norm_topk_prob says */
    moe->router_names = "ffn_gate_inp|ffn.gate";
    moe->bias_names = NULL;
    moe->expert_names = (ExpertNames){.gate = "ffn_gate_exps|ffn.experts.#.w1",
                                      .up = "ffn_up_exps|ffn.experts.#.w3",
                                      .down = "ffn_down_exps|ffn.experts.#.w2",
                                      .gate_up = "ffn_gate_up_exps"};
    decoder->shared_expert.names = &shared;
}

void build_deepseek_v4(NetworkBuilder *builder) {
    static const HyperNames last = {.projection = "output_hc_fn|model.hc_head_fn|model.hc_head.hc_fn",
                                    .bases = "output_hc_base|model.hc_head_base|model.hc_head.hc_base",
                                    .scales = "output_hc_scale|model.hc_head_scale|model.hc_head.hc_scale"};
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .context = 1 << 20, .own_attention = true});
    DeepSeekV4 family = {.hyper = hyper_read(builder, decoder.width, decoder.norm_epsilon, false)};
    read_attention(builder, &decoder, true, &family.windowed, &family.indexed);
    family.heavy = family.indexed;
    read_experts(builder, &decoder);
    decoder.family = &family;
    decoder.add_layer = add_layer;

    const Norm *norm = decoder_norm(builder, &decoder, "output_norm|model.norm");
    decoder_build_streams(builder, &decoder, hyper_reader_create(builder, &family.hyper, &last, norm, false));
}

/* ---- V4.1 ---- */

typedef struct {
    HyperSpec hyper;
    CompressedSpec
        by_ratio[3]; /* the attention of layers with no entries, and with entries of 1 and 2 tokens */
    SharedEntries *entries;
    const Engram *engram;
    const Layer *reader; /* of the latest step */
} DeepSeekV41;

static const Layer *create_sharing_attention(NetworkBuilder *builder, const DeepSeekV41 *family) {
    uint32_t ratio = config_count_or(builder, "compress_ratios|attention.compress_ratios", 0);
    if (ratio >= COUNT_OF(family->by_ratio)) {
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "layer %d's compress_ratios entry, %u, is not supported, only 0 to 2", builder->layer,
                     ratio);
        return NULL;
    }
    const CompressedSpec *spec = &family->by_ratio[ratio];
    return compressed_attention_create(builder, spec, shared_entries_source(builder, family->entries, spec));
}

static const Layer *next_reader(NetworkBuilder *builder, const Decoder *decoder, const HyperNames *names,
                                const char *norm_names) {
    DeepSeekV41 *family = decoder->family;
    family->reader = hyper_lagging_reader_create(builder, &family->hyper, names,
                                                 decoder_norm(builder, decoder, norm_names), family->reader);
    return family->reader;
}

static void add_v41_layer(NetworkBuilder *builder, const Decoder *decoder) {
    const DeepSeekV41 *family = decoder->family;
    if (config_layer_place(builder, ENGRAM_LAYER_KEYS) >= 0)
        builder_add_step(builder, engram_memory_create(builder, &family->hyper, family->engram));
    const Layer *reader = next_reader(builder, decoder, &hyper_mixer_names, "attn_norm");
    builder_add_step(builder, hyper_step_create(builder, reader, create_sharing_attention(builder, family)));
    reader = next_reader(builder, decoder, &hyper_feed_forward_names, "ffn_norm");
    builder_add_step(builder,
                     hyper_step_create(builder, reader, create_experts(builder, decoder, reader, 0)));
}

void build_deepseek_v41(NetworkBuilder *builder) {
    if (config_real_or(builder, "gate_temp", 1) != 1)
        builder_fail(builder, STATUS_UNSUPPORTED, "a gate_temp other than 1 is not supported");
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-20f, .context = 1 << 20, .own_attention = true});
    DeepSeekV41 family = {.hyper = hyper_read(builder, decoder.width, decoder.norm_epsilon, true)};
    CompressedSpec *specs = family.by_ratio;
    read_attention(builder, &decoder, false, &specs[0], &specs[1]);
    specs[1].ratio = 1;
    specs[1].lagging_rope = specs[1].rope;
    specs[2] = specs[1];
    specs[2].ratio = 2;
    specs[2].lagging_rope = rope_variant(builder, specs[2].rope, 1, false);
    family.entries = shared_entries_create(builder, &specs[1].indexer);
    family.engram = engram_read(builder);
    read_experts(builder, &decoder);
    Router *router = &decoder.moe.router;
    router->renormalise =
        router->top_k > 1 && config_flag_or(builder, "norm_topk_prob|expert_weights_norm", true);
    decoder.family = &family;
    decoder.add_layer = add_v41_layer;

    const Norm *norm = decoder_norm(builder, &decoder, "output_norm|model.norm");
    decoder_build_streams(builder, &decoder, hyper_plain_reader_create(builder, &family.hyper, norm));
}
