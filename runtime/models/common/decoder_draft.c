/* Finds a decoder's head for multi-token prediction, and builds it as one more layer. */
#include "runtime/layers/draft_head.h"
#include "runtime/layers/embedding.h"
#include "runtime/models/common/decoder.h"

/* Most sources name the head as the layer after the last. Qwen's checkpoints give it names of its own: one
 * prefix for the parts that only a head has, and another for its attention and feed-forward layer. */
typedef struct {
    const char *own_parts, *layer;
} HeadPrefixes;

static const HeadPrefixes head_prefixes[] = {
    {NULL, NULL}, {"mtp.", "mtp.layers.0."}, {"model.mtp.", "model.mtp.layers.0."}};

/* Returns NULL if the source has no head. */
static const HeadPrefixes *find_head(NetworkBuilder *builder) {
    for (size_t i = 0; i < COUNT_OF(head_prefixes); i++) {
        builder->layer_prefix = head_prefixes[i].own_parts;
        if (weights_exist(builder, "nextn.enorm|enorm|pre_fc_norm_embedding"))
            return &head_prefixes[i];
    }
    return NULL;
}

static DraftHeadSpec read_spec(NetworkBuilder *builder, const Decoder *decoder, const Head *model_head,
                               const Layer *embedding) {
    DraftHeadSpec spec = {.width = decoder->width,
                          .stream_width = decoder->width,
                          .norm_epsilon = decoder->norm_epsilon,
                          .norm_offset = decoder->norm_offset,
                          .embedding = embedding,
                          .model_head = model_head};
    if (decoder->create_draft_reader) {
        spec.stream_width = builder->network->stream_width;
        spec.from_stream = decoder->create_draft_reader(builder, decoder);
        return spec;
    }
    spec.from_stream =
        norm_layer(decoder_norm(builder, decoder, "nextn.shared_head_norm|shared_head.norm|norm"));
    spec.model_hidden = model_head->from_stream;
    spec.own_hidden = spec.from_stream;
    return spec;
}

/* The head's experts are paged like any others. But they are in no trace or profile, no layer looks ahead to
 * them, and a forecast is for decoding without drafts. */
static void add_layer_apart(NetworkBuilder *builder, const Decoder *decoder) {
    CacheShape *shape = &builder->network->moe;
    uint32_t model_layers = shape->layers;
    builder->last_moe = NULL;
    decoder_add_layer(builder, decoder);
    shape->draft_layers = shape->layers - model_layers;
    shape->layers = model_layers;
    if (model_layers == 0 && shape->draft_layers > 0)
        builder_fail(builder, STATUS_UNSUPPORTED, "the MTP head has experts, and the model has none");
}

static void add_head(NetworkBuilder *builder, const Decoder *decoder, const Head *model_head,
                     const Layer *embedding, bool is_head_file) {
    Network *network = builder->network;
    const HeadPrefixes *prefixes = find_head(builder);
    if (!prefixes) {
        if (is_head_file)
            builder_fail(builder, STATUS_INVALID, "it has no MTP head for a model of %u layers",
                         network->layer_count);
        return;
    }
    const Workload *model_workloads = network->workloads;
    DraftHeadSpec spec = read_spec(builder, decoder, model_head, embedding);
    DraftHead *head = draft_head_begin(builder, &spec);
    builder->layer_prefix = prefixes->layer;
    add_layer_apart(builder, decoder);
    draft_head_end(builder, head);
    for (Workload *load = network->workloads; load != model_workloads; load = load->next)
        load->uses = 0;
}

void decoder_add_draft_head(NetworkBuilder *builder, const Decoder *decoder, const Head *model_head) {
    if (!builder_ok(builder) || !builder->draft_source || builder->network->layer_count == MAX_LAYERS)
        return;
    const Layer *embedding = embedding_create(builder, decoder->width, decoder->embedding_scale,
                                              model_head->tied ? &model_head->weights : NULL);
    NetworkBuilder head_builder = *builder;
    head_builder.source = builder->draft_source;
    head_builder.layer = (int)builder->network->layer_count;
    /* The model's own tensors were accounted for already, and a head's file may hold any others. */
    head_builder.used = builder_allocate(builder, (builder->draft_source->tensor_count + 1) * sizeof(bool));
    if (!head_builder.used)
        return;
    add_head(&head_builder, decoder, model_head, embedding, builder->draft_source != builder->source);
    builder->status = head_builder.status;
    builder->draft_head_failed = !builder_ok(builder);
}
