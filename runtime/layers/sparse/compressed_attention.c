#include "runtime/layers/sparse/compressed_attention.h"

#include <math.h>

#include "kernels/sparse.h"
#include "runtime/layers/sparse/pooled_keys.h"

/* Tokens go through the heads in blocks, to bound the scratch: the heads take 128 KiB a token or more. */
enum { BLOCK_TOKENS = 256 };

typedef struct {
    const char *values, *gates, *bias, *norm;
} CompressorNames;

typedef struct {
    Matrix values, gates;
    PooledKeys pooled;
} Compressor;

/* A layer's own entries, and at INDEXED_RATIO its own indexer. */
typedef struct {
    EntrySource source;
    Compressor compressor, index_compressor;
    Indexer indexer;
} OwnEntries;

typedef struct {
    KvLayer recent;
    CompressedSpec spec;
    Matrix query_down, query, key, groups, output;
    const Norm *query_norm, *head_norm, *key_norm;
    Buffer sinks;
    const EntrySource *source; /* or NULL */
} CompressedAttention;

/* `heads`, `group` and `grouped` hold one block of tokens. The others hold the whole pass. */
typedef struct {
    Operand input, query_latents;
    Buffer keys, chosen;
    KvRoom room;
    KvView view; /* the window of the sequence that is being attended to */
    Buffer heads;
    Operand group, grouped;
} CompressedScratch;

static Buffer rotated_part(const CompressedSpec *spec, Buffer heads) {
    uint32_t start = spec->head_size - rope_width(spec->rope);
    return buffer_columns(heads, start, heads.columns - start);
}

static void take_projections(const Compressor *compressor, Scratch *scratch, uint32_t rows,
                             Product products[2]) {
    products[0] = (Product){.weights = &compressor->values,
                            .out = scratch_buffer(scratch, rows, compressor->values.rows)};
    products[1] = (Product){.weights = &compressor->gates,
                            .out = scratch_buffer(scratch, rows, compressor->gates.rows)};
}

static void measure_compressor(const Compressor *compressor, Scratch *scratch, uint32_t rows) {
    ScratchSize mark = scratch_mark(scratch);
    Product products[2];
    take_projections(compressor, scratch, rows, products);
    pooled_keys_measure(&compressor->pooled, scratch, products[0].out, products[1].out);
    scratch_release(scratch, mark);
}

static void compress(const Compressor *compressor, Pass *pass, const Operand *input) {
    ScratchSize mark = scratch_mark(&pass->scratch);
    Product products[2];
    take_projections(compressor, &pass->scratch, input->values.rows, products);
    pass->device->ops->multiply(pass->device, input, products, COUNT_OF(products));
    pooled_keys_add(&compressor->pooled, pass, products[0].out, products[1].out);
    scratch_release(&pass->scratch, mark);
}

static void measure_own_entries(const EntrySource *source, Scratch *scratch, uint32_t rows) {
    const OwnEntries *own = (const OwnEntries *)source;
    scratch_buffer(scratch, rows, source->chosen);
    measure_compressor(&own->compressor, scratch, rows);
    if (source->chosen == 0)
        return;
    measure_compressor(&own->index_compressor, scratch, rows);
    indexer_measure(&own->indexer, scratch, rows);
}

static Buffer update_own_entries(const EntrySource *source, Pass *pass, const Operand *input,
                                 const Operand *query_latents) {
    const OwnEntries *own = (const OwnEntries *)source;
    Buffer chosen = scratch_buffer(&pass->scratch, input->values.rows, source->chosen);
    compress(&own->compressor, pass, input);
    if (source->chosen == 0)
        return (Buffer){0};
    compress(&own->index_compressor, pass, input);
    indexer_choose(&own->indexer, pass, input, query_latents, &own->index_compressor.pooled.entries, chosen);
    return chosen;
}

static void project(const CompressedAttention *attention, Pass *pass, const CompressedScratch *work) {
    Buffer latents = work->query_latents.values;
    Buffer keys = work->keys;
    Product products[] = {{.weights = &attention->query_down, .out = latents},
                          {.weights = &attention->key, .out = keys}};
    pass->device->ops->multiply(pass->device, &work->input, products, COUNT_OF(products));
    norm_apply(attention->query_norm, pass, latents, latents);
    norm_apply(attention->key_norm, pass, keys, keys);
    rope_apply(attention->spec.rope, pass, rotated_part(&attention->spec, keys), keys.columns);
}

/* Turns the queries in `heads` into outputs. They are the sequence's, from the pass's row `first` on. */
static void attend(const CompressedAttention *attention, Pass *pass, CompressedScratch *work,
                   const Sequence *sequence, uint32_t first, Buffer heads) {
    const CompressedSpec *spec = &attention->spec;
    Device *device = pass->device;
    KvView *view = &work->view;
    if (first == sequence->first_row) {
        Buffer keys = buffer_rows(work->keys, first, sequence->rows);
        *view = kv_layer_view(&attention->recent, work->room, sequence);
        device->ops->kv_store(device, &view->cache, view->position, keys, keys);
    }
    SparseSpan span = {.position = sequence->position + first - sequence->first_row,
                       .scale = 1 / sqrtf((float)spec->head_size),
                       .sinks = attention->sinks,
                       .sets = {{.cache = &view->cache,
                                 .ratio = 1,
                                 .window = spec->window,
                                 .dropped = sequence->position - view->position}},
                       .set_count = 1};
    KvView entries;
    if (attention->source) {
        entries = kv_layer_view(attention->source->entries, (KvRoom){0}, sequence);
        Buffer chosen = buffer_rows(work->chosen, first, heads.rows);
        span.sets[span.set_count++] =
            (KeySet){.cache = &entries.cache, .ratio = spec->ratio, .chosen = chosen, .block = 1};
    }
    device->ops->sparse->attend(device, heads, heads, &span);
}

static void project_output(const CompressedAttention *attention, Pass *pass, const CompressedScratch *work,
                           Buffer heads, Buffer out) {
    Device *device = pass->device;
    uint32_t rank = attention->spec.group_rank;
    uint32_t columns = attention->groups.columns;
    Buffer grouped = buffer_rows(work->grouped.values, 0, heads.rows);
    for (size_t group = 0; group < attention->spec.groups; group++) {
        Operand input = {buffer_columns(heads, group * columns, columns), work->group.workspace};
        Matrix weights = matrix_rows(&attention->groups, group * rank, rank);
        device->ops->reset_operand(device, &input);
        device->ops->multiply(
            device, &input,
            &(Product){.weights = &weights, .out = buffer_columns(grouped, group * rank, rank)}, 1);
    }
    device->ops->reset_operand(device, &work->grouped);
    device->ops->multiply(device, &work->grouped, &(Product){.weights = &attention->output, .out = out}, 1);
}

/* `out` holds the block's rows, which start at the pass's row `first`. */
static void run_block(const CompressedAttention *attention, Pass *pass, CompressedScratch *work,
                      uint32_t first, Buffer out) {
    const CompressedSpec *spec = &attention->spec;
    Buffer heads = buffer_rows(work->heads, 0, out.rows);
    pass->device->ops->multiply(pass->device, &work->query_latents,
                                &(Product){.weights = &attention->query, .first_row = first, .out = heads},
                                1);
    pass_add_time(pass, WORK_DENSE);
    if (attention->head_norm)
        norm_apply(attention->head_norm, pass, heads, heads);
    rope_apply_from(spec->rope, pass, rotated_part(spec, heads), spec->head_size, first);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        RowRange rows = sequence_rows_within(sequence, (RowRange){first, heads.rows});
        if (rows.count > 0)
            attend(attention, pass, work, sequence, rows.first,
                   buffer_rows(heads, rows.first - first, rows.count));
    }
    /* Values were rotated with their keys. This leaves each turned by its distance from the query. */
    rope_apply_from(spec->inverse_rope, pass, rotated_part(spec, heads), spec->head_size, first);
    pass_add_time(pass, WORK_ATTENTION);
    project_output(attention, pass, work, heads, out);
    pass_add_time(pass, WORK_DENSE);
}

static CompressedScratch take_pass_scratch(const CompressedSpec *spec, Scratch *scratch, Buffer in) {
    CompressedScratch taken = {.input = scratch_operand(scratch, in)};
    taken.query_latents = scratch_new_operand(scratch, in.rows, spec->query_rank);
    taken.keys = scratch_buffer(scratch, in.rows, spec->head_size);
    return taken;
}

/* This comes after the compressors and the indexer, and reuses their scratch. */
static void take_block_scratch(const CompressedAttention *attention, Scratch *scratch,
                               CompressedScratch *work) {
    uint32_t block = min_u64(work->keys.rows, BLOCK_TOKENS);
    work->room = kv_layer_room(&attention->recent, scratch, work->keys.rows);
    work->heads = scratch_buffer(scratch, block, attention->query.rows);
    work->group = scratch_operand(scratch, buffer_columns(work->heads, 0, attention->groups.columns));
    work->grouped = scratch_new_operand(scratch, block, attention->groups.rows);
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    const CompressedAttention *attention = (const CompressedAttention *)layer;
    CompressedScratch work = take_pass_scratch(&attention->spec, scratch, in);
    if (attention->source)
        attention->source->measure(attention->source, scratch, in.rows);
    take_block_scratch(attention, scratch, &work);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const CompressedAttention *attention = (const CompressedAttention *)layer;
    const CompressedSpec *spec = &attention->spec;
    CompressedScratch work = take_pass_scratch(spec, &pass->scratch, in);
    project(attention, pass, &work);
    if (attention->source)
        work.chosen = attention->source->update(attention->source, pass, &work.input, &work.query_latents);

    take_block_scratch(attention, &pass->scratch, &work);
    for (uint32_t first = 0; first < in.rows; first += BLOCK_TOKENS) {
        TRY(pass_check(pass));
        run_block(attention, pass, &work, first,
                  buffer_rows(out, first, min_u64(BLOCK_TOKENS, in.rows - first)));
    }
    return STATUS_OK;
}

static void init_compressor(Compressor *compressor, NetworkBuilder *builder, const CompressedSpec *spec,
                            const CompressorNames *names, KvCache shape) {
    bool overlaps = spec->ratio == INDEXED_RATIO;
    uint32_t size = shape.key_size;
    uint32_t width = overlaps ? 2 * size : size;
    const Norm *norm = norm_create(builder, names->norm, size, spec->norm_epsilon);
    pooled_keys_init(&compressor->pooled, builder,
                     &(PooledKeysSpec){.shape = shape,
                                       .ratio = spec->ratio,
                                       .overlaps = overlaps,
                                       .norm = norm,
                                       .rope = spec->lagging_rope,
                                       .rope_start = size - rope_width(spec->rope),
                                       .gated = true,
                                       .bias_names = names->bias});
    weights_matrix(builder, names->values, width, spec->width, &compressor->values);
    weights_matrix(builder, names->gates, width, spec->width, &compressor->gates);
}

static const EntrySource *create_own_entries(NetworkBuilder *builder, const CompressedSpec *spec) {
    static const CompressorNames names = {.values = "attn_compressor_kv|attn.compressor.wkv",
                                          .gates = "attn_compressor_gate|attn.compressor.wgate",
                                          .bias = "attn_compressor_ape|attn.compressor.ape",
                                          .norm = "attn_compressor_norm|attn.compressor.norm"};
    static const CompressorNames index_names = {
        .values = "indexer_compressor_kv|attn.indexer.compressor.wkv",
        .gates = "indexer_compressor_gate|attn.indexer.compressor.wgate",
        .bias = "indexer_compressor_ape|attn.indexer.compressor.ape",
        .norm = "indexer_compressor_norm|attn.indexer.compressor.norm"};
    OwnEntries *own = builder_allocate(builder, sizeof *own);
    if (!own)
        return NULL;
    own->source = (EntrySource){.update = update_own_entries,
                                .measure = measure_own_entries,
                                .entries = &own->compressor.pooled.entries};
    init_compressor(&own->compressor, builder, spec, &names, compressed_cache_shape(builder, spec));
    if (spec->ratio != INDEXED_RATIO)
        return &own->source;
    own->source.chosen = spec->indexer.count;
    init_compressor(&own->index_compressor, builder, spec, &index_names,
                    indexer_cache_shape(builder, spec->indexer.head_size));
    indexer_init(&own->indexer, builder, &spec->indexer, spec->ratio);
    builder_count_attention(builder, own->indexer.query.rows / spec->ratio, 0);
    return &own->source;
}

static void use_sparse_attention(const CompressedAttention *attention, NetworkBuilder *builder) {
    const CompressedSpec *spec = &attention->spec;
    SparseCase sparse = {.shape = attention->recent.shape,
                         .group = spec->heads,
                         .in_place = true,
                         .sets = {{.ratio = 1, .window = spec->window}, {.ratio = spec->ratio, .block = 1}}};
    if (attention->source)
        sparse.sets[1].chosen.columns = attention->source->chosen;
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_SPARSE_ATTENTION, .sparse = sparse});
}

KvCache compressed_cache_shape(const NetworkBuilder *builder, const CompressedSpec *spec) {
    return (KvCache){.type = builder->kv_type,
                     .heads = 1,
                     .key_size = spec->head_size,
                     .value_size = spec->head_size,
                     .latent = true,
                     .scattered = true};
}

const Layer *compressed_attention_create(NetworkBuilder *builder, const CompressedSpec *spec,
                                         const EntrySource *source) {
    uint64_t all_heads = (uint64_t)spec->heads * spec->head_size;
    uint64_t grouped = (uint64_t)spec->groups * spec->group_rank;
    if (spec->heads > MAX_HEADS || all_heads % spec->groups != 0 || grouped > MAX_DIMENSION)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%u attention heads in %u groups of rank %u are not supported", spec->heads,
                     spec->groups, spec->group_rank);
    CompressedAttention *attention = builder_allocate(builder, sizeof *attention);
    if (!attention)
        return NULL;
    attention->recent.layer = (Layer){.forward = forward, .measure = measure};
    attention->spec = *spec;
    uint32_t size = spec->head_size;
    kv_layer_init(&attention->recent, builder, compressed_cache_shape(builder, spec), spec->window);
    weights_matrix(builder, "attn_q_a|attn.wq_a", spec->query_rank, spec->width, &attention->query_down);
    attention->query_norm =
        norm_create(builder, "attn_q_a_norm|attn.q_norm", spec->query_rank, spec->norm_epsilon);
    weights_matrix(builder, "attn_q_b|attn.wq_b", all_heads, spec->query_rank, &attention->query);
    if (spec->norms_queries)
        attention->head_norm = norm_create(builder, NULL, size, spec->norm_epsilon);
    weights_matrix(builder, "attn_kv|attn.wkv", size, spec->width, &attention->key);
    attention->key_norm =
        norm_create(builder, "attn_kv_a_norm|attn.kv_norm|attn.norm", size, spec->norm_epsilon);
    weights_vector(builder, "attn_sinks|attn.attn_sink", spec->heads, &attention->sinks);
    weights_matrix(builder, "attn_output_a|attn.wo_a", grouped, all_heads / spec->groups, &attention->groups);
    weights_matrix(builder, "attn_output_b|attn.wo_b", spec->width, grouped, &attention->output);
    if (spec->ratio)
        attention->source = source ? source : create_own_entries(builder, spec);
    if (spec->ratio && attention->source)
        builder_count_attention(builder, 2 * all_heads / spec->ratio,
                                (uint64_t)attention->source->chosen * spec->ratio);
    use_sparse_attention(attention, builder);
    builder_count_attention(builder, 2 * all_heads, spec->window);
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return &attention->recent.layer;
}
