#include "runtime/forward/executor.h"

#include <string.h>

#include "runtime/forward/pieces.h"
#include "runtime/forward/recording.h"
#include "runtime/forward/rollback.h"
#include "runtime/forward/scratch_plan.h"

/* Often enough that a cancel feels immediate, and seldom enough that a slow callback costs nothing. */
#define OBSERVER_POLL_SECONDS 0.02

_Static_assert((int)MAX_VERIFY_ROWS <= (int)MAX_VERIFIED_ROWS, "the cache has room for a verify pass");

void executor_prepare(Pass *pass, const PassResources *resources, const PassRequest *request) {
    *pass = (Pass){
        .request = *request,
        .resources = *resources,
        .scratch = scratch_for_network(resources->network, resources->cpu, resources->gpu, request->kind)};
    Scratch *scratch = &pass->scratch;
    if (request->piece_rows > 0)
        scratch->size =
            scratch_measure_pieces(resources->network, resources->cpu, resources->gpu,
                                   request->sequences->position, request->rows, request->piece_rows);
    else
        scratch->size = scratch_plan_size(resources->scratch_plan, request->kind, request->rows);
    for (Place place = 0; place < PLACE_COUNT && resources->arenas[place]; place++)
        scratch->memory[place] = arena_resize_scratch(resources->arenas[place], scratch->size.bytes[place]);
    for (uint32_t i = 0; i < request->sequence_count; i++)
        pass->kept_rows[i] = request->sequences[i].rows;
}

/* The devices call this in the gaps of a long operation, and while the host waits for the GPU. */
static void poll_during_work(void *user) {
    Pass *pass = user;
    Device *cpu = pass->resources.cpu;
    if (pass->resources.cache)
        expert_cache_poll(pass->resources.cache);
    memory_watch_poll(pass->resources.memory_watch);
    double now = clock_seconds();
    if (now < pass->next_observer_poll || cpu->abandoned)
        return;
    pass->next_observer_poll = now + OBSERVER_POLL_SECONDS;
    cpu->abandoned = observer_check(pass->request.observer) != STATUS_OK;
}

static void set_polls(Pass *pass, void (*function)(void *user)) {
    for (Place place = 0; place < PLACE_COUNT && pass->scratch.devices[place]; place++) {
        pass->scratch.devices[place]->poll = function;
        pass->scratch.devices[place]->poll_user = pass;
    }
}

static void begin_in_cache(const Pass *pass) {
    const PassRequest *request = &pass->request;
    TextRows texts[MAX_BATCH];
    for (uint32_t i = 0; i < request->sequence_count; i++)
        texts[i] = (TextRows){request->sequences[i].text, request->sequences[i].rows};
    expert_cache_begin_pass(pass->resources.cache, request->kind, texts, request->sequence_count);
}

static void begin(Pass *pass) {
    const Network *network = pass->resources.network;
    pass->timed_until = clock_seconds();
    pass->next_observer_poll = pass->timed_until + OBSERVER_POLL_SECONDS;
    pass->resources.cpu->row_kind = pass->request.kind == PASS_PREFILL ? ROWS_OF_PROMPT : ROWS_DECODED;
    if (pass->resources.cache)
        begin_in_cache(pass);
    if (pass->request.piece_rows > 0)
        pieces_back_up_states(pass);
    set_polls(pass, poll_during_work);
    pass_use(pass, network_place(network, NO_LAYER));
    pass->routes = scratch_begin_pass(&pass->scratch, network, pass->request.rows, &pass->stream);
    if (!pass->request.recorded || recording_steps(network).first > 0)
        pass_begin_preparations(pass);
}

/* Copies shared rows to the other device, and swaps their two buffers. */
static void move_rows(Device *gpu, SharedRows *rows, Place to) {
    if (rows->here.rows == 0)
        return;
    if (to == ON_GPU)
        gpu->ops->upload(gpu, rows->elsewhere, (const float *)rows->here.memory);
    else
        gpu->ops->download(gpu, (float *)rows->elsewhere.memory, rows->here);
    *rows = (SharedRows){.here = rows->elsewhere, .elsewhere = rows->here};
}

/* Brings the stream, and the other rows that layers share, to the device of the next step. */
static void move_to(Pass *pass, Place place) {
    if (place == pass->scratch.place)
        return;
    Device *gpu = pass->scratch.devices[ON_GPU];
    move_rows(gpu, &pass->stream, place);
    for (uint32_t i = 0; i < pass->resources.network->preparation_count; i++)
        move_rows(gpu, &pass->prepared[i].rows, place);
    pass_use(pass, place);
}

static Status run_steps(Pass *pass, StepRange steps) {
    const Network *network = pass->resources.network;
    const PassOutputs *outputs = &pass->request.outputs;
    for (uint32_t i = steps.first; i < steps.end; i++) {
        TRY(pass_check(pass));
        memory_watch_apply(pass->resources.memory_watch);
        move_to(pass, network_place(network, network->step_layers[i]));
        if (pass->request.piece_rows > 0)
            TRY(pieces_run_step(pass, network->steps[i]));
        else
            TRY(layer_run(network->steps[i], pass, pass->stream.here, pass->stream.here));
        if (outputs->step_done)
            outputs->step_done(outputs->user, i + 1, steps.end);
    }
    return STATUS_OK;
}

static Status run_network(Pass *pass) {
    const Network *network = pass->resources.network;
    uint32_t model_steps = network->step_count - network->draft_step_count;
    if (pass->request.kind == PASS_DRAFT)
        return run_steps(pass, (StepRange){model_steps, network->step_count});
    if (pass->request.recorded) {
        StepRange recorded = recording_steps(network);
        TRY(run_steps(pass, (StepRange){0, recorded.first}));
        move_to(pass, ON_GPU);
        TRY(recording_run(pass, recorded));
        return run_steps(pass, (StepRange){recorded.end, model_steps});
    }
    TRY(run_steps(pass, (StepRange){0, model_steps}));
    if (pass->request.kind != PASS_VERIFY)
        return STATUS_OK;
    rollback_run(pass);
    if (pass->resources.cache)
        expert_cache_learn_kept_rows(pass->resources.cache, pass->routes, pass->kept_rows);
    return STATUS_OK;
}

static Status end(Pass *pass, Status status) {
    const Network *network = pass->resources.network;
    Device *cpu = pass->resources.cpu;
    if (cpu->abandoned)
        status = pass_check_abandoned(pass);
    for (uint32_t i = 0; i < network->preparation_count; i++)
        if (network->preparations[i]->end)
            network->preparations[i]->end(network->preparations[i], pass);
    if (pass->resources.cache)
        expert_cache_end_pass(pass->resources.cache);
    set_polls(pass, NULL);
    cpu->abandoned = false;
    if (status != STATUS_OK && pass->request.piece_rows > 0)
        pieces_restore_states(pass);

    /* A GPU that has failed leaves nonsense, so its failure comes before any that the nonsense caused. */
    Device *gpu = pass->scratch.devices[ON_GPU];
    Status waited = gpu ? gpu->ops->wait(gpu) : STATUS_OK;
    if (waited == STATUS_OK)
        return status;
    pass->gpu_fault = GPU_FAULT_ERROR;
    return waited;
}

Status executor_run(Pass *pass) {
    begin(pass);
    return end(pass, run_network(pass));
}

static Status replay_layer(ExpertCache *cache, uint32_t layer, Routing routing) {
    expert_cache_begin_layer(cache, layer, routing);
    expert_cache_start_reads(cache);
    for (;;) {
        Arrival arrivals[MAX_ARRIVALS];
        uint32_t count;
        TRY(expert_cache_take(cache, arrivals, &count));
        if (count == 0)
            return STATUS_OK;
        for (uint32_t i = 0; i < count; i++)
            if (arrivals[i].whole)
                expert_cache_release(cache, arrivals[i].expert);
    }
}

Status executor_replay_reads(Pass *pass, const uint16_t *routes) {
    CacheShape shape = pass->resources.network->moe;
    uint32_t rows = pass->request.rows;
    uint16_t *layer_routes = scratch_host_memory(&pass->scratch, (size_t)rows * shape.top_k * sizeof *routes);
    Status status = STATUS_OK;
    begin_in_cache(pass);
    for (uint32_t layer = 0; layer < shape.layers && status == STATUS_OK; layer++) {
        memory_watch_apply(pass->resources.memory_watch);
        for (size_t row = 0; row < rows; row++)
            memcpy(layer_routes + row * shape.top_k, routes + (row * shape.layers + layer) * shape.top_k,
                   shape.top_k * sizeof *routes);
        status =
            replay_layer(pass->resources.cache, layer, (Routing){.routes = layer_routes, .tokens = rows});
    }
    expert_cache_end_pass(pass->resources.cache);
    return status;
}
