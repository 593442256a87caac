/* Qwen4 (Qwen3.8-Flash-Next): Qwen3.5's layers between gated hyper-connections, attention to chosen blocks of
 * tokens, and a table of n-gram embeddings. */
#include <string.h>

#include "kernels/sparse.h"
#include "runtime/layers/ngram/ngram_memory.h"
#include "runtime/layers/sparse/block_indexer.h"
#include "runtime/models/common/qwen_hybrid.h"
#include "runtime/models/families.h"

#define READER_NAMES(gguf, folder)                                                                           \
    .norm = gguf "_norm|" folder ".hc_norm", .down = gguf "_down|" folder ".input_mix_weight_down",          \
    .up = gguf "_up|" folder ".input_mix_weight_up"

static const GatedStreamsNames mixer_names = {READER_NAMES("hc_attn", "attn_hyper_connection"),
                                              .write_gates =
                                                  "hc_attn_inject|attn_hyper_connection.block_inject_weight"};
static const GatedStreamsNames feed_forward_names = {
    READER_NAMES("hc_ffn", "mlp_hyper_connection"),
    .write_gates = "hc_ffn_inject|mlp_hyper_connection.block_inject_weight"};
static const GatedStreamsNames head_names = {READER_NAMES("output_hc", "model.hyper_connection_mixer")};
static const GatedStreamsNames draft_names = {READER_NAMES("nextn.hc_head", "hyper_connection_mixer")};

typedef struct {
    GatedStreamsSpec streams;
    DeltaSpec delta;
    uint32_t block;         /* of tokens, for the latest indexer */
    const Rope *block_rope; /* for that size of block */
    uint32_t ngram_tables;  /* so far */
} Qwen4;

/* A GGUF does not say, and the published model has the sigmoid. */
static NormGate read_output_gate(NetworkBuilder *builder) {
    const char *name =
        config_text_or(builder, "output_gate_type", builder_reads_gguf(builder) ? "sigmoid" : "silu");
    if (strcmp(name, "sigmoid") != 0 && strcmp(name, "silu") != 0)
        builder_fail(builder, STATUS_UNSUPPORTED, "the output_gate_type '%s' is not supported", name);
    return strcmp(name, "silu") == 0 ? NORM_GATE_SILU : NORM_GATE_SIGMOID;
}

static bool layer_has_ngrams(const NetworkBuilder *builder) {
    const json_t *numbers = config_value(builder, "ple_layer_ids|ple.layers");
    int first = builder_reads_gguf(builder) ? 0 : 1; /* config.json counts layers from 1 */
    for (size_t i = 0; i < json_array_size(numbers); i++)
        if (json_integer_value(json_array_get(numbers, i)) == builder->layer + first)
            return true;
    return false;
}

static const Layer *create_mixer(NetworkBuilder *builder, const Decoder *decoder) {
    Qwen4 *model = decoder->family;
    if (qwen_hybrid_layer_is_linear(builder, "qwen_sparse_attention"))
        return delta_net_create(builder, &model->delta, (DeltaNetFusion){0});
    AttentionSpec attention = decoder->attention;
    uint32_t block = config_count(builder, "indexer_compress_ratio|attention.compress_ratios");
    if (block != model->block) {
        model->block = block;
        model->block_rope = rope_variant(builder, attention.rope, block - 1, false);
    }
    attention.selector = block_indexer_create(builder, &attention, block, model->block_rope);
    return attention_create(builder, &attention);
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    Qwen4 *model = decoder->family;
    if (layer_has_ngrams(builder)) {
        if (builder_reads_gguf(builder) && model->ngram_tables > 0)
            builder_fail(builder, STATUS_UNSUPPORTED, "a GGUF with several ple.layers is not supported");
        builder_add_step(builder, ngram_memory_create(builder, &model->streams, model->ngram_tables));
        model->ngram_tables++;
    }
    const Layer *reader = gated_reader_create(builder, &model->streams, &mixer_names);
    builder_add_step(builder, gated_residual_create(builder, reader, create_mixer(builder, decoder)));
    reader = gated_reader_create(builder, &model->streams, &feed_forward_names);
    builder_add_step(builder,
                     gated_residual_create(builder, reader, decoder_feed_forward(builder, decoder, reader)));
}

static const Layer *create_draft_reader(NetworkBuilder *builder, const Decoder *decoder) {
    return gated_reader_create(builder, &((const Qwen4 *)decoder->family)->streams, &draft_names);
}

void build_qwen4_exp(NetworkBuilder *builder) {
    Decoder decoder = qwen_hybrid_read(builder, 1);
    qwen_hybrid_read_experts(builder, &decoder);
    Qwen4 model = {.streams = {.streams = config_count_or(builder, "hc_count|hyper_connection.count", 4),
                               .width = decoder.width,
                               .rank = config_count_or(builder, "hc_lowrank|hyper_connection.low_rank", 320),
                               .norm_epsilon = decoder.norm_epsilon,
                               .norm_offset = decoder.norm_offset},
                   .delta = qwen_hybrid_read_delta(builder, &decoder)};
    model.delta.gate = read_output_gate(builder);
    model.delta.tiled = builder_reads_gguf(builder);
    if (model.streams.streams > MAX_STREAMS)
        builder_fail(builder, STATUS_UNSUPPORTED, "%u streams (hc_count) are more than the limit, %d",
                     model.streams.streams, MAX_STREAMS);
    if (!builder_reads_gguf(builder) && decoder.norm_offset == 0)
        builder_fail(builder, STATUS_UNSUPPORTED, "an MLX conversion of this family is not supported");
    builder->network->stream_width = model.streams.streams * decoder.width;
    decoder.family = &model;
    decoder.add_layer = add_layer;
    decoder.create_draft_reader = create_draft_reader;
    decoder_build_streams(builder, &decoder, gated_reader_create(builder, &model.streams, &head_names));
}
