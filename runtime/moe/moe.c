#include "runtime/moe/moe.h"

#include "kernels/gpu_graph.h"
#include "runtime/moe/moe_layer.h"

static MoeScratch take_scratch(const Moe *moe, Scratch *scratch, Buffer in) {
    const MoeSpec *spec = &moe->spec;
    MoeScratch taken = {0};
    if (spec->expert_norm) {
        taken.router_input = scratch_new_operand(scratch, in.rows, spec->width);
        taken.input = scratch_new_operand(scratch, in.rows, spec->width);
    } else {
        taken.router_input = scratch_operand(scratch, in);
        taken.input = taken.router_input;
    }
    if (spec->latent_width > 0) {
        taken.input = scratch_new_operand(scratch, in.rows, spec->latent_width);
        taken.latent_sum = scratch_new_operand(scratch, in.rows, spec->latent_width);
    }
    taken.batch = expert_batch_take(&moe->experts, scratch, moe->routing.network->moe, in.rows);
    taken.shared_output = scratch_buffer(scratch, spec->shared ? in.rows : 0, in.columns);
    taken.choices = choices_take(moe->routing.network, &moe->routing.router, scratch, in.rows, spec->width,
                                 expert_executor(scratch->place)->fetches_once);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    const Moe *moe = (const Moe *)layer;
    const ExpertExecutor *executor = expert_executor(scratch->place);
    MoeScratch work = take_scratch(moe, scratch, in);
    if (moe->spec.expert_norm)
        layer_measure(moe->spec.from_stream, scratch, in);
    look_ahead_measure(&moe->routing, scratch, &work.choices);
    if (moe->spec.shared)
        layer_measure(moe->spec.shared, scratch, in);
    if (scratch->place == ON_GPU)
        moe_measure_recorded(moe, scratch);
    if (executor->measure)
        executor->measure(&moe->experts, scratch, moe->routing.network, in.rows);
}

/* Has the device rank each token's experts, and perhaps those of later layers. */
static Status rank(const Moe *moe, Pass *pass, Buffer in, MoeScratch *work, uint32_t *ranked_rows) {
    const RoutingLayer *routing = &moe->routing;
    if (moe->spec.expert_norm) {
        norm_apply(moe->spec.expert_norm, pass, in, work->input.values);
        TRY(layer_run(moe->spec.from_stream, pass, in, work->router_input.values));
    }
    choices_fit_to_pass(&work->choices, &routing->router, pass);
    TRY(routing_rank(routing, pass, &work->router_input, &work->choices));
    *ranked_rows = in.rows;
    if (expert_executor(pass->scratch.place)->fetches_once)
        TRY(look_ahead_rank_now(routing, pass, &work->choices, ranked_rows));
    return STATUS_OK;
}

/* Brings each token's top-k experts to the host, and sorts the pairs by expert. */
static Status route(const Moe *moe, Pass *pass, MoeScratch *work, uint32_t ranked_rows) {
    choices_fetch(&work->choices, pass, ranked_rows);
    TRY(routing_read(&moe->routing, pass, &work->choices));
    expert_batch_sort(&work->batch, work->choices.routes, work->choices.weights, pass->request.rows,
                      moe->routing.network->moe);
    return STATUS_OK;
}

void moe_fetch(const Moe *moe, Pass *pass, const Choices *choices) {
    if (look_ahead_fetched_early(&moe->routing, pass))
        return;
    Routing routing = {.routes = choices->routes,
                       .tokens = pass->request.rows,
                       .near_misses = choices->near_misses,
                       .near_miss_count = choices->near_miss_count};
    expert_cache_begin_layer(pass->resources.cache, moe->routing.index, routing);
    expert_cache_start_reads(pass->resources.cache);
}

/* Adds each token's experts in the order of their ranks, so that the order in which they arrived changes no
 * bit. */
static void sum(const Moe *moe, Pass *pass, const MoeScratch *work, Buffer out) {
    Device *device = pass->device;
    bool latent = moe->spec.latent_width > 0;
    Buffer total = latent ? work->latent_sum.values : out;
    if (pass->next_recorded)
        pass->resources.gpu->graph->sum_experts(pass->resources.gpu, total);
    else
        device->ops->sum_rows(device, total, work->batch.outputs, work->batch.pair_rows,
                              moe->spec.router.top_k);
    if (moe->spec.output_norm)
        norm_apply(moe->spec.output_norm, pass, total, total);
    if (latent)
        linear_apply(&moe->from_latent, pass, &work->latent_sum, out);
    if (moe->spec.shared)
        device->ops->add(device, out, work->shared_output, 1);
}

static void project_to_latent(const Moe *moe, Pass *pass, const MoeScratch *work) {
    if (moe->spec.latent_width > 0)
        linear_apply(&moe->to_latent, pass, &work->router_input, work->input.values);
}

static Status run_shared_expert(const Moe *moe, Pass *pass, Buffer in, const MoeScratch *work) {
    return moe->spec.shared ? layer_run(moe->spec.shared, pass, in, work->shared_output) : STATUS_OK;
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Moe *moe = (const Moe *)layer;
    MoeScratch work = take_scratch(moe, &pass->scratch, in);
    uint32_t ranked_rows;
    TRY(rank(moe, pass, in, &work, &ranked_rows));
    if (pass->next_recorded) {
        project_to_latent(moe, pass, &work);
        moe_record_experts(moe, pass, &work, ranked_rows);
        TRY(run_shared_expert(moe, pass, in, &work));
        sum(moe, pass, &work, out);
        return STATUS_OK;
    }
    TRY(route(moe, pass, &work, ranked_rows));
    moe_fetch(moe, pass, &work.choices);
    /* The prediction and the shared expert give the disk some time. */
    TRY(look_ahead_predict(&moe->routing, pass, &work.choices));
    pass_add_time(pass, WORK_ROUTING);
    TRY(run_shared_expert(moe, pass, in, &work));
    project_to_latent(moe, pass, &work);
    TRY(expert_executor(pass->scratch.place)->run(&moe->experts, pass, &work.input, &work.batch));
    sum(moe, pass, &work, out);
    pass_add_time(pass, WORK_EXPERTS);
    return STATUS_OK;
}

const Layer *moe_create(NetworkBuilder *builder, const MoeSpec *spec) {
    Moe *moe = builder_allocate(builder, sizeof *moe);
    if (!moe)
        return NULL;
    *moe = (Moe){.layer = {.forward = forward, .measure = measure}, .spec = *spec};
    const Moe *first_run = spec->first_run ? (const Moe *)spec->first_run : moe;
    routing_init(&moe->routing, builder, spec, &first_run->routing);
    uint32_t expert_width = spec->width;
    if (spec->latent_width > 0) {
        expert_width = spec->latent_width;
        linear_init(&moe->to_latent, builder, spec->to_latent_names, expert_width, spec->width);
        linear_init(&moe->from_latent, builder, spec->from_latent_names, spec->width, expert_width);
    }
    experts_init(&moe->experts, builder, &spec->expert_names, expert_width, spec->inner_width,
                 spec->activation);
    return &moe->layer;
}
