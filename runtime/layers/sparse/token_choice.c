#include "runtime/layers/sparse/token_choice.h"

#include "kernels/sparse.h"
#include "runtime/layers/norm.h"

#define KEY_NORM_EPSILON 1e-6f

struct TokenChoice {
    Preparation preparation; /* takes the rows that each layer's choice goes into */
    IndexerSpec spec;
    bool made; /* while the network is built: some earlier layer has an indexer */
};

typedef struct {
    KeySelector selector;
    const TokenChoice *choice;
    Indexer indexer;
    Matrix key;
    const Norm *key_norm; /* with the centring before it and the bias after, a layer norm */
    Buffer key_bias;
    KvLayer keys;
} Selector;

static void measure_room(const Preparation *preparation, Scratch *scratch, uint32_t rows) {
    scratch_shared_rows(scratch, rows, ((const TokenChoice *)preparation)->spec.count);
}

static void take_room(const Preparation *preparation, Pass *pass) {
    pass->prepared[preparation->index].rows = scratch_shared_rows(
        &pass->scratch, pass->request.rows, ((const TokenChoice *)preparation)->spec.count);
}

TokenChoice *token_choice_create(NetworkBuilder *builder, const IndexerSpec *spec) {
    TokenChoice *choice = builder_allocate(builder, sizeof *choice);
    if (!choice)
        return NULL;
    choice->spec = *spec;
    choice->preparation = (Preparation){.begin = take_room, .measure = measure_room};
    builder_add_preparation(builder, &choice->preparation);
    return choice;
}

static void store_keys(const Selector *selector, Pass *pass, const Operand *input, Buffer keys) {
    Device *device = pass->device;
    device->ops->multiply(device, input, &(Product){.weights = &selector->key, .out = keys}, 1);
    device->ops->sparse->centre(device, keys);
    norm_apply(selector->key_norm, pass, keys, keys);
    device->ops->add(
        device, keys,
        (Buffer){
            .memory = selector->key_bias.memory, .rows = keys.rows, .columns = keys.columns, .stride = 0},
        1);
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
    store_keys(selector, pass, input, scratch_buffer(&pass->scratch, input->values.rows, selector->key.rows));
    Buffer chosen = repeat_choice(base, pass, input, query_input);
    indexer_choose(&selector->indexer, pass, input, query_input, &selector->keys, chosen);
    return chosen;
}

static void measure(const KeySelector *base, Scratch *scratch, uint32_t rows) {
    const Selector *selector = (const Selector *)base;
    if (base->select != choose_afresh)
        return;
    scratch_buffer(scratch, rows, selector->key.rows);
    indexer_measure(&selector->indexer, scratch, rows);
}

/* A GGUF may have an indexer's tensors in a layer that shares another's choice. They are not used. */
static void skip_indexer(NetworkBuilder *builder) {
    static const char *const names[] = {"indexer.attn_q_b", "indexer.proj", "indexer.attn_k",
                                        "indexer.k_norm", "indexer.k_norm.bias"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        weights_skip(builder, names[i]);
}

const KeySelector *token_choice_selector(NetworkBuilder *builder, TokenChoice *choice, bool has_indexer) {
    if (!has_indexer && !choice->made)
        builder_fail(builder, STATUS_DAMAGED, "layer %d shares an indexer, but no layer before it has one",
                     builder->layer);
    Selector *selector = builder_allocate(builder, sizeof *selector);
    if (!selector)
        return NULL;
    *selector = (Selector){.selector = {.select = has_indexer ? choose_afresh : repeat_choice,
                                        .measure = measure,
                                        .block = 1,
                                        .reach = choice->spec.count},
                           .choice = choice};
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    if (!has_indexer) {
        skip_indexer(builder);
        return &selector->selector;
    }
    const IndexerSpec *spec = &choice->spec;
    choice->made = true;
    kv_layer_init(&selector->keys, builder, indexer_cache_shape(builder, spec->head_size), 0);
    indexer_init(&selector->indexer, builder, spec, 1);
    /* The streams' self-test also covers the centring of the keys. */
    builder_use_kernel(
        builder, (KernelCheck){.kind = CHECK_STREAMS, .streams = {.streams = 1, .width = spec->head_size}});
    weights_matrix(builder, "indexer.attn_k|self_attn.indexer.wk", spec->head_size, spec->width,
                   &selector->key);
    selector->key_norm =
        norm_create(builder, "indexer.k_norm|self_attn.indexer.k_norm", spec->head_size, KEY_NORM_EPSILON);
    weights_vector(builder, "indexer.k_norm.bias|self_attn.indexer.k_norm.bias", spec->head_size,
                   &selector->key_bias);
    builder_count_attention(builder, selector->indexer.query.rows, 0);
    return &selector->selector;
}
