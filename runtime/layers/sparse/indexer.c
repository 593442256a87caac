#include "runtime/layers/sparse/indexer.h"

#include "kernels/sparse.h"

void indexer_check_rotation(NetworkBuilder *builder, const Rope *rope, uint32_t head_size) {
    if (head_size < rope_width(rope))
        builder_fail(builder, STATUS_DAMAGED, "it rotates %u values of indexer heads that have %u",
                     rope_width(rope), head_size);
}

IndexerSpec indexer_read(NetworkBuilder *builder, uint32_t width, uint32_t query_rank, const Rope *rope,
                         uint32_t cost) {
    IndexerSpec spec = {.width = width, .query_rank = query_rank, .rope = rope};
    spec.heads = config_count(builder, "index_n_heads|attention.indexer.head_count");
    spec.head_size = config_count(builder, "index_head_dim|attention.indexer.key_length");
    uint32_t budget = config_count(builder, "index_topk|attention.indexer.top_k");
    spec.count = budget / cost;
    if (budget % cost != 0)
        builder_fail(builder, STATUS_DAMAGED, "its index_topk, %u, is no multiple of its pools of %u tokens",
                     budget, cost);
    if (spec.count > MAX_CHOSEN || spec.heads > MAX_HEADS)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "an indexer with index_topk %u and %u heads is beyond the limits, %llu and %d", budget,
                     spec.heads, (unsigned long long)MAX_CHOSEN * cost, MAX_HEADS);
    indexer_check_rotation(builder, rope, spec.head_size);
    if (query_rank == 0)
        builder_fail(builder, STATUS_DAMAGED, "its indexer needs a q_lora_rank");
    return spec;
}

KvCache indexer_cache_shape(const NetworkBuilder *builder, uint32_t head_size) {
    return (KvCache){.type = builder->kv_type == KV_F32 ? KV_F32 : KV_F16,
                     .heads = 1,
                     .key_size = head_size,
                     .value_size = head_size,
                     .latent = true};
}

/* The layer that picks the candidates may itself choose any entry. But the best n entries lie in the best n
 * blocks, so with enough candidates it too need look no further. */
static bool keeps_to_candidates(const IndexerSpec *spec) {
    return spec->picks_candidates ? spec->candidates >= spec->count : spec->candidates > 0;
}

static void use_kernels(NetworkBuilder *builder, const IndexerSpec *spec, uint32_t ratio) {
    ChoiceCase entries = {.type = indexer_cache_shape(builder, spec->head_size).type,
                          .heads = spec->heads,
                          .size = spec->head_size,
                          .ratio = ratio,
                          .count = spec->count,
                          .weighted = true};
    if (spec->picks_candidates) {
        ChoiceCase blocks = entries;
        blocks.count = spec->candidates;
        blocks.block = spec->candidate_block;
        builder_use_kernel(builder, (KernelCheck){.kind = CHECK_CHOICE, .choice = blocks});
    }
    if (keeps_to_candidates(spec)) {
        entries.candidates = spec->candidates;
        entries.candidate_block = spec->candidate_block;
    }
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_CHOICE, .choice = entries});
}

void indexer_init(Indexer *indexer, NetworkBuilder *builder, const IndexerSpec *spec, uint32_t ratio) {
    indexer->spec = *spec;
    use_kernels(builder, spec, ratio);
    weights_matrix(builder, "indexer.attn_q_b|self_attn.indexer.wq_b|attn.indexer.wq_b",
                   spec->heads * spec->head_size, spec->query_rank, &indexer->query);
    weights_matrix(builder, "indexer.proj|self_attn.indexer.weights_proj|attn.indexer.weights_proj",
                   spec->heads, spec->width, &indexer->head_weights);
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
}

/* Returns whether any token sees more than `count` entries. If none does, all entries are attended to. */
static bool any_token_chooses(const Pass *pass, uint32_t ratio, uint32_t count) {
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        if (visible_entries(sequence->position + sequence->rows - 1, ratio) > count)
            return true;
    }
    return false;
}

/* Nothing else takes scratch while these are in use, so they are given back at once. */
static void borrow_scratch(const Indexer *indexer, Scratch *scratch, uint32_t rows, Buffer *queries,
                           Buffer *weights) {
    ScratchSize mark = scratch_mark(scratch);
    *queries = scratch_buffer(scratch, rows, indexer->query.rows);
    *weights = scratch_buffer(scratch, rows, indexer->spec.heads);
    scratch_release(scratch, mark);
}

void indexer_measure(const Indexer *indexer, Scratch *scratch, uint32_t rows) {
    Buffer queries;
    Buffer weights;
    borrow_scratch(indexer, scratch, rows, &queries, &weights);
}

static void choose_in_sequence(const IndexerSpec *spec, Device *device, KeyScoring scoring, Buffer chosen) {
    Buffer candidates = buffer_columns(chosen, spec->count, spec->candidates);
    if (spec->picks_candidates) {
        KeyScoring blocks = scoring;
        blocks.block = spec->candidate_block;
        device->ops->sparse->choose(device, candidates, &blocks);
    }
    if (keeps_to_candidates(spec)) {
        scoring.candidates = candidates;
        scoring.candidate_block = spec->candidate_block;
    }
    device->ops->sparse->choose(device, buffer_columns(chosen, 0, spec->count), &scoring);
}

/* The reference also scales the scores by a positive constant, which changes no choice. */
void indexer_choose(const Indexer *indexer, Pass *pass, const Operand *input, const Operand *query_input,
                    const KvLayer *keys, Buffer chosen) {
    const IndexerSpec *spec = &indexer->spec;
    if (!any_token_chooses(pass, keys->ratio, spec->count))
        return;
    Buffer queries;
    Buffer weights;
    borrow_scratch(indexer, &pass->scratch, chosen.rows, &queries, &weights);

    Device *device = pass->device;
    device->ops->multiply(device, query_input, &(Product){.weights = &indexer->query, .out = queries}, 1);
    device->ops->multiply(device, input, &(Product){.weights = &indexer->head_weights, .out = weights}, 1);
    pass_add_time(pass, WORK_DENSE);
    if (spec->rope)
        rope_apply(spec->rope, pass,
                   buffer_columns(queries, spec->rope_start, queries.columns - spec->rope_start),
                   spec->head_size);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        KvView view = kv_layer_view(keys, (KvRoom){0}, sequence);
        KeyScoring scoring = {.keys = &view.cache,
                              .position = sequence->position,
                              .ratio = keys->ratio,
                              .queries = sequence_rows(sequence, queries),
                              .weights = sequence_rows(sequence, weights)};
        choose_in_sequence(spec, device, scoring, sequence_rows(sequence, chosen));
    }
    pass_add_time(pass, WORK_ATTENTION);
}
