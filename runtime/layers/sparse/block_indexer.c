#include "runtime/layers/sparse/block_indexer.h"

#include "kernels/sparse.h"
#include "runtime/layers/sparse/indexer.h"
#include "runtime/layers/sparse/pooled_keys.h"

typedef struct {
    KeySelector selector;
    uint32_t heads, head_size;
    uint32_t count; /* of blocks that a token chooses */
    Matrix query;   /* if `key` has no rows, the key's rows are stored after the query's here */
    Matrix key;
    const Norm *query_norm;
    const Rope *rope;
    PooledKeys keys;
} BlockIndexer;

static void project(const BlockIndexer *indexer, Pass *pass, const Operand *input, Buffer queries,
                    Buffer keys) {
    Matrix query = matrix_rows(&indexer->query, 0, queries.columns);
    Matrix key =
        indexer->key.rows ? indexer->key : matrix_rows(&indexer->query, queries.columns, keys.columns);
    Product products[] = {{.weights = &query, .out = queries}, {.weights = &key, .out = keys}};
    pass->device->ops->multiply(pass->device, input, products, COUNT_OF(products));
    norm_apply(indexer->query_norm, pass, queries, queries);
    rope_apply(indexer->rope, pass, queries, indexer->head_size);
    pass_add_time(pass, WORK_DENSE);
}

typedef struct {
    Buffer chosen, queries, keys;
} BlockIndexerScratch;

static BlockIndexerScratch take_scratch(const BlockIndexer *indexer, Scratch *scratch, uint32_t rows) {
    BlockIndexerScratch taken;
    taken.chosen = scratch_buffer(scratch, rows, indexer->count);
    taken.queries = scratch_buffer(scratch, rows, (size_t)indexer->heads * indexer->head_size);
    taken.keys = scratch_buffer(scratch, rows, indexer->head_size);
    return taken;
}

static void measure(const KeySelector *selector, Scratch *scratch, uint32_t rows) {
    const BlockIndexer *indexer = (const BlockIndexer *)selector;
    pooled_keys_measure(&indexer->keys, scratch, take_scratch(indexer, scratch, rows).keys, (Buffer){0});
}

static Buffer select_blocks(const KeySelector *selector, Pass *pass, const Operand *input,
                            const Operand *query_input) {
    (void)query_input;
    const BlockIndexer *indexer = (const BlockIndexer *)selector;
    BlockIndexerScratch work = take_scratch(indexer, &pass->scratch, input->values.rows);
    project(indexer, pass, input, work.queries, work.keys);
    pooled_keys_add(&indexer->keys, pass, work.keys, (Buffer){0});
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        KvView view = kv_layer_view(&indexer->keys.entries, (KvRoom){0}, sequence);
        KeyScoring scoring = {.keys = &view.cache,
                              .position = sequence->position,
                              .ratio = selector->block,
                              .queries = sequence_rows(sequence, work.queries)};
        pass->device->ops->sparse->choose(pass->device, sequence_rows(sequence, work.chosen), &scoring);
    }
    return work.chosen;
}

static void read_sizes(NetworkBuilder *builder, BlockIndexer *indexer) {
    indexer->heads = config_count(builder, "indexer_n_heads|attention.indexer.head_count");
    indexer->head_size = config_count(builder, "indexer_head_dim|attention.indexer.key_length");
    uint32_t budget = config_count(builder, "indexer_budget|attention.indexer.top_k");
    indexer->count = budget / indexer->selector.block;
    indexer->selector.reach = budget;
    if (config_count_or(builder, "indexer_kv_heads", 1) != 1)
        config_refuse(builder, "indexer_kv_heads");
    if (indexer->count == 0 || indexer->count > MAX_CHOSEN || indexer->heads > MAX_HEADS)
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "an indexer that chooses %u blocks (indexer_budget) with %u heads is not supported, only 1 to "
            "%d with up to %d",
            indexer->count, indexer->heads, MAX_CHOSEN, MAX_HEADS);
    indexer_check_rotation(builder, indexer->rope, indexer->head_size);
}

const KeySelector *block_indexer_create(NetworkBuilder *builder, const AttentionSpec *attention,
                                        uint32_t block, const Rope *block_rope) {
    BlockIndexer *indexer = builder_allocate(builder, sizeof *indexer);
    if (!indexer)
        return NULL;
    *indexer = (BlockIndexer){.selector = {.select = select_blocks, .measure = measure, .block = block},
                              .rope = attention->rope};
    read_sizes(builder, indexer);
    uint32_t size = indexer->head_size;
    uint32_t key_rows = builder_reads_gguf(builder) ? 0 : size;
    weights_matrix(builder, "indexer.q_proj|self_attn.indexer.index_qk_proj",
                   indexer->heads * size + key_rows, attention->width, &indexer->query);
    if (key_rows == 0)
        weights_matrix(builder, "indexer.k_proj", size, attention->width, &indexer->key);
    indexer->query_norm = norm_create_mapped(builder, "indexer.q_norm|self_attn.indexer.q_layernorm", size,
                                             attention->norm_epsilon, 1, attention->norm_offset);
    const Norm *key_norm = norm_create_mapped(builder, "indexer.k_norm|self_attn.indexer.k_layernorm", size,
                                              attention->norm_epsilon, 1, attention->norm_offset);
    pooled_keys_init(&indexer->keys, builder,
                     &(PooledKeysSpec){.shape = indexer_cache_shape(builder, size),
                                       .ratio = block,
                                       .norm = key_norm,
                                       .rope = block_rope});
    ChoiceCase choice = {.type = indexer->keys.spec.shape.type,
                         .heads = indexer->heads,
                         .size = size,
                         .ratio = block,
                         .count = indexer->count};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_CHOICE, .choice = choice});
    builder_count_attention(builder, indexer->heads * size / block, 0);
    return &indexer->selector;
}
