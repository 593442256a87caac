/* Loading a described model, closing it, and what it tells about itself. */
#include "runtime/model.h"

#include <stdlib.h>

#include "io/base/machine.h"
#include "runtime/forward/recording.h"
#include "runtime/load/identity.h"
#include "runtime/load/pack_checks.h"
#include "runtime/sampling/sampler.h"
#include "runtime/session.h"

/* These limits refuse absurd options before the plan multiplies and adds them. */
enum { MAX_SESSIONS = 4096 };
#define MAX_CALLER_BYTES (1024 * GIB)

/* The plan keeps this much for code and stack that have not been touched yet, and a program's own buffers. */
#define PROGRAM_RESERVE (3 * MIB)
/* A guess at what the driver allocates once work is queued. Before that, the self-test's inputs take it. */
#define DRIVER_RESERVE (64 * MIB)

Status model_make_plan(offload_model *model, uint64_t earlier_peak) {
    const offload_model_options *options = &model->options;
    if (options->sessions > MAX_SESSIONS || options->caller_bytes > MAX_CALLER_BYTES)
        return FAIL(STATUS_INVALID, "the limits are %d sessions and %s of the caller's own", MAX_SESSIONS,
                    size_text(MAX_CALLER_BYTES).text);
    uint32_t vocab_size = model->network->vocab_size;
    uint32_t sessions = max_u64(options->sessions, 1);
    uint64_t peak = process_peak_resident_bytes();
    uint64_t held = process_resident_bytes();
    uint64_t session_bytes = sizeof(offload_session) + vocab_size * sizeof(float) + sampler_bytes(vocab_size);
    model->facts = (PlanFacts){
        .model_path = model->source->path,
        .network = model->network,
        .layout = &model->layout,
        .device = model->device,
        .gpu = model->gpu,
        .policy = model_policy(model),
        .sessions = sessions,
        .keeps_tokens = model->gpu && model->automatic,
        /* The budget covers what the process holds already, which is no longer counted as available. */
        .available = machine_available_memory() + held,
        .program_bytes = held + PROGRAM_RESERVE + (model->gpu ? DRIVER_RESERVE : 0) + options->caller_bytes +
                         cpu_device_bytes(&model->cpu) + read_queue_bytes() + model_check_bytes(model) +
                         sessions * session_bytes,
        .peak_bytes = peak > earlier_peak ? peak : 0};
    return model_plan_memories(model, model_vram_budget(model));
}

PassResources model_pass_resources(const offload_model *model) {
    return (PassResources){.model_path = model->source->path,
                           .network = model->network,
                           .scratch_plan = &model->scratch_plan,
                           .cpu = model->device,
                           .gpu = model->gpu,
                           .arenas = {model->arenas[ON_CPU], model->arenas[ON_GPU]},
                           .queue = model->queue,
                           .cache = model->cache,
                           .vram_cache = model->vram_cache,
                           .spot_check = model->spot_check,
                           .memory_watch = model->memory_watch};
}

static void plan_scratch(offload_model *model) {
    ScratchSize room = {0};
    for (Place place = 0; place < PLACE_COUNT && model->arenas[place]; place++) {
        ArenaShape shape = arena_shape(model->arenas[place]);
        room.bytes[place] = shape.scratch_slabs * shape.slab_bytes;
    }
    uint32_t most_rows = max_u64(model->plan.chunk, min_u64(model->facts.sessions, MAX_BATCH));
    scratch_plan_make(&model->scratch_plan, model->network, model->device, model->gpu, most_rows, room);
}

Status model_wait(offload_model *model) {
    Device *device = model_device(model, model->gpu ? ON_GPU : ON_CPU);
    Status status = device->ops->wait(device);
    if (status != STATUS_OK && model->gpu)
        model->gpu_fault = GPU_FAULT_ERROR;
    return status;
}

static bool warming_must_stop(void *user) {
    offload_model *model = user;
    memory_watch_apply(model->memory_watch);
    return atomic_load(&model->stop_warming);
}

static void *warm(void *user) {
    offload_model *model = user;
    pthread_mutex_lock(&model->lock);
    expert_cache_fill(model->cache, false, &(Observer){.cancel = warming_must_stop, .user = model});
    pthread_mutex_unlock(&model->lock);
    return NULL;
}

/* Without the thread, warming still goes on whenever a pass leaves the disk idle. */
void model_start_warming(offload_model *model) {
    atomic_store(&model->stop_warming, false);
    model->warming = pthread_create(&model->warmer, NULL, warm, model) == 0;
}

void model_stop_warming(offload_model *model) {
    if (!model->warming)
        return;
    atomic_store(&model->stop_warming, true);
    pthread_join(model->warmer, NULL);
    model->warming = false;
}

void model_lock(offload_model *model) {
    model_stop_warming(model);
    pthread_mutex_lock(&model->lock);
}

void model_unlock(offload_model *model) {
    pthread_mutex_unlock(&model->lock);
}

/* Slots that are sure to be used get their memory now, on all cores. Otherwise the one thread that
 * submits reads would fault every page in, with the arithmetic waiting. */
static Status populate_slots(const offload_model *model, const Observer *observer) {
    const Plan *plan = &model->plan;
    if (plan->slots == layout_expert_count(&model->layout) && !model->options.preload)
        return STATUS_OK;
    uint32_t slabs = layout_slabs_for_slots(&model->layout, plan->arena.slab_bytes, plan->slots);
    return region_populate(arena_first_lent(model->arenas[ON_CPU], slabs), model->cpu.threads, observer);
}

typedef struct {
    offload_model *model;
    const Observer *observer;
} Preloading;

static void show_preloading(void *user, Stage stage, uint64_t done, uint64_t total) {
    observer_progress(((const Preloading *)user)->observer, stage, done, total);
}

static bool preloading_must_stop(void *user) {
    const Preloading *preloading = user;
    memory_watch_apply(preloading->model->memory_watch);
    return observer_check(preloading->observer) != STATUS_OK;
}

/* This can take minutes, so it makes way for other programs as a pass does. */
static Status preload(offload_model *model, const Observer *observer) {
    Preloading preloading = {.model = model, .observer = observer};
    Observer watching = {.progress = show_preloading, .cancel = preloading_must_stop, .user = &preloading};
    model_lock(model);
    Status status = model->vram_cache ? model_fill_both_tiers(model, &watching)
                                      : expert_cache_fill(model->cache, true, &watching);
    model_unlock(model);
    return status;
}

static Status start_cache(offload_model *model, const Observer *observer) {
    CacheOptions options = {.slots = model->plan.slots,
                            .policy = model_policy(model),
                            .prefetch = (PrefetchMode)model->options.prefetch,
                            .texts = model->facts.sessions};
    TRY(expert_cache_create(&model->layout, model->arenas[ON_CPU], model->queue, options, &model->cache));
    TRY(model_start_vram_cache(model, observer));
    if (!model->all_pinned)
        TRY(populate_slots(model, observer));
    bool profiled = !model->options.no_profile && expert_cache_load_profile(model->cache, model->fingerprint);
    TRY(memory_watch_start(model, &model->memory_watch));
    if (model->options.preload)
        return preload(model, observer);
    if (profiled)
        model_start_warming(model);
    return STATUS_OK;
}

static void note_choices(const offload_model *model) {
    const Plan *plan = &model->plan;
    uint32_t trained = model->network->trained_context;
    model_note_devices(model);
    if (model->network->cache_preference > 0)
        report_note("--prefer-cached %g: answers will differ from the exact model's, and from run to run",
                    model->network->cache_preference);
    if (model->options.context == 0)
        report_note("context: %u tokens (the model's limit is %u; -c changes it)", plan->context, trained);
    else if (plan->context > trained)
        report_note("a context of %u tokens is beyond the %u that the model was trained for", plan->context,
                    trained);
}

Status model_fill_memory(offload_model *model, const Observer *observer) {
    TRY(arena_create(model->plan.arena, &model->arenas[ON_CPU]));
    TRY(network_load(model->network, model->queue, observer));
    if (model->gpu) {
        TRY(network_load_vram(model->network, model->queue, model->gpu, model->vram, observer));
        TRY(model->gpu->graph->reserve(model->gpu, recording_most_launches(model->network)));
    }
    plan_scratch(model);
    return model->layout.class_count > 0 ? start_cache(model, observer) : STATUS_OK;
}

void model_stop_threads(offload_model *model) {
    model_stop_warming(model);
    memory_watch_stop(model->memory_watch);
    model->memory_watch = NULL;
}

void model_empty_memory(offload_model *model) {
    model_stop_threads(model);
    model->returned_bytes = 0;
    if (model->cache && !model->options.no_profile)
        expert_cache_save_profile(model->cache, model->fingerprint);
    model_close_gpu(model);
    expert_cache_destroy(model->cache);
    model->cache = NULL;
    arena_destroy(model->arenas[ON_CPU]);
    model->arenas[ON_CPU] = NULL;
    if (model->network)
        region_unmap(&model->network->resident_memory);
}

/* With "auto", a GPU that fails while it is being filled leaves the model to the CPU. */
static Status fill_memory_or_fall_back(offload_model *model, const Observer *observer) {
    Status status = model_fill_memory(model, observer);
    if (!model->gpu || status == STATUS_CANCELLED)
        return status;
    /* A GPU reports its errors only when it is waited for, so the load is not known to be good until then. */
    Device *gpu = &model->gpu->device;
    bool was_warming = model->warming;
    model_lock(model);
    Status gpu_status = gpu->ops->wait(gpu);
    model_unlock(model);
    if (gpu_status == STATUS_OK && was_warming)
        model_start_warming(model);
    if (gpu_status == STATUS_OK)
        return status;
    model_stop_threads(model);
    model->gpu_fallback = "error";
    TRY(model_reject_gpu(model, gpu_status));
    model_empty_memory(model);
    TRY(model_plan_memories(model, 0));
    note_choices(model);
    return model_fill_memory(model, observer);
}

Status model_load(offload_model *model) {
    UserObserver watcher;
    user_observer_init(&watcher, model->options.progress, model->options.cancel, model->options.user);
    TRY(source_fingerprint(model->source, &model->fingerprint));
    TRY(identity_add_samples(model->source, model->queue, &watcher.observer, &model->identity));
    TRY(model_test_gpu(model, &watcher.observer));
    TRY(model_take_vram(model));
    note_choices(model);
    TRY(fill_memory_or_fall_back(model, &watcher.observer));
    model->identity += model->network->resident_hash;
    model->loaded = true;
    return STATUS_OK;
}

offload_status offload_model_open(const char *name, const offload_model_options *options,
                                  offload_model **model) {
    Status status = model_describe(name, options, true, model);
    if (status != STATUS_OK)
        return public_status(status);
    status = model_load(*model);
    if (status != STATUS_OK) {
        offload_model_close(*model);
        *model = NULL;
    }
    return public_status(status);
}

void offload_model_close(offload_model *model) {
    if (!model)
        return;
    model_empty_memory(model);
    read_queue_destroy(model->queue);
    if (model->device)
        model->device->ops->destroy(model->device);
    layout_release(&model->layout);
    network_destroy(model->network);
    offload_vocab_close(model->vocab);
    source_close(model->source);
    source_close(model->draft_source);
    pthread_mutex_destroy(&model->lock);
    free(model);
}

static bool reads_directly(const ModelSource *source) {
    for (size_t i = 0; i < source->file_count; i++)
        if (!source->files[i]->direct)
            return false;
    return true;
}

offload_status offload_model_get_info(const offload_model *model, offload_model_info *info) {
    const Network *network = model->network;
    const Plan *plan = &model->plan;
    uint64_t slab = plan->arena.slab_bytes;
    offload_model_info ours = {
        .family = network->family,
        .vocab_size = network->vocab_size,
        .layers = network->layer_count,
        .moe_layers = network->moe.layers,
        .repeated_moe_layers = network->moe.loop.repeats * network->moe.loop.length,
        .experts = network->moe.experts,
        .top_k = network->moe.top_k,
        .context = plan->context,
        .chunk = plan->chunk,
        .cache_slots = plan->slots,
        .threads = model->cpu.threads,
        .direct_io = reads_directly(model->source),
        .io = read_queue_method(model->queue),
        .device = model->device->name,
        .cpu_level = cpu_level_name(model->cpu.level),
        .memory_bytes = plan->budget,
        .program_bytes = plan->program_bytes,
        .dense_bytes = network_resident_bytes(network),
        .kv_bytes = plan->arena.state_slabs * slab,
        .scratch_bytes = plan->arena.scratch_slabs * slab,
        .slot_bytes = (plan->arena.slabs - plan->arena.state_slabs - plan->arena.scratch_slabs) * slab,
        .expert_bytes = model->layout.total_bytes,
        .state_id = model->loaded ? session_state_id(model, STATE_VERSION) : 0,
        .version_1_state_id = model->loaded ? session_state_id(model, 1) : 0,
        .forgets = network_forgets(network),
        .returned_bytes = model->returned_bytes,
        .most_returned_bytes = model->most_returned_bytes,
    };
    model_describe_gpu(model, &ours);
    return public_status(struct_export(info, &ours, sizeof ours, "offload_model_info"));
}

const offload_vocab *offload_model_vocab(const offload_model *model) {
    return model->vocab;
}

bool offload_model_has_file(const offload_model *model, int descriptor) {
    return source_has_file(model->source, descriptor) ||
           (model->draft_source && source_has_file(model->draft_source, descriptor));
}

bool offload_model_is_end(const offload_model *model, int32_t token) {
    return generation_is_end(&model->generation, token);
}

uint64_t offload_model_expert_bytes(const offload_model *model, uint32_t moe_layer) {
    CacheShape shape = model->network->moe;
    if (moe_layer >= shape.layers)
        return 0;
    /* The layout lets a layer's experts differ in size, so this is their mean. */
    uint64_t total = 0;
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        total += layout_expert_bytes(&model->layout, moe_layer * shape.experts + expert);
    return total / shape.experts;
}
