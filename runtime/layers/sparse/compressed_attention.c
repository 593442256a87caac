#include "runtime/layers/sparse/compressed_attention.h"

#include <math.h>

#include "kernels/sparse.h"
#include "runtime/layers/sparse/pooled_keys.h"

enum { BLOCK_TOKENS = 256 }; /* whose heads are in scratch together: they take 128 KiB a token or more */

_Static_assert((int)BLOCK_TOKENS >= (int)MAX_BATCH, "only a pass with one sequence has several blocks");

typedef struct {
    const char *values, *gates, *bias, *norm;
} CompressorNames;

typedef struct {
    Matrix values, gates;
    PooledKeys pooled;
} Compressor;

typedef struct {
    KvLayer recent;
    CompressedSpec spec;
    Matrix query_down, query, key, groups, output;
    const Norm *query_norm, *head_norm, *key_norm;
    Buffer sinks;
    Compressor compressor, index_compressor;
    Indexer indexer;
} CompressedAttention;

/* For the whole pass, but `heads` and the two operands after it, which hold a block. */
typedef struct {
    Operand input, query_latents;
    Buffer keys, chosen;
    KvRoom room;
    KvView view; /* of the window of the sequence in hand */
    Buffer heads;
    Operand group, grouped;
} CompressedScratch;

static Buffer rotated_part(const CompressedSpec *spec, Buffer heads) {
    uint32_t start = spec->head_size - rope_width(spec->rope);
    return buffer_columns(heads, start, heads.columns - start);
}

static void compress(const Compressor *compressor, Pass *pass, const Operand *input) {
    ScratchSize used = pass->scratch_used;
    Product products[] = {{.weights = &compressor->values,
                           .out = pass_buffer(pass, input->values.rows, compressor->values.rows)},
                          {.weights = &compressor->gates,
                           .out = pass_buffer(pass, input->values.rows, compressor->gates.rows)}};
    if (!pass_is_measuring(pass))
        pass->device->ops->multiply(pass->device, input, products, COUNT_OF(products));
    pooled_keys_add(&compressor->pooled, pass, products[0].out, products[1].out);
    pass->scratch_used = used;
}

static void project(const CompressedAttention *attention, Pass *pass, const CompressedScratch *scratch) {
    Buffer latents = scratch->query_latents.values, keys = scratch->keys;
    Product products[] = {{.weights = &attention->query_down, .out = latents},
                          {.weights = &attention->key, .out = keys}};
    pass->device->ops->multiply(pass->device, &scratch->input, products, COUNT_OF(products));
    norm_apply(attention->query_norm, pass, latents, latents);
    norm_apply(attention->key_norm, pass, keys, keys);
    rope_apply(attention->spec.rope, pass, rotated_part(&attention->spec, keys), keys.columns);
}

/* Turns the queries in `heads` into outputs. They are the sequence's, from the pass's row `first` on. */
static void attend(const CompressedAttention *attention, Pass *pass, CompressedScratch *scratch,
                   const Sequence *sequence, uint32_t first, Buffer heads) {
    const CompressedSpec *spec = &attention->spec;
    Device *device = pass->device;
    KvView *view = &scratch->view;
    if (first == sequence->first_row) {
        Buffer keys = buffer_rows(scratch->keys, first, sequence->rows);
        *view = kv_layer_view(&attention->recent, scratch->room, sequence);
        device->ops->kv_store(device, &view->cache, view->position, keys, keys);
    }
    SparseSpan span = {sequence->position + first - sequence->first_row,
                       1 / sqrtf((float)spec->head_size),
                       attention->sinks,
                       {{&view->cache, 1, spec->window, .dropped = sequence->position - view->position}},
                       1};
    KvView entries;
    if (spec->ratio) {
        entries = kv_layer_view(&attention->compressor.pooled.entries, (KvRoom){0}, sequence);
        Buffer chosen =
            spec->ratio == INDEXED_RATIO ? buffer_rows(scratch->chosen, first, heads.rows) : (Buffer){0};
        span.sets[span.set_count++] = (KeySet){&entries.cache, spec->ratio, .chosen = chosen, .block = 1};
    }
    device->ops->sparse->attend(device, heads, heads, &span);
}

static void project_output(const CompressedAttention *attention, Pass *pass, const CompressedScratch *scratch,
                           Buffer heads, Buffer out) {
    Device *device = pass->device;
    uint32_t rank = attention->spec.group_rank, columns = attention->groups.columns;
    Buffer grouped = buffer_rows(scratch->grouped.values, 0, heads.rows);
    for (size_t group = 0; group < attention->spec.groups; group++) {
        Operand input = {buffer_columns(heads, group * columns, columns), scratch->group.workspace};
        Matrix weights = matrix_rows(&attention->groups, group * rank, rank);
        device->ops->reset_operand(device, &input);
        device->ops->multiply(
            device, &input,
            &(Product){.weights = &weights, .out = buffer_columns(grouped, group * rank, rank)}, 1);
    }
    device->ops->reset_operand(device, &scratch->grouped);
    device->ops->multiply(device, &scratch->grouped, &(Product){.weights = &attention->output, .out = out},
                          1);
}

/* `out` holds the block's rows, which start at the pass's row `first`. */
static void run_block(const CompressedAttention *attention, Pass *pass, CompressedScratch *scratch,
                      uint32_t first, Buffer out) {
    const CompressedSpec *spec = &attention->spec;
    Buffer heads = buffer_rows(scratch->heads, 0, out.rows);
    pass->device->ops->multiply(pass->device, &scratch->query_latents,
                                &(Product){.weights = &attention->query, .first_row = first, .out = heads},
                                1);
    pass_add_time(pass, WORK_DENSE);
    norm_apply(attention->head_norm, pass, heads, heads);
    rope_apply_from(spec->rope, pass, rotated_part(spec, heads), spec->head_size, first);
    for (uint32_t i = 0; i < pass->sequence_count; i++)
        attend(attention, pass, scratch, &pass->sequences[i], first + i,
               pass_is_batch(pass) ? buffer_rows(heads, i, 1) : heads);
    /* Values were rotated with their keys. This leaves each turned by its distance from the query. */
    rope_apply_from(spec->inverse_rope, pass, rotated_part(spec, heads), spec->head_size, first);
    pass_add_time(pass, WORK_ATTENTION);
    project_output(attention, pass, scratch, heads, out);
    pass_add_time(pass, WORK_DENSE);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const CompressedAttention *attention = (const CompressedAttention *)layer;
    const CompressedSpec *spec = &attention->spec;
    CompressedScratch scratch = {.input = pass_operand(pass, in)};
    scratch.query_latents = pass_operand(pass, pass_buffer(pass, in.rows, spec->query_rank));
    scratch.keys = pass_buffer(pass, in.rows, spec->head_size);
    if (!pass_is_measuring(pass))
        project(attention, pass, &scratch);
    if (spec->ratio)
        compress(&attention->compressor, pass, &scratch.input);
    if (spec->ratio == INDEXED_RATIO) {
        scratch.chosen = pass_buffer(pass, in.rows, spec->indexer.count);
        compress(&attention->index_compressor, pass, &scratch.input);
        indexer_choose(&attention->indexer, pass, &scratch.input, &scratch.query_latents,
                       &attention->index_compressor.pooled.entries, scratch.chosen);
    }

    uint32_t block = min_u64(in.rows, BLOCK_TOKENS);
    scratch.room = kv_layer_room(&attention->recent, pass);
    scratch.heads = pass_buffer(pass, block, attention->query.rows);
    scratch.group = pass_operand(pass, buffer_columns(scratch.heads, 0, attention->groups.columns));
    scratch.grouped = pass_operand(pass, pass_buffer(pass, block, attention->groups.rows));
    for (uint32_t first = 0; !pass_is_measuring(pass) && first < in.rows; first += block) {
        TRY(pass_check(pass));
        run_block(attention, pass, &scratch, first, buffer_rows(out, first, min_u64(block, in.rows - first)));
    }
    return STATUS_OK;
}

static void init_compressor(Compressor *compressor, NetworkBuilder *builder, const CompressedSpec *spec,
                            const CompressorNames *names, KvCache shape) {
    bool overlaps = spec->ratio == INDEXED_RATIO;
    uint32_t size = shape.key_size, width = (1 + overlaps) * size;
    const Norm *norm = norm_create(builder, names->norm, size, spec->norm_epsilon);
    pooled_keys_init(&compressor->pooled, builder,
                     &(PooledKeysSpec){shape, spec->ratio, overlaps, norm, spec->lagging_rope,
                                       size - rope_width(spec->rope), .gated = true});
    weights_matrix(builder, names->values, width, spec->width, &compressor->values);
    weights_matrix(builder, names->gates, width, spec->width, &compressor->gates);
    compressor->pooled.bias = (Buffer){NULL, spec->ratio, width, width};
    weights_keep(builder, (Resident){.stored = weights_stored(builder, names->bias, spec->ratio, width),
                                     .vector = &compressor->pooled.bias});
}

static void init_entries(CompressedAttention *attention, NetworkBuilder *builder) {
    static const CompressorNames names = {
        "attn_compressor_kv|attn.compressor.wkv", "attn_compressor_gate|attn.compressor.wgate",
        "attn_compressor_ape|attn.compressor.ape", "attn_compressor_norm|attn.compressor.norm"};
    static const CompressorNames index_names = {"indexer_compressor_kv|attn.indexer.compressor.wkv",
                                                "indexer_compressor_gate|attn.indexer.compressor.wgate",
                                                "indexer_compressor_ape|attn.indexer.compressor.ape",
                                                "indexer_compressor_norm|attn.indexer.compressor.norm"};
    const CompressedSpec *spec = &attention->spec;
    init_compressor(&attention->compressor, builder, spec, &names, attention->recent.shape);
    bool indexed = spec->ratio == INDEXED_RATIO;
    builder_count_attention(builder, 2 * (uint64_t)attention->query.rows / spec->ratio,
                            indexed ? spec->indexer.count * spec->ratio : 0);
    if (!indexed)
        return;
    init_compressor(&attention->index_compressor, builder, spec, &index_names,
                    indexer_cache_shape(builder, spec->indexer.head_size));
    indexer_init(&attention->indexer, builder, &spec->indexer, spec->ratio);
    builder_count_attention(builder, attention->indexer.query.rows / spec->ratio, 0);
}

static void use_sparse_attention(const CompressedAttention *attention, NetworkBuilder *builder) {
    const CompressedSpec *spec = &attention->spec;
    SparseCase sparse = {.shape = attention->recent.shape,
                         .group = spec->heads,
                         .in_place = true,
                         .sets = {{.ratio = 1, .window = spec->window}, {.ratio = spec->ratio, .block = 1}}};
    if (spec->ratio == INDEXED_RATIO)
        sparse.sets[1].chosen.columns = spec->indexer.count;
    builder_use_kernel(builder, (KernelCheck){CHECK_SPARSE_ATTENTION, .sparse = sparse});
}

const Layer *compressed_attention_create(NetworkBuilder *builder, const CompressedSpec *spec) {
    uint64_t all_heads = (uint64_t)spec->heads * spec->head_size,
             grouped = (uint64_t)spec->groups * spec->group_rank;
    if (spec->heads > MAX_HEADS || all_heads % spec->groups != 0 || grouped > MAX_DIMENSION)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%u attention heads in %u groups of rank %u are not supported", spec->heads,
                     spec->groups, spec->group_rank);
    CompressedAttention *attention = builder_allocate(builder, sizeof *attention);
    if (!attention)
        return NULL;
    attention->recent.layer = (Layer){.forward = forward, .batches = true};
    attention->spec = *spec;
    uint32_t size = spec->head_size;
    kv_layer_init(&attention->recent, builder,
                  (KvCache){builder->kv_type, 1, size, size, .latent = true, .scattered = true},
                  spec->window);
    weights_matrix(builder, "attn_q_a|attn.wq_a", spec->query_rank, spec->width, &attention->query_down);
    attention->query_norm =
        norm_create(builder, "attn_q_a_norm|attn.q_norm", spec->query_rank, spec->norm_epsilon);
    weights_matrix(builder, "attn_q_b|attn.wq_b", all_heads, spec->query_rank, &attention->query);
    attention->head_norm = norm_create(builder, NULL, size, spec->norm_epsilon);
    weights_matrix(builder, "attn_kv|attn.wkv", size, spec->width, &attention->key);
    attention->key_norm =
        norm_create(builder, "attn_kv_a_norm|attn.kv_norm|attn.norm", size, spec->norm_epsilon);
    weights_vector(builder, "attn_sinks|attn.attn_sink", spec->heads, &attention->sinks);
    weights_matrix(builder, "attn_output_a|attn.wo_a", grouped, all_heads / spec->groups, &attention->groups);
    weights_matrix(builder, "attn_output_b|attn.wo_b", spec->width, grouped, &attention->output);
    if (spec->ratio)
        init_entries(attention, builder);
    use_sparse_attention(attention, builder);
    builder_count_attention(builder, 2 * all_heads, spec->window);
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return &attention->recent.layer;
}
