#include "runtime/layers/hyper_connections/hyper.h"

#include "kernels/sparse.h"

enum { MAX_ROUNDS = 256 };

typedef struct {
    Layer layer;
    uint32_t width;
    float norm_epsilon;
    Matrix projection;
    StreamWeighing weighing;
    const Norm *norm;
} HyperReader;

typedef struct {
    Layer layer;
    const HyperReader *reader; /* NULL in the first step */
    const Layer *inner;
    uint32_t width;
} Step;

/* Also fills `weights`, as StreamWeighing lays them out. */
static void read_streams(const HyperReader *reader, Pass *pass, Buffer streams, Buffer weights, Buffer out) {
    ScratchSize used = pass->scratch_used;
    Operand normed = pass_operand(pass, pass_buffer(pass, streams.rows, streams.columns));
    pass->scratch_used = used;
    if (pass_is_measuring(pass))
        return;

    Device *device = pass->device;
    device->ops->rms_norm(device, normed.values, streams, (Buffer){.columns = streams.columns},
                          reader->norm_epsilon);
    device->ops->multiply(device, &normed, &(Product){.weights = &reader->projection, .out = weights}, 1);
    device->ops->sparse->weigh_streams(device, weights, &reader->weighing);
    device->ops->sparse->mix_streams(
        device, out, streams, buffer_columns(weights, 0, reader->weighing.streams), reader->width, false);
    norm_apply(reader->norm, pass, out, out);
}

static Status read_only(const Layer *layer, Pass *pass, Buffer streams, Buffer out) {
    const HyperReader *reader = (const HyperReader *)layer;
    read_streams(reader, pass, streams, pass_buffer(pass, streams.rows, reader->projection.rows), out);
    return STATUS_OK;
}

const Layer *hyper_reader_create(NetworkBuilder *builder, const HyperSpec *spec, const HyperNames *names,
                                 const Norm *norm, bool writes) {
    if (spec->streams > MAX_STREAMS || spec->rounds > MAX_ROUNDS)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%u residual streams and %u Sinkhorn iterations are beyond the limits, %d and %d",
                     spec->streams, spec->rounds, MAX_STREAMS, MAX_ROUNDS);
    HyperReader *reader = builder_allocate(builder, sizeof *reader);
    if (!reader)
        return NULL;
    *reader = (HyperReader){{.forward = read_only},
                            spec->width,
                            spec->norm_epsilon,
                            .weighing = {spec->streams, spec->rounds, .epsilon = spec->epsilon},
                            .norm = norm};
    uint32_t weights = writes ? (2 + spec->streams) * spec->streams : spec->streams;
    weights_matrix(builder, names->projection, weights, spec->streams * spec->width, &reader->projection);
    weights_vector(builder, names->bases, weights, &reader->weighing.bases);
    weights_vector(builder, names->scales, writes ? 3 : 1, &reader->weighing.scales);
    builder_use_kernel(builder, (KernelCheck){CHECK_STREAMS, .streams = {.streams = spec->streams,
                                                                         .width = spec->width,
                                                                         .rounds = spec->rounds}});
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return &reader->layer;
}

static Status run_step(const Layer *layer, Pass *pass, Buffer in, Buffer streams) {
    const Step *step = (const Step *)layer;
    uint32_t count = step->reader->weighing.streams;
    Buffer weights = pass_buffer(pass, in.rows, step->reader->projection.rows);
    Buffer input = pass_buffer(pass, in.rows, step->width);
    Buffer change = pass_buffer(pass, in.rows, step->width);
    read_streams(step->reader, pass, in, weights, input);
    TRY(layer_run(step->inner, pass, input, change));
    if (pass_is_measuring(pass))
        return STATUS_OK;

    Device *device = pass->device;
    device->ops->sparse->mix_streams(device, streams, in, buffer_columns(weights, 2 * count, count * count),
                                     step->width, false);
    device->ops->sparse->mix_streams(device, streams, change, buffer_columns(weights, count, count),
                                     step->width, true);
    return STATUS_OK;
}

const Layer *hyper_step_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner) {
    Step *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return NULL;
    *step = (Step){
        {.forward = run_step}, (const HyperReader *)reader, inner, ((const HyperReader *)reader)->width};
    return &step->layer;
}

static Status run_first_step(const Layer *layer, Pass *pass, Buffer in, Buffer streams) {
    const Step *step = (const Step *)layer;
    Buffer embedded = pass_buffer(pass, in.rows, step->width);
    TRY(layer_run(step->inner, pass, embedded, embedded));
    if (!pass_is_measuring(pass))
        pass->device->ops->sparse->mix_streams(pass->device, streams, embedded, (Buffer){0}, step->width,
                                               false);
    return STATUS_OK;
}

const Layer *hyper_start_create(NetworkBuilder *builder, uint32_t width, const Layer *embedding) {
    Step *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return NULL;
    *step = (Step){{.forward = run_first_step}, NULL, embedding, width};
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return &step->layer;
}
