#include "runtime/layers/hyper_connections/gated_streams.h"

#include "kernels/sparse.h"
#include "runtime/layers/linear.h"

typedef struct {
    Layer layer;
    GatedStreamsSpec spec;
    const Norm *norm;
    Linear down, up, write_gates;
} GatedReader;

typedef struct {
    Layer layer;
    const GatedReader *reader;
    const Layer *inner;
} GatedResidual;

const Norm *stream_norm_create(NetworkBuilder *builder, const GatedStreamsSpec *spec, const char *names) {
    return norm_create_mapped(builder, names, spec->streams * spec->width, spec->norm_epsilon, 1,
                              spec->norm_offset);
}

void stream_norm_apply(const Norm *norm, const GatedStreamsSpec *spec, Pass *pass, Buffer in, Buffer out) {
    for (size_t at = 0; at < in.columns; at += spec->width)
        pass->device->ops->rms_norm(pass->device, buffer_columns(out, at, spec->width),
                                    buffer_columns(in, at, spec->width),
                                    buffer_columns(norm->weight, at, spec->width), norm->epsilon);
}

/* Also makes the logits of the writing gates, unless they have no rows. */
static void read_streams(const GatedReader *reader, Pass *pass, Buffer stream, Buffer out,
                         Buffer write_gates) {
    const GatedStreamsSpec *spec = &reader->spec;
    Operand normed = pass_operand(pass, pass_buffer(pass, stream.rows, stream.columns));
    Operand narrow = pass_operand(pass, pass_buffer(pass, stream.rows, spec->rank));
    Buffer gates = pass_buffer(pass, stream.rows, stream.columns);
    if (pass_is_measuring(pass))
        return;

    Device *device = pass->device;
    float share = 1 / (float)spec->streams;
    stream_norm_apply(reader->norm, spec, pass, stream, normed.values);
    Product products[] = {linear_product(&reader->down, narrow.values),
                          linear_product(&reader->write_gates, write_gates)};
    size_t count = write_gates.rows > 0 ? 2 : 1;
    device->ops->multiply(device, &normed, products, count);
    for (size_t i = 0; i < count; i++)
        device->ops->scale(device, products[i].out, share);
    device->ops->sigmoid_gate(device, narrow.values, narrow.values); /* SiLU */
    linear_apply(&reader->up, pass, &narrow, gates);
    device->ops->sigmoid_gate(device, normed.values, gates);
    device->ops->sparse->mix_streams(device, out, normed.values, (Buffer){0}, spec->width, false);
    device->ops->scale(device, out, share);
}

static Status reader_forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    read_streams((const GatedReader *)layer, pass, in, out, (Buffer){0});
    return STATUS_OK;
}

const Layer *gated_reader_create(NetworkBuilder *builder, const GatedStreamsSpec *spec,
                                 const GatedStreamsNames *names) {
    GatedReader *reader = builder_allocate(builder, sizeof *reader);
    if (!reader)
        return NULL;
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    *reader = (GatedReader){
        {.forward = reader_forward}, *spec, .norm = stream_norm_create(builder, spec, names->norm)};
    builder_use_kernel(
        builder, (KernelCheck){CHECK_STREAMS, .streams = {.streams = spec->streams, .width = spec->width}});
    uint32_t all = spec->streams * spec->width;
    linear_init(&reader->down, builder, names->down, spec->rank, all);
    linear_init(&reader->up, builder, names->up, all, spec->rank);
    if (names->write_gates)
        linear_init(&reader->write_gates, builder, names->write_gates, spec->streams, all);
    return &reader->layer;
}

static Status residual_forward(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const GatedResidual *residual = (const GatedResidual *)layer;
    const GatedStreamsSpec *spec = &residual->reader->spec;
    Buffer input = pass_buffer(pass, in.rows, spec->width), output = pass_buffer(pass, in.rows, spec->width);
    Buffer gates = pass_buffer(pass, in.rows, spec->streams);
    ScratchSize used = pass->scratch_used;
    read_streams(residual->reader, pass, in, input, gates);
    pass->scratch_used = used;
    if (!pass_is_measuring(pass))
        pass_add_time(pass, WORK_DENSE);
    TRY(layer_run(residual->inner, pass, input, output));
    Buffer change = pass_buffer(pass, in.rows, in.columns);
    if (pass_is_measuring(pass))
        return STATUS_OK;

    Device *device = pass->device;
    device->ops->sparse->mix_streams(device, change, output, (Buffer){0}, spec->width, false);
    device->ops->sigmoid_gate(device, change, gates);
    device->ops->add(device, stream, change, 2);
    return STATUS_OK;
}

const Layer *gated_residual_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner) {
    GatedResidual *residual = builder_allocate(builder, sizeof *residual);
    if (!residual)
        return NULL;
    *residual = (GatedResidual){{.forward = residual_forward}, (const GatedReader *)reader, inner};
    return &residual->layer;
}
