#include "runtime/moe/moe.h"

#include "runtime/moe/expert_run.h"
#include "runtime/moe/look_ahead.h"

typedef struct {
    Layer layer;
    MoeSpec spec;
    RoutingLayer routing;
    Experts experts;
} Moe;

/* What lives from a layer's begin to its finish. */
typedef struct {
    Operand router_input, input;
    Choices choices;
    ExpertBatch batch;
    Buffer shared_output;
} MoeWork;

static Status take_inputs(const MoeSpec *spec, Pass *pass, Buffer in, MoeWork *work) {
    if (!spec->expert_norm) {
        work->router_input = work->input = pass_operand(pass, in);
        return STATUS_OK;
    }
    work->router_input = pass_operand(pass, pass_buffer(pass, in.rows, spec->width));
    work->input = pass_operand(pass, pass_buffer(pass, in.rows, spec->width));
    norm_apply(spec->expert_norm, pass, in, work->input.values);
    return layer_run(spec->from_stream, pass, in, work->router_input.values);
}

/* Routes the tokens and starts reading the experts that are missing. */
static Status moe_begin(const Moe *moe, Pass *pass, Buffer in, MoeWork *work) {
    CacheShape shape = moe->routing.network->moe;
    TRY(take_inputs(&moe->spec, pass, in, work));
    work->batch = expert_batch_take(&moe->experts, pass, shape);
    work->shared_output = pass_buffer(pass, moe->spec.shared ? in.rows : 0, in.columns);
    TRY(routing_choose(&moe->routing, pass, &work->router_input, &work->choices));
    if (!pass_is_measuring(pass))
        expert_batch_sort(&work->batch, work->choices.routes, work->choices.weights, pass->token_count,
                          shape);
    return look_ahead_run(&moe->routing, pass, &work->choices);
}

/* Runs the experts as they arrive, and sums them in the order of their ranks. */
static Status moe_finish(const Moe *moe, Pass *pass, const MoeWork *work, Buffer out) {
    Device *device = pass->device;
    TRY(experts_run(&moe->experts, pass, &work->input, &work->batch));
    device->ops->sum_rows(device, out, work->batch.outputs, work->batch.pair_rows, moe->spec.router.top_k);
    if (moe->spec.output_norm)
        norm_apply(moe->spec.output_norm, pass, out, out);
    if (moe->spec.shared)
        device->ops->add(device, out, work->shared_output, 1);
    pass_add_time(pass, WORK_EXPERTS);
    return STATUS_OK;
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Moe *moe = (const Moe *)layer;
    MoeWork work;
    TRY(moe_begin(moe, pass, in, &work));
    if (moe->spec.shared)
        TRY(layer_run(moe->spec.shared, pass, in, work.shared_output));
    return pass_is_measuring(pass) ? STATUS_OK : moe_finish(moe, pass, &work, out);
}

const Layer *moe_create(NetworkBuilder *builder, const MoeSpec *spec) {
    Moe *moe = builder_allocate(builder, sizeof *moe);
    if (!moe)
        return NULL;
    *moe = (Moe){{.forward = forward}, .spec = *spec};
    routing_init(&moe->routing, builder, spec);
    experts_init(&moe->experts, builder, &spec->expert_names, spec->width, spec->inner_width,
                 spec->activation);
    return &moe->layer;
}
