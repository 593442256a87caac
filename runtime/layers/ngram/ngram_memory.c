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
    Linear key, value;
    const Norm *key_norm, *query_norm, *convolution_norm;
    ShortConvolution convolution;
} NgramMemory;

typedef struct {
    Operand found;
    Buffer keys, queries, value, gates;
} NgramScratch;

static NgramScratch take_scratch(const NgramMemory *memory, Scratch *scratch, Buffer in) {
    NgramScratch taken;
    taken.found = scratch_new_operand(scratch, in.rows, memory->key.weights.columns);
    taken.keys = scratch_buffer(scratch, in.rows, in.columns);
    taken.queries = scratch_buffer(scratch, in.rows, in.columns);
    taken.value = scratch_buffer(scratch, in.rows, memory->spec.width);
    taken.gates = scratch_buffer(scratch, in.rows, memory->spec.streams);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    convolution_measure(scratch, take_scratch((const NgramMemory *)layer, scratch, in).keys);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const NgramMemory *memory = (const NgramMemory *)layer;
    const GatedStreamsSpec *spec = &memory->spec;
    NgramScratch work = take_scratch(memory, &pass->scratch, in);
    Device *device = pass->device;
    TRY(ngram_table_fetch(memory->table, pass, work.found.values));
    Product products[] = {linear_product(&memory->key, work.keys),
                          linear_product(&memory->value, work.value)};
    device->ops->multiply(device, &work.found, products, COUNT_OF(products));
    stream_norm_apply(memory->key_norm, spec, pass, work.keys, work.keys);
    stream_norm_apply(memory->query_norm, spec, pass, in, work.queries);
    device->ops->recurrent->agreement(device, work.gates, work.keys, work.queries);

    /* The memory of the keys and the queries is free now. */
    Buffer gated = work.keys;
    Buffer convolved = work.queries;
    device->ops->sparse->mix_streams(device, gated, work.value, (Buffer){0}, spec->width, false);
    device->ops->sigmoid_gate(device, gated, work.gates);
    device->ops->add(device, stream, gated, 1);
    stream_norm_apply(memory->convolution_norm, spec, pass, gated, gated);
    convolution_apply(&memory->convolution, pass, gated, convolved);
    device->ops->add(device, stream, convolved, 1);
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

const Layer *ngram_memory_create(NetworkBuilder *builder, const GatedStreamsSpec *spec, uint32_t number) {
    const NgramHash *hash = ngram_hash_create(builder, number);
    NgramMemory *memory = builder_allocate(builder, sizeof *memory);
    if (!memory)
        return NULL;
    uint32_t row_size = read_row_size(builder, spec, hash->heads);
    uint32_t all = spec->streams * spec->width;
    *memory = (NgramMemory){.layer = {.forward = forward, .measure = measure},
                            .spec = *spec,
                            .table = ngram_table_create(builder, hash, row_size)};
    linear_init(&memory->key, builder, "ple_key|ple.key_proj", all, hash->heads * row_size);
    linear_init(&memory->value, builder, "ple_value|ple.value_proj", spec->width, hash->heads * row_size);
    memory->key_norm = stream_norm_create(builder, spec, "ple_norm_key|ple.norm_key");
    memory->query_norm = stream_norm_create(builder, spec, "ple_norm_query|ple.norm_query");
    memory->convolution_norm = stream_norm_create(builder, spec, "ple_norm_conv|ple.norm_conv");
    convolution_init(&memory->convolution, builder, "ple_conv1d|ple.conv1d", all,
                     config_count_or(builder, "ple_conv_kernel_size|ple.conv_kernel", 4), hash->longest);
    /* The gated norm's self-test also covers the agreement of keys and queries. */
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_GATED_NORM,
                                              .rows = {.runs = spec->streams, .size = spec->width}});
    return &memory->layer;
}
