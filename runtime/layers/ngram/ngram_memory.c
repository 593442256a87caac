#include "runtime/layers/ngram/ngram_memory.h"

#include "kernels/recurrent.h"
#include "kernels/sparse.h"
#include "runtime/layers/linear.h"
#include "runtime/layers/ngram/ngram_table.h"
#include "runtime/layers/recurrent/convolution.h"

typedef struct {
    Layer layer;
    GatedStreamsSpec spec;
    NgramTable *table;
    Linear key, value;
    const Norm *key_norm, *query_norm, *convolution_norm;
    ShortConvolution convolution;
} NgramMemory;

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const NgramMemory *memory = (const NgramMemory *)layer;
    const GatedStreamsSpec *spec = &memory->spec;
    Operand found = pass_operand(pass, pass_buffer(pass, in.rows, memory->key.weights.columns));
    Buffer keys = pass_buffer(pass, in.rows, in.columns), queries = pass_buffer(pass, in.rows, in.columns);
    Buffer value = pass_buffer(pass, in.rows, spec->width), gates = pass_buffer(pass, in.rows, spec->streams);
    if (pass_is_measuring(pass))
        return STATUS_OK;

    Device *device = pass->device;
    TRY(ngram_table_fetch(memory->table, pass, found.values));
    Product products[] = {linear_product(&memory->key, keys), linear_product(&memory->value, value)};
    device->ops->multiply(device, &found, products, COUNT_OF(products));
    stream_norm_apply(memory->key_norm, spec, pass, keys, keys);
    stream_norm_apply(memory->query_norm, spec, pass, in, queries);
    device->ops->recurrent->agreement(device, gates, keys, queries);

    Buffer gated = keys, convolved = queries; /* whose memory is free now */
    device->ops->sparse->mix_streams(device, gated, value, (Buffer){0}, spec->width, false);
    device->ops->sigmoid_gate(device, gated, gates);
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
    uint32_t row_size = read_row_size(builder, spec, hash->heads), all = spec->streams * spec->width;
    *memory =
        (NgramMemory){{.forward = forward}, *spec, .table = ngram_table_create(builder, hash, row_size)};
    linear_init(&memory->key, builder, "ple_key|ple.key_proj", all, hash->heads * row_size);
    linear_init(&memory->value, builder, "ple_value|ple.value_proj", spec->width, hash->heads * row_size);
    memory->key_norm = stream_norm_create(builder, spec, "ple_norm_key|ple.norm_key");
    memory->query_norm = stream_norm_create(builder, spec, "ple_norm_query|ple.norm_query");
    memory->convolution_norm = stream_norm_create(builder, spec, "ple_norm_conv|ple.norm_conv");
    convolution_init(&memory->convolution, builder, "ple_conv1d|ple.conv1d", all,
                     config_count_or(builder, "ple_conv_kernel_size|ple.conv_kernel", 4), hash->longest);
    /* That check covers the agreement of keys and queries. */
    builder_use_kernel(builder,
                       (KernelCheck){CHECK_GATED_NORM, .rows = {.runs = spec->streams, .size = spec->width}});
    return &memory->layer;
}
