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

typedef struct {
    Operand normed, narrow;
    Buffer gates;
} ReaderScratch;

/* Nothing else takes scratch while these are in use, so they are given back at once. */
static ReaderScratch borrow_scratch(const GatedReader *reader, Scratch *scratch, Buffer stream) {
    ScratchSize mark = scratch_mark(scratch);
    ReaderScratch taken;
    taken.normed = scratch_new_operand(scratch, stream.rows, stream.columns);
    taken.narrow = scratch_new_operand(scratch, stream.rows, reader->spec.rank);
    taken.gates = scratch_buffer(scratch, stream.rows, stream.columns);
    scratch_release(scratch, mark);
    return taken;
}

static void measure_reader(const Layer *layer, Scratch *scratch, Buffer in) {
    borrow_scratch((const GatedReader *)layer, scratch, in);
}

/* Writes the gated mean of the streams to `out`. It also computes the logits of the write gates, unless that
 * buffer has no rows. */
static void read_streams(const GatedReader *reader, Pass *pass, Buffer stream, Buffer out,
                         Buffer write_gates) {
    const GatedStreamsSpec *spec = &reader->spec;
    ReaderScratch work = borrow_scratch(reader, &pass->scratch, stream);
    Device *device = pass->device;
    float share = 1 / (float)spec->streams;
    stream_norm_apply(reader->norm, spec, pass, stream, work.normed.values);
    Product products[] = {linear_product(&reader->down, work.narrow.values),
                          linear_product(&reader->write_gates, write_gates)};
    size_t count = write_gates.rows > 0 ? 2 : 1;
    device->ops->multiply(device, &work.normed, products, count);
    for (size_t i = 0; i < count; i++)
        device->ops->scale(device, products[i].out, share);
    device->ops->sigmoid_gate(device, work.narrow.values, work.narrow.values); /* SiLU */
    linear_apply(&reader->up, pass, &work.narrow, work.gates);
    device->ops->sigmoid_gate(device, work.normed.values, work.gates);
    device->ops->sparse->mix_streams(device, out, work.normed.values, (Buffer){0}, spec->width, false);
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
    *reader = (GatedReader){.layer = {.forward = reader_forward, .measure = measure_reader},
                            .spec = *spec,
                            .norm = stream_norm_create(builder, spec, names->norm)};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_STREAMS,
                                              .streams = {.streams = spec->streams, .width = spec->width}});
    uint32_t all = spec->streams * spec->width;
    linear_init(&reader->down, builder, names->down, spec->rank, all);
    linear_init(&reader->up, builder, names->up, all, spec->rank);
    if (names->write_gates)
        linear_init(&reader->write_gates, builder, names->write_gates, spec->streams, all);
    return &reader->layer;
}

typedef struct {
    Buffer input, output; /* of the inner layer */
    Buffer write_gates;
} ResidualScratch;

static ResidualScratch take_residual_scratch(const GatedStreamsSpec *spec, Scratch *scratch, Buffer in) {
    ResidualScratch taken;
    taken.input = scratch_buffer(scratch, in.rows, spec->width);
    taken.output = scratch_buffer(scratch, in.rows, spec->width);
    taken.write_gates = scratch_buffer(scratch, in.rows, spec->streams);
    return taken;
}

static void measure_residual(const Layer *layer, Scratch *scratch, Buffer in) {
    const GatedResidual *residual = (const GatedResidual *)layer;
    ResidualScratch work = take_residual_scratch(&residual->reader->spec, scratch, in);
    borrow_scratch(residual->reader, scratch, in);
    layer_measure(residual->inner, scratch, work.input);
    scratch_buffer(scratch, in.rows, in.columns);
}

static Status residual_forward(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const GatedResidual *residual = (const GatedResidual *)layer;
    const GatedStreamsSpec *spec = &residual->reader->spec;
    ResidualScratch work = take_residual_scratch(spec, &pass->scratch, in);
    read_streams(residual->reader, pass, in, work.input, work.write_gates);
    pass_add_time(pass, WORK_DENSE);
    TRY(layer_run(residual->inner, pass, work.input, work.output));

    Device *device = pass->device;
    Buffer change = scratch_buffer(&pass->scratch, in.rows, in.columns);
    device->ops->sparse->mix_streams(device, change, work.output, (Buffer){0}, spec->width, false);
    device->ops->sigmoid_gate(device, change, work.write_gates);
    device->ops->add(device, stream, change, 2); /* a write gate is twice its sigmoid */
    return STATUS_OK;
}

const Layer *gated_residual_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner) {
    GatedResidual *residual = builder_allocate(builder, sizeof *residual);
    if (!residual)
        return NULL;
    *residual = (GatedResidual){.layer = {.forward = residual_forward, .measure = measure_residual},
                                .reader = (const GatedReader *)reader,
                                .inner = inner};
    return &residual->layer;
}
