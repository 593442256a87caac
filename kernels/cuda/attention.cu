/* Prepares attention, ordinary or sparse, for its kernel. */
#include "kernels/cuda/attention.cuh"

/* Fills in the kernel's sets for the tokens from number `first` on, with the pages that they can reach. */
static void describe_sets(Cuda *cuda, Attention *attention, const SparseSpan *span, uint32_t first) {
    uint32_t tokens = attention->queries.rows;
    attention->run_rows = tokens * attention->group;
    for (uint32_t i = 0; i < span->set_count; i++) {
        const KeySet *set = &span->sets[i];
        Entries *entries = &attention->sets[i];
        *entries = {set->ratio,  set->window, set->block, set->dropped, {}, {}, set->keeps_newest_block,
                    set->by_head};
        if (set->chosen.memory)
            entries->chosen = rows_of(cuda, buffer_rows(set->chosen, first, tokens));
        uint32_t last = attention->position + tokens - 1;
        bool chooses = entries->visible_at(last).chosen_count > 0;
        entries->pages =
            cuda_kv_pages(cuda, set->cache, chooses ? 0 : entries->visible_at(attention->position).first,
                          visible_entries(last, set->ratio) - set->dropped);
        if (chooses)
            attention->run_rows = attention->group;
    }
}

/* Runs attention for `tokens` tokens from `first` on. With `copied`, their queries are first copied to the
 * second half of the scratch, and rotated there if the cache is. */
static void attend_to_some(Cuda *cuda, Buffer out, Buffer queries, const SparseSpan *span,
                           const RelativeBias *relative, uint32_t first, uint32_t tokens, bool copied) {
    const KvCache *cache = span->sets[0].cache;
    queries = buffer_rows(queries, first, tokens);
    Attention attention = {};
    attention.first = cuda_first_page(cuda, cache);
    attention.first_queries = rows_of(cuda, queries);
    if (copied) {
        Buffer copy = {(DeviceMemory *)(cuda->scratch + cuda->scratch_bytes / 2), tokens, queries.columns,
                       queries.columns};
        if (kv_is_rotated(cache->type))
            cuda_rotate_queries(cuda, rows_of(cuda, copy), rows_of(cuda, queries), cache);
        else
            cuda->device_ops.copy(&cuda->gpu.device, copy, queries);
        queries = copy;
    }
    attention.out = rows_of(cuda, buffer_rows(out, first, tokens));
    attention.queries = rows_of(cuda, queries);
    attention.layout = cuda_kv_layout(cache);
    attention.position = span->position + first;
    attention.group = queries.columns / cache->key_size / cache->heads;
    attention.set_count = span->set_count;
    attention.scale = span->scale;
    attention.sinks.values = in_vram<float>(cuda, sinks_of_tokens(span->sinks, first, tokens).memory);
    attention.sinks.stride = span->sinks.rows > 1 ? span->sinks.stride : 0;
    if (relative && relative->features.memory) {
        attention.relative_features = rows_of(cuda, buffer_rows(relative->features, first, tokens));
        attention.relative_table = rows_of(cuda, relative->table);
    }
    attention.codebooks = cuda->codebooks;
    describe_sets(cuda, &attention, span, first);
    cuda_run_attention(cuda, attention);
    if (kv_is_rotated(cache->type))
        cuda_unrotate_values(cuda, attention.out, cache->value_size);
}

/* `relative` may be NULL. */
static void attend_to_sets(Cuda *cuda, Buffer out, Buffer queries, const SparseSpan *span,
                           const RelativeBias *relative) {
    /* In place, one block would overwrite queries that another still needs. */
    bool copied = kv_is_rotated(span->sets[0].cache->type) || out.memory == queries.memory;
    size_t batch = copied ? cuda->scratch_bytes / 2 / (queries.columns * sizeof(float)) : queries.rows;
    if (batch == 0 && queries.rows > 0)
        return cuda_fail(cuda, "queries of %u values do not fit in the working memory", queries.columns);
    for (size_t first = 0; first < queries.rows; first += batch)
        attend_to_some(cuda, out, queries, span, relative, first, min_u64(queries.rows - first, batch),
                       copied);
}

static void attend_sparsely(Device *device, Buffer out, Buffer queries, const SparseSpan *span) {
    attend_to_sets(cuda_of(device), out, queries, span, NULL);
}

static void attend(Device *device, Buffer out, Buffer queries, const KvCache *cache, AttentionSpan span) {
    SparseSpan sparse = {
        span.position, span.scale, span.sinks, {{cache, 1, span.window, {}, 1, 0, false, false}}, 1};
    attend_to_sets(cuda_of(device), out, queries, &sparse, &span.relative);
}

void cuda_fill_attention(DeviceOps *ops, SparseOps *sparse) {
    ops->attend = attend;
    sparse->attend = attend_sparsely;
}
