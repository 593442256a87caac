#include "runtime/layers/sparse/head_indexer.h"

#include <string.h>

#include "kernels/sparse.h"
#include "runtime/layers/norm.h"
#include "runtime/layers/sparse/indexer.h"

/* Published configs keep the indexer's settings in this object. */
#define SECTION "sparse_attention_config."

typedef struct {
    KeySelector selector;
    uint32_t heads, head_size;
    uint32_t count; /* of earlier blocks that a head chooses */
    Matrix query, key;
    const Norm *query_norm, *key_norm;
    const Rope *rope;
    KvLayer keys;
} HeadIndexer;

typedef struct {
    Buffer chosen, queries, keys;
} HeadIndexerScratch;

static HeadIndexerScratch take_scratch(const HeadIndexer *indexer, Scratch *scratch, uint32_t rows) {
    HeadIndexerScratch taken;
    taken.chosen = scratch_buffer(scratch, rows, (size_t)indexer->heads * indexer->count);
    taken.queries = scratch_buffer(scratch, rows, indexer->query.rows);
    taken.keys = scratch_buffer(scratch, rows, indexer->key.rows);
    return taken;
}

static void measure(const KeySelector *selector, Scratch *scratch, uint32_t rows) {
    take_scratch((const HeadIndexer *)selector, scratch, rows);
}

static Buffer select_blocks(const KeySelector *selector, Pass *pass, const Operand *input,
                            const Operand *query_input) {
    (void)query_input;
    const HeadIndexer *indexer = (const HeadIndexer *)selector;
    Device *device = pass->device;
    HeadIndexerScratch work = take_scratch(indexer, &pass->scratch, input->values.rows);
    Product products[] = {{.weights = &indexer->query, .out = work.queries},
                          {.weights = &indexer->key, .out = work.keys}};
    device->ops->multiply(device, input, products, COUNT_OF(products));
    pass_add_time(pass, WORK_DENSE);
    norm_apply(indexer->query_norm, pass, work.queries, work.queries);
    norm_apply(indexer->key_norm, pass, work.keys, work.keys);
    rope_apply(indexer->rope, pass, work.queries, indexer->head_size);
    rope_apply(indexer->rope, pass, work.keys, indexer->head_size);

    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        KvView view = kv_layer_view(&indexer->keys, (KvRoom){0}, sequence);
        Buffer keys = sequence_rows(sequence, work.keys);
        device->ops->kv_store(device, &view.cache, view.position, keys, keys);
        KeyScoring scoring = {.keys = &view.cache,
                              .position = sequence->position,
                              .ratio = 1,
                              .queries = sequence_rows(sequence, work.queries),
                              .block = selector->block,
                              .by_head = true};
        device->ops->sparse->choose(device, sequence_rows(sequence, work.chosen), &scoring);
    }
    return buffer_columns(work.chosen, 0, indexer->count);
}

static void refuse_variants(NetworkBuilder *builder) {
    const char *local = SECTION "sparse_local_block|index_local_blocks|attention.indexer.local_blocks";
    if (config_value(builder, local) && config_count_or(builder, local, 0) != 1)
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "an indexer must keep exactly one local block (sparse_local_block or index_local_blocks)");
    config_refuse(builder, SECTION "sparse_init_block");
    if (strcmp(config_text_or(builder, SECTION "sparse_score_type", "max"), "max") != 0)
        config_refuse(builder, SECTION "sparse_score_type");
}

static void read_sizes(NetworkBuilder *builder, HeadIndexer *indexer, const AttentionSpec *attention) {
    indexer->heads =
        config_count(builder, SECTION "sparse_num_index_heads|index_n_heads|attention.indexer.head_count");
    indexer->head_size =
        config_count(builder, SECTION "sparse_index_dim|index_head_dim|attention.indexer.key_length");
    uint32_t block =
        config_count(builder, SECTION "sparse_block_size|index_block_size|attention.indexer.block_size");
    /* The query's own block is one of these. */
    uint32_t blocks =
        config_count(builder, SECTION "sparse_topk_blocks|index_topk_blocks|attention.indexer.top_k");
    if (indexer->heads != attention->kv_heads || indexer->heads > MAX_CHOOSING_HEADS)
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "an indexer with %u heads for %u KV heads is not supported, only one for each of up to %d",
            indexer->heads, attention->kv_heads, MAX_CHOOSING_HEADS);
    if (blocks < 2 || blocks > MAX_CHOSEN / indexer->heads || blocks > MAX_DIMENSION / block)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "an indexer whose %u heads each choose %u blocks of %u tokens is not supported",
                     indexer->heads, blocks, block);
    indexer_check_rotation(builder, indexer->rope, indexer->head_size);
    indexer->count = blocks - 1;
    indexer->selector.block = block;
    indexer->selector.reach = indexer->count * block;
}

const KeySelector *head_indexer_create(NetworkBuilder *builder, const AttentionSpec *attention) {
    HeadIndexer *indexer = builder_allocate(builder, sizeof *indexer);
    if (!indexer)
        return NULL;
    *indexer = (HeadIndexer){.selector = {.select = select_blocks,
                                          .measure = measure,
                                          .keeps_newest_block = true,
                                          .by_head = true},
                             .rope = attention->rope};
    refuse_variants(builder);
    read_sizes(builder, indexer, attention);
    uint32_t size = indexer->head_size;
    kv_layer_init(&indexer->keys, builder, indexer_cache_shape(builder, size), 0);
    weights_matrix(builder, "indexer.q_proj|self_attn.index_q_proj", indexer->heads * size, attention->width,
                   &indexer->query);
    weights_matrix(builder, "indexer.k_proj|self_attn.index_k_proj", size, attention->width, &indexer->key);
    indexer->query_norm = norm_create_mapped(builder, "indexer.q_norm|self_attn.index_q_norm", size,
                                             attention->norm_epsilon, 1, attention->norm_offset);
    indexer->key_norm = norm_create_mapped(builder, "indexer.k_norm|self_attn.index_k_norm", size,
                                           attention->norm_epsilon, 1, attention->norm_offset);
    ChoiceCase choice = {.type = indexer->keys.shape.type,
                         .heads = indexer->heads,
                         .size = size,
                         .ratio = 1,
                         .count = indexer->count,
                         .by_head = true,
                         .block = indexer->selector.block};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_CHOICE, .choice = choice});
    builder_count_attention(builder, indexer->query.rows, 0);
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return &indexer->selector;
}
