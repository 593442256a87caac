#include "runtime/layers/sparse/token_choice.h"

#include <string.h>

#include "kernels/sparse.h"
#include "runtime/layers/sparse/pooled_keys.h"

#define KEY_NORM_EPSILON 1e-6f

struct TokenChoice {
    Preparation preparation; /* takes the rows that each layer's choice goes into */
    IndexerSpec spec;
    uint32_t pool;
    bool made; /* while the network is built: some earlier layer has an indexer */
};

typedef struct {
    KeySelector selector;
    const TokenChoice *choice;
    Indexer indexer;
    Matrix key, gates;    /* the gates weigh the keys of a run, if they are pooled */
    const Norm *key_norm; /* with the centring before it and the bias after, a layer norm */
    Buffer key_bias;
    KvLayer keys;
    PooledKeys pooled; /* in place of `keys` */
} Selector;

static void measure_room(const Preparation *preparation, Scratch *scratch, uint32_t rows) {
    scratch_shared_rows(scratch, rows, ((const TokenChoice *)preparation)->spec.count);
}

static void take_room(const Preparation *preparation, Pass *pass) {
    pass->prepared[preparation->index].rows = scratch_shared_rows(
        &pass->scratch, pass->request.rows, ((const TokenChoice *)preparation)->spec.count);
}

TokenChoice *token_choice_create(NetworkBuilder *builder, const IndexerSpec *spec, uint32_t pool) {
    TokenChoice *choice = builder_allocate(builder, sizeof *choice);
    if (!choice)
        return NULL;
    choice->spec = *spec;
    choice->pool = pool;
    choice->preparation = (Preparation){.begin = take_room, .measure = measure_room};
    builder_add_preparation(builder, &choice->preparation);
    return choice;
}

static void compute_keys(const Selector *selector, Pass *pass, const Operand *input, Buffer keys) {
    Device *device = pass->device;
    device->ops->multiply(device, input, &(Product){.weights = &selector->key, .out = keys}, 1);
    device->ops->sparse->centre(device, keys);
    norm_apply(selector->key_norm, pass, keys, keys);
    device->ops->add(
        device, keys,
        (Buffer){
            .memory = selector->key_bias.memory, .rows = keys.rows, .columns = keys.columns, .stride = 0},
        1);
}

static void store_keys(const Selector *selector, Pass *pass, Buffer keys) {
    Device *device = pass->device;
    rope_apply(selector->indexer.spec.rope, pass, keys, keys.columns);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        KvView view = kv_layer_view(&selector->keys, (KvRoom){0}, sequence);
        Buffer rows = sequence_rows(sequence, keys);
        device->ops->kv_store(device, &view.cache, view.position, rows, rows);
    }
}

static Buffer repeat_choice(const KeySelector *base, Pass *pass, const Operand *input,
                            const Operand *query_input) {
    (void)input;
    (void)query_input;
    return pass->prepared[((const Selector *)base)->choice->preparation.index].rows.here;
}

static Buffer choose_afresh(const KeySelector *base, Pass *pass, const Operand *input,
                            const Operand *query_input) {
    const Selector *selector = (const Selector *)base;
    Buffer keys = scratch_buffer(&pass->scratch, input->values.rows, selector->key.rows);
    const KvLayer *cache = &selector->keys;
    compute_keys(selector, pass, input, keys);
    if (selector->choice->pool) {
        Buffer gates = scratch_buffer(&pass->scratch, keys.rows, keys.columns);
        pass->device->ops->multiply(pass->device, input,
                                    &(Product){.weights = &selector->gates, .out = gates}, 1);
        pooled_keys_add(&selector->pooled, pass, keys, gates);
        cache = &selector->pooled.entries;
    } else {
        store_keys(selector, pass, keys);
    }
    Buffer chosen = repeat_choice(base, pass, input, query_input);
    indexer_choose(&selector->indexer, pass, input, query_input, cache, chosen);
    return chosen;
}

static void measure(const KeySelector *base, Scratch *scratch, uint32_t rows) {
    const Selector *selector = (const Selector *)base;
    if (base->select != choose_afresh)
        return;
    Buffer keys = scratch_buffer(scratch, rows, selector->key.rows);
    if (selector->choice->pool)
        pooled_keys_measure(&selector->pooled, scratch, keys, scratch_buffer(scratch, rows, keys.columns));
    indexer_measure(&selector->indexer, scratch, rows);
}

/* A GGUF may have an indexer's tensors in a layer that shares another's choice. They are not used. */
static void skip_indexer(NetworkBuilder *builder) {
    static const char *const names[] = {"indexer.attn_q_b", "indexer.proj", "indexer.attn_k",
                                        "indexer.k_norm", "indexer.k_norm.bias"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        weights_skip(builder, names[i]);
}

/* Returns whether the current layer has its own indexer. If not, it shares the choice of the last layer that
 * has one. */
static bool layer_has_indexer(NetworkBuilder *builder) {
    /* An MTP head sees other keys than the model's layers, so it cannot share their choice. */
    if (builder_is_in_draft_head(builder))
        return true;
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

static void init_cache(Selector *selector, NetworkBuilder *builder) {
    const TokenChoice *choice = selector->choice;
    KvCache shape = indexer_cache_shape(builder, choice->spec.head_size);
    if (choice->pool == 0) {
        kv_layer_init(&selector->keys, builder, shape, 0);
        return;
    }
    pooled_keys_init(
        &selector->pooled, builder,
        &(PooledKeysSpec){.shape = shape,
                          .ratio = choice->pool,
                          .gated = true,
                          .bias_names = "indexer_compressor_ape|self_attn.indexer.index_kpool_compress_ape"});
    weights_matrix(builder, "indexer_compressor_gate|self_attn.indexer.index_kpool_compress_gate",
                   shape.key_size, choice->spec.width, &selector->gates);
}

const KeySelector *token_choice_selector(NetworkBuilder *builder, TokenChoice *choice) {
    bool has_indexer = layer_has_indexer(builder);
    uint32_t block = max_u64(choice->pool, 1);
    if (!has_indexer && !choice->made)
        builder_fail(builder, STATUS_DAMAGED, "layer %d shares an indexer, but no layer before it has one",
                     builder->layer);
    Selector *selector = builder_allocate(builder, sizeof *selector);
    if (!selector)
        return NULL;
    *selector = (Selector){.selector = {.select = has_indexer ? choose_afresh : repeat_choice,
                                        .measure = measure,
                                        .block = block,
                                        .reach = choice->spec.count * block},
                           .choice = choice};
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    if (!has_indexer) {
        skip_indexer(builder);
        return &selector->selector;
    }
    const IndexerSpec *spec = &choice->spec;
    choice->made = true;
    init_cache(selector, builder);
    indexer_init(&selector->indexer, builder, spec, block);
    /* The streams' self-test also covers the centring of the keys. */
    builder_use_kernel(
        builder, (KernelCheck){.kind = CHECK_STREAMS, .streams = {.streams = 1, .width = spec->head_size}});
    weights_matrix(builder, "indexer.attn_k|self_attn.indexer.wk", spec->head_size, spec->width,
                   &selector->key);
    selector->key_norm =
        norm_create(builder, "indexer.k_norm|self_attn.indexer.k_norm", spec->head_size, KEY_NORM_EPSILON);
    weights_vector(builder, "indexer.k_norm.bias|self_attn.indexer.k_norm.bias", spec->head_size,
                   &selector->key_bias);
    builder_count_attention(builder, selector->indexer.query.rows / block, 0);
    return &selector->selector;
}
