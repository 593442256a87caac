#include "runtime/memory_watch.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "cache/retiring.h"
#include "cache/vram/pinned_ram.h"
#include "io/base/machine.h"
#include "runtime/model.h"

/* This much is kept free when the budget itself left less, as an explicit --mem may. */
#define LEAST_KEPT_FREE (64 * MIB)

/* The thread looks again before a program that takes memory this fast could reach the point of action. One
 * core clears 5 to 10 GB of huge pages a second. */
#define FASTEST_BYTES_PER_SECOND 16e9
#define SHORTEST_PAUSE 0.01
#define LONGEST_PAUSE 0.5
/* Memory that was wanted a moment ago is likely to be wanted again, as between two steps of a build. */
#define SECONDS_BEFORE_GROWING 2.0

struct MemoryWatch {
    offload_model *model;
    MemoryGauge gauge;
    uint64_t planned_bytes; /* of the process, with a full arena */
    uint64_t headroom;      /* memory that should stay free beside the process */
    size_t slab_bytes;
    uint32_t slabs;
    atomic_uint wanted_slabs; /* to be retired */

    /* The model's lock guards these. */
    size_t pinnable_bytes;
    bool changing_pins;

    /* These belong to the watching thread. */
    pthread_t thread;
    double last_short; /* when the retired slabs were last needed */
    pthread_mutex_t pause_lock;
    pthread_cond_t stop_asked;
    bool stopping;
};

static void set_retired(MemoryWatch *watch, uint32_t wanted) {
    offload_model *model = watch->model;
    Arena *arena = model->arenas[ON_CPU];
    if (wanted == 0 && arena_retired_slabs(arena) == 0 && model->returned_bytes == 0)
        return;
    expert_cache_set_retired(model->cache, wanted,
                             (uint32_t)divide_up(model->pinned.size, watch->slab_bytes));
    model->returned_bytes = (uint64_t)arena_retired_slabs(arena) * watch->slab_bytes;
    model->most_returned_bytes = max_u64(model->most_returned_bytes, model->returned_bytes);
}

void memory_watch_poll(MemoryWatch *watch) {
    if (watch && !watch->changing_pins)
        set_retired(watch, watch->wanted_slabs);
}

/* Unpins the slabs that are about to be retired. The system cannot reclaim pinned pages, and the GPU would go
 * on copying from them. */
static void unpin_for(MemoryWatch *watch, uint32_t wanted) {
    offload_model *model = watch->model;
    size_t kept = expert_cache_first_to_retire(model->cache, wanted) * watch->slab_bytes;
    if (kept >= model->pinned.size)
        return;
    /* The GPU keeps a failure, and the next pass to end reports it. */
    (void)model->gpu->device.ops->wait(&model->gpu->device);
    vram_cache_finish_copies(model->vram_cache);
    ram_unpin_to(model->gpu, &model->pinned, kept);
}

/* Pins one more piece of what was unpinned. It does no more, since pinning is slow and a reply may be
 * waiting. */
static void pin_again(MemoryWatch *watch) {
    offload_model *model = watch->model;
    Region pinnable = {.data = model->pinned.data, .size = watch->pinnable_bytes};
    if (model->pinned.size == pinnable.size || arena_retired_slabs(model->arenas[ON_CPU]) > 0)
        return;
    if (!ram_pin_more(model->gpu, pinnable, &model->pinned))
        watch->pinnable_bytes = model->pinned.size;
}

void memory_watch_apply(MemoryWatch *watch) {
    if (!watch)
        return;
    offload_model *model = watch->model;
    uint32_t wanted = watch->wanted_slabs;
    if (watch->pinnable_bytes > 0) {
        watch->changing_pins = true;
        if (wanted > 0)
            unpin_for(watch, wanted);
        else
            pin_again(watch);
        vram_cache_set_pinned(model->vram_cache, model->pinned);
        model->all_pinned = model->pinned.size == watch->slabs * watch->slab_bytes;
        watch->changing_pins = false;
    }
    set_retired(watch, wanted);
}

static void want_bytes(MemoryWatch *watch, uint64_t bytes) {
    uint32_t slabs = min_u64(divide_up(bytes, watch->slab_bytes), watch->slabs);
    uint32_t before = atomic_exchange(&watch->wanted_slabs, slabs);
    if (before == 0 && slabs > 0)
        report_note("memory has become short; the expert cache is giving some back, which slows generation");
    else if (before > 0 && slabs == 0)
        report_note("memory is free again; the expert cache has its full size");
}

/* Decides how many slabs should go back to the system. It adds what the process holds to what is free, so the
 * answer does not depend on which slabs have been touched or already given back. Returns the seconds until
 * the next check. */
static double update_wanted_slabs(MemoryWatch *watch) {
    uint64_t room = process_resident_bytes() + memory_gauge_read(&watch->gauge);
    uint64_t needed = watch->planned_bytes + watch->headroom;
    uint64_t shortfall = subtract(needed, room);
    uint64_t wanted = watch->wanted_slabs * watch->slab_bytes;
    /* Between these two marks nothing changes, since free memory never stands still. */
    uint64_t shrink_mark = wanted + watch->headroom / 2;
    bool can_grow =
        wanted > 0 && (shortfall < watch->headroom / 4 || shortfall + watch->headroom / 4 < wanted);
    double now = clock_seconds();
    if (!can_grow)
        watch->last_short = now;
    if (shortfall > shrink_mark)
        want_bytes(watch, shortfall);
    else if (can_grow && now - watch->last_short >= SECONDS_BEFORE_GROWING)
        want_bytes(watch, shortfall < watch->headroom / 4 ? 0 : shortfall);
    double seconds = (double)subtract(room + shrink_mark, needed) / FASTEST_BYTES_PER_SECOND;
    return fmin(fmax(seconds, SHORTEST_PAUSE), LONGEST_PAUSE);
}

/* Returns false once the thread should end. */
static bool pause_for(MemoryWatch *watch, double seconds) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    long nanoseconds = until.tv_nsec + (long)(seconds * 1e9);
    until.tv_sec += nanoseconds / 1000000000;
    until.tv_nsec = nanoseconds % 1000000000;
    pthread_mutex_lock(&watch->pause_lock);
    if (!watch->stopping)
        pthread_cond_timedwait(&watch->stop_asked, &watch->pause_lock, &until);
    bool goes_on = !watch->stopping;
    pthread_mutex_unlock(&watch->pause_lock);
    return goes_on;
}

static void *keep_watch(void *argument) {
    MemoryWatch *watch = argument;
    for (double pause = SHORTEST_PAUSE; pause_for(watch, pause);) {
        pause = update_wanted_slabs(watch);
        if (pthread_mutex_trylock(&watch->model->lock) != 0)
            continue;
        memory_watch_apply(watch);
        pthread_mutex_unlock(&watch->model->lock);
    }
    return NULL;
}

/* Sets the headroom to what the default budget would leave free, unless the plan has left less than that. */
static void set_targets(MemoryWatch *watch) {
    const offload_model *model = watch->model;
    const Plan *plan = &model->plan;
    watch->slab_bytes = plan->arena.slab_bytes;
    watch->slabs = plan->arena.slabs;
    watch->planned_bytes =
        plan->program_bytes + network_resident_bytes(model->network) + plan->arena.slabs * watch->slab_bytes;
    uint64_t shared_with_gpu = model->gpu && model->gpu->card.unified ? model->gpu_plan.budget : 0;
    uint64_t taken = watch->planned_bytes + shared_with_gpu;
    uint64_t left = subtract(model->facts.available, taken);
    watch->headroom = max_u64(min_u64(plan_headroom(taken + taken / 9), left), LEAST_KEPT_FREE);
    watch->pinnable_bytes = model->pinned.size;
}

static void destroy(MemoryWatch *watch) {
    pthread_cond_destroy(&watch->stop_asked);
    pthread_mutex_destroy(&watch->pause_lock);
    free(watch);
}

Status memory_watch_start(offload_model *model, MemoryWatch **out) {
    MemoryWatch *watch = calloc(1, sizeof *watch);
    *out = watch;
    if (!watch)
        return FAIL_NO_MEMORY();
    watch->model = model;
    memory_gauge_init(&watch->gauge, "");
    set_targets(watch);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&watch->stop_asked, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&watch->pause_lock, NULL);
    if (pthread_create(&watch->thread, NULL, keep_watch, watch) != 0) {
        report_note(
            "no thread could be started to watch memory; the expert cache will not make way for others");
        destroy(watch);
        *out = NULL;
    }
    return STATUS_OK;
}

void memory_watch_stop(MemoryWatch *watch) {
    if (!watch)
        return;
    pthread_mutex_lock(&watch->pause_lock);
    watch->stopping = true;
    pthread_cond_signal(&watch->stop_asked);
    pthread_mutex_unlock(&watch->pause_lock);
    pthread_join(watch->thread, NULL);
    destroy(watch);
}
