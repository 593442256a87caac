#include "runtime/layers/sparse/block_indexer.h"

#include "kernels/sparse.h"
#include "runtime/layers/sparse/indexer.h"
#include "runtime/layers/sparse/pooled_keys.h"

typedef struct {
    KeySelector selector;
    uint32_t heads, head_size;
    uint32_t count; /* of blocks that a token chooses */
    Matrix query;   /* where `key` has no rows, they follow these */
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

static Status select_blocks(const KeySelector *selector, Pass *pass, const Operand *input,
                            const Operand *query_input, Buffer *chosen) {
    (void)query_input;
    const BlockIndexer *indexer = (const BlockIndexer *)selector;
    uint32_t tokens = input->values.rows;
    *chosen = pass_buffer(pass, tokens, indexer->count);
    Buffer queries = pass_buffer(pass, tokens, (size_t)indexer->heads * indexer->head_size);
    Buffer keys = pass_buffer(pass, tokens, indexer->head_size);
    if (!pass_is_measuring(pass))
        project(indexer, pass, input, queries, keys);
    pooled_keys_add(&indexer->keys, pass, keys, (Buffer){0});
    for (uint32_t i = 0; !pass_is_measuring(pass) && i < pass->sequence_count; i++) {
        const Sequence *sequence = &pass->sequences[i];
        KvView view = kv_layer_view(&indexer->keys.entries, (KvRoom){0}, sequence);
        pass->device->ops->sparse->choose(pass->device,
                                          buffer_rows(*chosen, sequence->first_row, sequence->rows),
                                          buffer_rows(queries, sequence->first_row, sequence->rows),
                                          (Buffer){0}, &view.cache, sequence->position, selector->block);
    }
    return STATUS_OK;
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
    if (indexer->head_size < rope_width(indexer->rope))
        builder_fail(builder, STATUS_DAMAGED, "it rotates %u values of indexer heads that have %u",
                     rope_width(indexer->rope), indexer->head_size);
}

const KeySelector *block_indexer_create(NetworkBuilder *builder, const AttentionSpec *attention,
                                        uint32_t block, const Rope *block_rope) {
    BlockIndexer *indexer = builder_allocate(builder, sizeof *indexer);
    if (!indexer)
        return NULL;
    *indexer = (BlockIndexer){{select_blocks, .block = block}, .rope = attention->rope};
    read_sizes(builder, indexer);
    uint32_t size = indexer->head_size, key_rows = builder_reads_gguf(builder) ? 0 : size;
    weights_matrix(builder, "indexer.q_proj|self_attn.indexer.index_qk_proj",
                   indexer->heads * size + key_rows, attention->width, &indexer->query);
    if (key_rows == 0)
        weights_matrix(builder, "indexer.k_proj", size, attention->width, &indexer->key);
    indexer->query_norm = norm_create_mapped(builder, "indexer.q_norm|self_attn.indexer.q_layernorm", size,
                                             attention->norm_epsilon, 1, attention->norm_offset);
    const Norm *key_norm = norm_create_mapped(builder, "indexer.k_norm|self_attn.indexer.k_layernorm", size,
                                              attention->norm_epsilon, 1, attention->norm_offset);
    pooled_keys_init(
        &indexer->keys, builder,
        &(PooledKeysSpec){indexer_cache_shape(builder, size), block, .norm = key_norm, .rope = block_rope});
    ChoiceCase choice = {.type = indexer->keys.spec.shape.type,
                         .heads = indexer->heads,
                         .size = size,
                         .ratio = block,
                         .count = indexer->count};
    builder_use_kernel(builder, (KernelCheck){CHECK_CHOICE, .choice = choice});
    builder_count_attention(builder, indexer->heads * size / block, 0);
    return &indexer->selector;
}
