#include "runtime/layers/ngram/ngram_memory.h"

#include "kernels/recurrent.h"
#include "kernels/sparse.h"
#include "runtime/layers/linear.h"
#include "runtime/layers/ngram/ngram_table.h"
#include "runtime/layers/recurrent/convolution.h"

typedef struct {
    Layer layer;
    GatedStreamsSpec spec;
    const NgramTable *table;
    Linear key, value; /* if `value` has no rows, its rows are stored after the key's */
    const Norm *key_norm, *query_norm;
    const Norm *convolution_norm; /* NULL if there is no convolution */
    ShortConvolution convolution;
} NgramMemory;

typedef struct {
    Operand found;
    Buffer projected; /* what the key's matrix gives */
    Buffer keys, queries, value, gates;
} NgramScratch;

static NgramScratch take_scratch(const NgramMemory *memory, Scratch *scratch, Buffer in) {
    uint32_t width = memory->spec.width;
    uint32_t all = memory->spec.streams * width;
    NgramScratch taken;
    taken.found = scratch_new_operand(scratch, in.rows, memory->key.weights.columns);
    taken.projected = scratch_buffer(scratch, in.rows, memory->key.weights.rows);
    taken.keys = buffer_columns(taken.projected, 0, all);
    taken.queries = scratch_buffer(scratch, in.rows, all);
    taken.value = memory->value.weights.rows ? scratch_buffer(scratch, in.rows, width)
                                             : buffer_columns(taken.projected, all, width);
    taken.gates = scratch_buffer(scratch, in.rows, memory->spec.streams);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    const NgramMemory *memory = (const NgramMemory *)layer;
    NgramScratch work = take_scratch(memory, scratch, in);
    if (memory->convolution_norm)
        convolution_measure(scratch, work.keys);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const NgramMemory *memory = (const NgramMemory *)layer;
    const GatedStreamsSpec *spec = &memory->spec;
    NgramScratch work = take_scratch(memory, &pass->scratch, in);
    Buffer streams = buffer_columns(out, 0, work.keys.columns);
    Device *device = pass->device;
    TRY(ngram_table_fetch(memory->table, pass, work.found.values));
    Product products[] = {linear_product(&memory->key, work.projected),
                          linear_product(&memory->value, work.value)};
    device->ops->multiply(device, &work.found, products, memory->value.weights.rows ? 2 : 1);
    stream_norm_apply(memory->key_norm, spec, pass, work.keys, work.keys);
    stream_norm_apply(memory->query_norm, spec, pass, buffer_columns(in, 0, streams.columns), work.queries);
    device->ops->recurrent->agreement(device, work.gates, work.keys, work.queries);

    /* The memory of the keys and the queries is free now. */
    Buffer gated = work.keys;
    Buffer convolved = work.queries;
    device->ops->sparse->mix_streams(device, gated, work.value, (Buffer){0}, spec->width, false);
    device->ops->sigmoid_gate(device, gated, work.gates);
    device->ops->add(device, streams, gated, 1);
    if (memory->convolution_norm) {
        stream_norm_apply(memory->convolution_norm, spec, pass, gated, gated);
        convolution_apply(&memory->convolution, pass, gated, convolved);
        device->ops->add(device, streams, convolved, 1);
    }
    pass_add_time(pass, WORK_DENSE);
    return STATUS_OK;
}

static uint32_t read_row_size(NetworkBuilder *builder, const GatedStreamsSpec *spec, uint32_t heads) {
    if (builder_reads_gguf(builder))
        return config_count(builder, "embedding_length_per_layer_input");
    uint32_t width = config_count_or(builder, "ple_embed_dim", spec->width);
    if (width % heads != 0)
        builder_fail(builder, STATUS_DAMAGED, "its %u n-gram heads do not divide ple_embed_dim, %u", heads,
                     width);
    return width / heads;
}

static void use_kernels(NetworkBuilder *builder, const GatedStreamsSpec *spec) {
    /* The gated norm's self-test also covers the agreement of keys and queries. */
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_GATED_NORM,
                                              .rows = {.runs = spec->streams, .size = spec->width}});
    NETWORK_NEEDS(builder->network, builder->layer, recurrent);
}

const Layer *ngram_memory_create(NetworkBuilder *builder, const GatedStreamsSpec *spec, uint32_t number) {
    const NgramHash *hash = ngram_hash_create(builder, number);
    NgramMemory *memory = builder_allocate(builder, sizeof *memory);
    if (!memory)
        return NULL;
    uint32_t row_size = read_row_size(builder, spec, hash->heads);
    uint32_t all = spec->streams * spec->width;
    *memory = (NgramMemory){.layer = {.forward = forward, .measure = measure},
                            .spec = *spec,
                            .table = ngram_table_create(builder, hash, row_size, NULL)};
    linear_init(&memory->key, builder, "ple_key|ple.key_proj", all, hash->heads * row_size);
    linear_init(&memory->value, builder, "ple_value|ple.value_proj", spec->width, hash->heads * row_size);
    memory->key_norm = stream_norm_create(builder, spec, "ple_norm_key|ple.norm_key");
    memory->query_norm = stream_norm_create(builder, spec, "ple_norm_query|ple.norm_query");
    memory->convolution_norm = stream_norm_create(builder, spec, "ple_norm_conv|ple.norm_conv");
    convolution_init(&memory->convolution, builder, "ple_conv1d|ple.conv1d", all,
                     config_count_or(builder, "ple_conv_kernel_size|ple.conv_kernel", 4), hash->longest);
    use_kernels(builder, spec);
    return &memory->layer;
}

/* Engram stores the weights of a norm as a row for each stream. */
static const Norm *create_stacked_norm(NetworkBuilder *builder, const GatedStreamsSpec *spec,
                                       const char *names) {
    Norm *norm = builder_allocate(builder, sizeof *norm);
    if (!norm)
        return NULL;
    uint32_t all = spec->streams * spec->width;
    *norm = (Norm){.weight = {.memory = NULL, .rows = 1, .columns = all, .stride = all},
                   .epsilon = spec->norm_epsilon};
    weights_keep(builder, (Resident){.stored = weights_stored(builder, names, spec->streams, spec->width),
                                     .vector = &norm->weight});
    return norm;
}

const Layer *engram_memory_create(NetworkBuilder *builder, const HyperSpec *hyper, const Engram *engram) {
    const NgramHash *hash = engram_hash_create(builder, engram);
    uint32_t row_size = config_count(builder, "engram_head_dim|embedding_length_per_layer_input");
    NgramMemory *memory = builder_allocate(builder, sizeof *memory);
    if (!memory)
        return NULL;
    GatedStreamsSpec spec = {
        .streams = hyper->streams, .width = hyper->width, .norm_epsilon = hyper->norm_epsilon};
    *memory = (NgramMemory){.layer = {.forward = forward, .measure = measure},
                            .spec = spec,
                            .table = ngram_table_create(builder, hash, row_size, "engram.embed")};
    linear_init(&memory->key, builder, "engram_kv|engram.wkv", (spec.streams + 1) * spec.width,
                hash->heads * row_size);
    /* A GGUF has the product of the two norms' weights, which is all that their agreement depends on. */
    memory->key_norm = create_stacked_norm(builder, &spec, "engram_gate|engram.k_weight");
    memory->query_norm = builder_reads_gguf(builder) ? stream_norm_create(builder, &spec, NULL)
                                                     : create_stacked_norm(builder, &spec, "engram.q_weight");
    use_kernels(builder, &spec);
    return &memory->layer;
}
