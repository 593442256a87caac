#include "runtime/layers/sparse/shared_entries.h"

#include "kernels/sparse.h"
#include "runtime/layers/sparse/pooled_keys.h"

/* The entries that one layer makes, with the keys that indexers score them by. */
typedef struct {
    int layer;
    Matrix values, gates; /* an entry of a single token has no gates */
    PooledKeys pooled;
    DerivedKeys index_keys;
} EntryMaker;

struct SharedEntries {
    Preparation preparation; /* takes the rows that the choice and the candidates go into */
    IndexerSpec indexer;     /* with the sizes of the candidates */
    int candidate_layer;     /* or NO_LAYER */

    /* These follow the layers while the network is built. */
    const EntryMaker *maker;  /* the latest, or NULL */
    bool has_choice;          /* some layer has chosen among its entries */
    uint32_t candidate_ratio; /* of the layer that picks the candidates, once that is built */
};

typedef struct {
    EntrySource source;
    const SharedEntries *shared;
    const EntryMaker *maker;
    bool makes, chooses;
    Indexer indexer;
} SharingLayer;

static SharedRows take_choices(const SharedEntries *shared, Scratch *scratch, uint32_t rows) {
    return scratch_shared_rows(scratch, rows, shared->indexer.count + shared->indexer.candidates);
}

static void measure_room(const Preparation *preparation, Scratch *scratch, uint32_t rows) {
    take_choices((const SharedEntries *)preparation, scratch, rows);
}

static void take_room(const Preparation *preparation, Pass *pass) {
    pass->prepared[preparation->index].rows =
        take_choices((const SharedEntries *)preparation, &pass->scratch, pass->request.rows);
}

static void take_tokens(const EntryMaker *maker, Scratch *scratch, uint32_t rows, Buffer *values,
                        Buffer *gates) {
    *values = scratch_buffer(scratch, rows, maker->values.rows);
    *gates = maker->pooled.spec.gated ? scratch_buffer(scratch, rows, maker->gates.rows) : (Buffer){0};
}

static void make_entries(const EntryMaker *maker, Pass *pass, const Operand *input) {
    ScratchSize mark = scratch_mark(&pass->scratch);
    Product products[] = {{.weights = &maker->values}, {.weights = &maker->gates}};
    take_tokens(maker, &pass->scratch, input->values.rows, &products[0].out, &products[1].out);
    pass->device->ops->multiply(pass->device, input, products, maker->pooled.spec.gated ? 2 : 1);
    pooled_keys_add(&maker->pooled, pass, products[0].out, products[1].out);
    scratch_release(&pass->scratch, mark);
}

static void measure_making(const EntryMaker *maker, Scratch *scratch, uint32_t rows) {
    ScratchSize mark = scratch_mark(scratch);
    Buffer values;
    Buffer gates;
    take_tokens(maker, scratch, rows, &values, &gates);
    pooled_keys_measure(&maker->pooled, scratch, values, gates);
    scratch_release(scratch, mark);
}

static void measure(const EntrySource *source, Scratch *scratch, uint32_t rows) {
    const SharingLayer *layer = (const SharingLayer *)source;
    if (layer->makes)
        measure_making(layer->maker, scratch, rows);
    if (layer->chooses)
        indexer_measure(&layer->indexer, scratch, rows);
}

static Buffer update(const EntrySource *source, Pass *pass, const Operand *input,
                     const Operand *query_latents) {
    const SharingLayer *layer = (const SharingLayer *)source;
    Buffer choices = pass->prepared[layer->shared->preparation.index].rows.here;
    if (layer->makes)
        make_entries(layer->maker, pass, input);
    if (layer->chooses)
        indexer_choose(&layer->indexer, pass, input, query_latents, &layer->maker->index_keys.entries,
                       choices);
    return buffer_columns(choices, 0, source->chosen);
}

static void read_candidates(NetworkBuilder *builder, SharedEntries *shared) {
    const char *keys = "candidate_source_layer_id|attention.indexer.candidate_source_layer";
    if (config_real_or(builder, keys, -1) < 0)
        return;
    uint32_t layer = config_count_or(builder, keys, 0);
    uint32_t blocks = config_count(builder, "candidate_topk_blocks|attention.indexer.candidate_top_k_blocks");
    uint32_t size = config_count(builder, "candidate_block_size|attention.indexer.candidate_block_size");
    uint64_t earlier_entries = (uint64_t)(blocks - 1) * size; /* the newest block is always one of them */
    if (layer >= builder->network->layer_count)
        builder_fail(builder, STATUS_DAMAGED, "its candidate_source_layer_id, %u, is no layer", layer);
    if (blocks > MAX_CHOSEN || earlier_entries > MAX_DIMENSION || earlier_entries < shared->indexer.count)
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "%u blocks of %u candidates (candidate_topk_blocks) are not supported: there may be up to %d, "
            "and all but one must hold the %u entries of index_topk",
            blocks, size, MAX_CHOSEN, shared->indexer.count);
    shared->candidate_layer = (int)layer;
    shared->indexer.candidates = blocks - 1;
    shared->indexer.candidate_block = size;
}

SharedEntries *shared_entries_create(NetworkBuilder *builder, const IndexerSpec *indexer) {
    SharedEntries *shared = builder_allocate(builder, sizeof *shared);
    if (!shared)
        return NULL;
    *shared = (SharedEntries){.preparation = {.begin = take_room, .measure = measure_room},
                              .indexer = *indexer,
                              .candidate_layer = NO_LAYER};
    read_candidates(builder, shared);
    builder_add_preparation(builder, &shared->preparation);
    return shared;
}

static const EntryMaker *create_maker(NetworkBuilder *builder, const CompressedSpec *spec) {
    EntryMaker *maker = builder_allocate(builder, sizeof *maker);
    if (!maker)
        return NULL;
    uint32_t size = spec->head_size;
    uint32_t key_size = spec->indexer.head_size;
    DerivedKeys *keys = &maker->index_keys;
    maker->layer = builder->layer;
    pooled_keys_init(
        &maker->pooled, builder,
        &(PooledKeysSpec){.shape = compressed_cache_shape(builder, spec),
                          .ratio = spec->ratio,
                          .norm = norm_create(builder, "attn_compressor_norm|attn.compressor.norm", size,
                                              spec->norm_epsilon),
                          .rope = spec->lagging_rope,
                          .rope_start = size - rope_width(spec->rope),
                          .gated = spec->ratio > 1,
                          .derived = keys});
    weights_matrix(builder, "attn_compressor_kv|attn.compressor.wkv", size, spec->width, &maker->values);
    if (spec->ratio > 1)
        weights_matrix(builder, "attn_compressor_gate|attn.compressor.wgate", size, spec->width,
                       &maker->gates);
    kv_layer_init(&keys->entries, builder, indexer_cache_shape(builder, key_size), 0);
    keys->entries.ratio = spec->ratio;
    weights_matrix(builder, "indexer.attn_k|attn.indexer.wk", key_size, size, &keys->projection);
    keys->norm = norm_create(builder, "indexer.k_norm|attn.indexer.k_norm", key_size, spec->norm_epsilon);
    return maker;
}

static void init_indexer(SharingLayer *layer, NetworkBuilder *builder, SharedEntries *shared,
                         uint32_t ratio) {
    IndexerSpec spec = shared->indexer;
    spec.picks_candidates = builder->layer == shared->candidate_layer;
    if (spec.picks_candidates)
        shared->candidate_ratio = ratio;
    if (shared->candidate_ratio == 0) {
        spec.candidates = 0;
        spec.candidate_block = 0;
    } else if (shared->candidate_ratio != ratio) {
        builder_fail(builder, STATUS_DAMAGED,
                     "layer %d chooses among candidates that were picked at another of its compress_ratios",
                     builder->layer);
    }
    indexer_init(&layer->indexer, builder, &spec, ratio);
    bool scores_all = spec.picks_candidates || spec.candidates == 0;
    builder_count_attention(builder, layer->indexer.query.rows / ratio,
                            scores_all ? 0 : (uint64_t)spec.candidates * spec.candidate_block * ratio);
}

const EntrySource *shared_entries_source(NetworkBuilder *builder, SharedEntries *shared,
                                         const CompressedSpec *spec) {
    bool makes = config_layer_place(builder, "kv_source_layer_ids|attention.kv_source_layers") >= 0;
    bool chooses = config_layer_place(builder, "index_source_layer_ids|attention.indexer.source_layers") >= 0;
    if (builder->layer == shared->candidate_layer && !chooses)
        builder_fail(builder, STATUS_DAMAGED,
                     "layer %d picks candidates, but is not in index_source_layer_ids", builder->layer);
    if (spec->ratio == 0) {
        if (makes || chooses)
            builder_fail(builder, STATUS_DAMAGED,
                         "layer %d is a source of entries or choices, but has 0 in compress_ratios",
                         builder->layer);
        return NULL;
    }
    if (makes) {
        shared->maker = create_maker(builder, spec);
        shared->has_choice = false;
    }
    if (chooses)
        shared->has_choice = true;
    const EntryMaker *maker = shared->maker;
    if (!maker || maker->pooled.spec.ratio != spec->ratio || !shared->has_choice) {
        builder_fail(builder, STATUS_DAMAGED,
                     "kv_source_layer_ids and index_source_layer_ids give layer %d no entries of %u tokens, "
                     "or no choice among them",
                     builder->layer, spec->ratio);
        return NULL;
    }
    SharingLayer *layer = builder_allocate(builder, sizeof *layer);
    if (!layer)
        return NULL;
    *layer = (SharingLayer){.source = {.update = update,
                                       .measure = measure,
                                       .entries = &maker->pooled.entries,
                                       .chosen = shared->indexer.count},
                            .shared = shared,
                            .maker = maker,
                            .makes = makes,
                            .chooses = chooses};
    if (chooses)
        init_indexer(layer, builder, shared, spec->ratio);
    builder_share_device(builder, maker->layer);
    return &layer->source;
}
