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
} HyperStep;

/* Nothing else takes scratch while this is in use, so it is given back at once. */
static Operand borrow_normed(Scratch *scratch, Buffer streams) {
    ScratchSize mark = scratch_mark(scratch);
    Operand normed = scratch_new_operand(scratch, streams.rows, streams.columns);
    scratch_release(scratch, mark);
    return normed;
}

static Buffer take_weights(const HyperReader *reader, Scratch *scratch, Buffer streams) {
    return scratch_buffer(scratch, streams.rows, reader->projection.rows);
}

/* Writes the normalised, weighted sum of the streams to `out`. It also fills `weights`, as StreamWeighing
 * lays them out. */
static void read_streams(const HyperReader *reader, Pass *pass, Buffer streams, Buffer weights, Buffer out) {
    Operand normed = borrow_normed(&pass->scratch, streams);
    Device *device = pass->device;
    device->ops->rms_norm(device, normed.values, streams, (Buffer){.columns = streams.columns},
                          reader->norm_epsilon);
    device->ops->multiply(device, &normed, &(Product){.weights = &reader->projection, .out = weights}, 1);
    device->ops->sparse->weigh_streams(device, weights, &reader->weighing);
    device->ops->sparse->mix_streams(
        device, out, streams, buffer_columns(weights, 0, reader->weighing.streams), reader->width, false);
    norm_apply(reader->norm, pass, out, out);
}

static void measure_reader(const Layer *layer, Scratch *scratch, Buffer streams) {
    take_weights((const HyperReader *)layer, scratch, streams);
    borrow_normed(scratch, streams);
}

static Status read_only(const Layer *layer, Pass *pass, Buffer streams, Buffer out) {
    const HyperReader *reader = (const HyperReader *)layer;
    read_streams(reader, pass, streams, take_weights(reader, &pass->scratch, streams), out);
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
    *reader = (HyperReader){
        .layer = {.forward = read_only, .measure = measure_reader},
        .width = spec->width,
        .norm_epsilon = spec->norm_epsilon,
        .weighing = {.streams = spec->streams, .rounds = spec->rounds, .epsilon = spec->epsilon},
        .norm = norm};
    /* Reading takes a weight for each stream. Writing takes another for each, and a square matrix that mixes
     * them. */
    uint32_t weights = writes ? (2 + spec->streams) * spec->streams : spec->streams;
    weights_matrix(builder, names->projection, weights, spec->streams * spec->width, &reader->projection);
    weights_vector(builder, names->bases, weights, &reader->weighing.bases);
    weights_vector(builder, names->scales, writes ? 3 : 1, &reader->weighing.scales);
    builder_use_kernel(
        builder,
        (KernelCheck){.kind = CHECK_STREAMS,
                      .streams = {.streams = spec->streams, .width = spec->width, .rounds = spec->rounds}});
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return &reader->layer;
}

typedef struct {
    Buffer weights;
    Buffer input, change; /* of the inner layer */
} StepScratch;

static StepScratch take_step_scratch(const HyperStep *step, Scratch *scratch, Buffer in) {
    StepScratch taken;
    taken.weights = take_weights(step->reader, scratch, in);
    taken.input = scratch_buffer(scratch, in.rows, step->width);
    taken.change = scratch_buffer(scratch, in.rows, step->width);
    return taken;
}

static void measure_step(const Layer *layer, Scratch *scratch, Buffer in) {
    const HyperStep *step = (const HyperStep *)layer;
    StepScratch work = take_step_scratch(step, scratch, in);
    borrow_normed(scratch, in);
    layer_measure(step->inner, scratch, work.input);
}

static Status run_step(const Layer *layer, Pass *pass, Buffer in, Buffer streams) {
    const HyperStep *step = (const HyperStep *)layer;
    uint32_t count = step->reader->weighing.streams;
    StepScratch work = take_step_scratch(step, &pass->scratch, in);
    read_streams(step->reader, pass, in, work.weights, work.input);
    TRY(layer_run(step->inner, pass, work.input, work.change));

    Device *device = pass->device;
    device->ops->sparse->mix_streams(
        device, streams, in, buffer_columns(work.weights, 2 * count, count * count), step->width, false);
    device->ops->sparse->mix_streams(device, streams, work.change, buffer_columns(work.weights, count, count),
                                     step->width, true);
    return STATUS_OK;
}

const Layer *hyper_step_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner) {
    HyperStep *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return NULL;
    *step = (HyperStep){.layer = {.forward = run_step, .measure = measure_step},
                        .reader = (const HyperReader *)reader,
                        .inner = inner,
                        .width = ((const HyperReader *)reader)->width};
    return &step->layer;
}

static void measure_first_step(const Layer *layer, Scratch *scratch, Buffer in) {
    const HyperStep *step = (const HyperStep *)layer;
    layer_measure(step->inner, scratch, scratch_buffer(scratch, in.rows, step->width));
}

static Status run_first_step(const Layer *layer, Pass *pass, Buffer in, Buffer streams) {
    const HyperStep *step = (const HyperStep *)layer;
    Buffer embedded = scratch_buffer(&pass->scratch, in.rows, step->width);
    TRY(layer_run(step->inner, pass, embedded, embedded));
    pass->device->ops->sparse->mix_streams(pass->device, streams, embedded, (Buffer){0}, step->width, false);
    return STATUS_OK;
}

const Layer *hyper_start_create(NetworkBuilder *builder, uint32_t width, const Layer *embedding) {
    HyperStep *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return NULL;
    *step = (HyperStep){.layer = {.forward = run_first_step, .measure = measure_first_step},
                        .reader = NULL,
                        .inner = embedding,
                        .width = width};
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return &step->layer;
}
