#include "runtime/layers/hyper_connections/hyper.h"

#include "kernels/sparse.h"

enum { MAX_ROUNDS = 256 };
/* The room for the weights that lag, in the single-pass form. This many keep rows aligned to 64 bytes. */
enum { CARRIED_COLUMNS = 16 };

_Static_assert((int)MAX_STREAMS <= (int)CARRIED_COLUMNS, "there is room for a weight for each stream");

const HyperNames hyper_mixer_names = {
    .projection = "hc_attn_fn", .bases = "hc_attn_base", .scales = "hc_attn_scale"};
const HyperNames hyper_feed_forward_names = {
    .projection = "hc_ffn_fn", .bases = "hc_ffn_base", .scales = "hc_ffn_scale"};

typedef struct HyperReader HyperReader;
struct HyperReader {
    Layer layer;
    HyperSpec spec;
    Matrix projection;
    StreamWeighing weighing;
    const Norm *norm;
    /* The reader that computes the weights with which this one reads: itself, or in the single-pass form the
     * one before it, if there is one. */
    const HyperReader *weigher;
};

typedef struct {
    Layer layer;
    const HyperReader *reader; /* NULL in the first step */
    const Layer *inner;
    uint32_t width;
} HyperStep;

HyperSpec hyper_read(NetworkBuilder *builder, uint32_t width, float norm_epsilon, bool single_pass) {
    HyperSpec spec = {.width = width, .norm_epsilon = norm_epsilon, .single_pass = single_pass};
    spec.streams = config_count(builder, "hc_mult|hyper_connection.count");
    spec.rounds = config_count(builder, "hc_sinkhorn_iters|hyper_connection.sinkhorn_iterations");
    spec.epsilon = config_real_or(builder, "hc_eps|hyper_connection.epsilon", 1e-6f);
    if (spec.streams > MAX_STREAMS || spec.rounds > MAX_ROUNDS)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%u residual streams and %u Sinkhorn iterations are beyond the limits, %d and %d",
                     spec.streams, spec.rounds, MAX_STREAMS, MAX_ROUNDS);
    if (single_pass && width <= CARRIED_COLUMNS)
        builder_fail(builder, STATUS_UNSUPPORTED, "residual streams of only %u values are not supported",
                     width);
    builder->network->stream_width = spec.streams * width + (single_pass ? CARRIED_COLUMNS : 0);
    return spec;
}

/* These two return the parts of rows of the residual stream. */
static Buffer streams_in(const HyperSpec *spec, Buffer rows) {
    return buffer_columns(rows, 0, spec->streams * spec->width);
}

static Buffer carried_in(const HyperSpec *spec, Buffer rows) {
    return buffer_columns(rows, spec->streams * spec->width, spec->streams);
}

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

/* Fills `weights`, as StreamWeighing lays them out. */
static void compute_weights(const HyperReader *reader, Pass *pass, Buffer streams, Buffer weights) {
    Operand normed = borrow_normed(&pass->scratch, streams);
    Device *device = pass->device;
    device->ops->rms_norm(device, normed.values, streams, (Buffer){.columns = streams.columns},
                          reader->spec.norm_epsilon);
    device->ops->multiply(device, &normed, &(Product){.weights = &reader->projection, .out = weights}, 1);
    device->ops->sparse->weigh_streams(device, weights, &reader->weighing);
}

/* Writes the normalised, weighted sum of the streams to `out`. A row of `weights` starts with those for
 * reading. */
static void read_streams(const HyperReader *reader, Pass *pass, Buffer streams, Buffer weights, Buffer out) {
    const HyperSpec *spec = &reader->spec;
    if (!reader->weigher) {
        norm_apply(reader->norm, pass, buffer_columns(streams, 0, spec->width), out);
        return;
    }
    pass->device->ops->sparse->mix_streams(pass->device, out, streams,
                                           buffer_columns(weights, 0, spec->streams), spec->width, false);
    norm_apply(reader->norm, pass, out, out);
}

static void measure_reader(const Layer *layer, Scratch *scratch, Buffer rows) {
    const HyperReader *reader = (const HyperReader *)layer;
    take_weights(reader, scratch, rows);
    borrow_normed(scratch, streams_in(&reader->spec, rows));
}

/* This serves the head and look-ahead. Look-ahead comes before the step that computes a lagging reader's
 * weights, so they are guessed by computing them from the streams as they are. */
static Status read_only(const Layer *layer, Pass *pass, Buffer rows, Buffer out) {
    const HyperReader *reader = (const HyperReader *)layer;
    Buffer streams = streams_in(&reader->spec, rows);
    Buffer weights = take_weights(reader, &pass->scratch, rows);
    if (reader->weigher)
        compute_weights(reader->weigher, pass, streams, weights);
    read_streams(reader, pass, streams, weights, out);
    return STATUS_OK;
}

static HyperReader *allocate_reader(NetworkBuilder *builder, const HyperSpec *spec, const Norm *norm) {
    HyperReader *reader = builder_allocate(builder, sizeof *reader);
    if (!reader)
        return NULL;
    *reader = (HyperReader){
        .layer = {.forward = read_only, .measure = measure_reader},
        .spec = *spec,
        .weighing = {.streams = spec->streams, .rounds = spec->rounds, .epsilon = spec->epsilon},
        .norm = norm,
        .weigher = reader};
    builder_use_kernel(
        builder,
        (KernelCheck){.kind = CHECK_STREAMS,
                      .streams = {.streams = spec->streams, .width = spec->width, .rounds = spec->rounds}});
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
    return reader;
}

static void find_weights(HyperReader *reader, NetworkBuilder *builder, const HyperNames *names, bool writes) {
    const HyperSpec *spec = &reader->spec;
    /* Reading takes a weight for each stream. Writing takes another for each, and a square matrix that mixes
     * them. */
    uint32_t weights = writes ? (2 + spec->streams) * spec->streams : spec->streams;
    weights_matrix(builder, names->projection, weights, spec->streams * spec->width, &reader->projection);
    weights_vector(builder, names->bases, weights, &reader->weighing.bases);
    weights_vector(builder, names->scales, writes ? 3 : 1, &reader->weighing.scales);
}

const Layer *hyper_reader_create(NetworkBuilder *builder, const HyperSpec *spec, const HyperNames *names,
                                 const Norm *norm, bool writes) {
    HyperReader *reader = allocate_reader(builder, spec, norm);
    if (!reader)
        return NULL;
    find_weights(reader, builder, names, writes);
    return &reader->layer;
}

const Layer *hyper_lagging_reader_create(NetworkBuilder *builder, const HyperSpec *spec,
                                         const HyperNames *names, const Norm *norm, const Layer *previous) {
    HyperReader *reader = allocate_reader(builder, spec, norm);
    if (!reader)
        return NULL;
    reader->weigher = (const HyperReader *)previous;
    find_weights(reader, builder, names, true);
    NETWORK_NEEDS(builder->network, builder->layer, copy);
    return &reader->layer;
}

static Status read_plainly(const Layer *layer, Pass *pass, Buffer rows, Buffer out) {
    const HyperReader *reader = (const HyperReader *)layer;
    const HyperSpec *spec = &reader->spec;
    Device *device = pass->device;
    Buffer weights = spec->single_pass ? carried_in(spec, rows) : (Buffer){0};
    device->ops->sparse->mix_streams(device, out, streams_in(spec, rows), weights, spec->width, false);
    if (!spec->single_pass)
        device->ops->scale(device, out, 1 / (float)spec->streams);
    norm_apply(reader->norm, pass, out, out);
    return STATUS_OK;
}

const Layer *hyper_plain_reader_create(NetworkBuilder *builder, const HyperSpec *spec, const Norm *norm) {
    HyperReader *reader = allocate_reader(builder, spec, norm);
    if (!reader)
        return NULL;
    reader->layer = (Layer){.forward = read_plainly};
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
    borrow_normed(scratch, streams_in(&step->reader->spec, in));
    layer_measure(step->inner, scratch, work.input);
}

static Status run_step(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const HyperStep *step = (const HyperStep *)layer;
    const HyperSpec *spec = &step->reader->spec;
    uint32_t count = spec->streams;
    Buffer before = streams_in(spec, in);
    Buffer after = streams_in(spec, out);
    StepScratch work = take_step_scratch(step, &pass->scratch, in);
    compute_weights(step->reader, pass, before, work.weights);
    read_streams(step->reader, pass, before, spec->single_pass ? carried_in(spec, in) : work.weights,
                 work.input);
    TRY(layer_run(step->inner, pass, work.input, work.change));

    Device *device = pass->device;
    device->ops->sparse->mix_streams(
        device, after, before, buffer_columns(work.weights, 2 * count, count * count), step->width, false);
    device->ops->sparse->mix_streams(device, after, work.change, buffer_columns(work.weights, count, count),
                                     step->width, true);
    if (spec->single_pass)
        device->ops->copy(device, carried_in(spec, out), buffer_columns(work.weights, 0, count));
    return STATUS_OK;
}

const Layer *hyper_step_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner) {
    HyperStep *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return NULL;
    *step = (HyperStep){.layer = {.forward = run_step, .measure = measure_step},
                        .reader = (const HyperReader *)reader,
                        .inner = inner,
                        .width = ((const HyperReader *)reader)->spec.width};
    return &step->layer;
}

static void measure_first_step(const Layer *layer, Scratch *scratch, Buffer in) {
    const HyperStep *step = (const HyperStep *)layer;
    layer_measure(step->inner, scratch, scratch_buffer(scratch, in.rows, step->width));
}

static Status run_first_step(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const HyperStep *step = (const HyperStep *)layer;
    /* This leaves out any columns for carried weights, which the first layer does not read. */
    Buffer streams = buffer_columns(out, 0, out.columns - out.columns % step->width);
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
