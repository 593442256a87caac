/* An open model: everything that its sessions share. */
#ifndef RUNTIME_MODEL_H
#define RUNTIME_MODEL_H

#include <pthread.h>
#include <stdatomic.h>

#include "kernels/cpu/cpu.h"
#include "runtime/api.h"
#include "runtime/draft_governor.h"
#include "runtime/forward/scratch_plan.h"
#include "runtime/memory_watch.h"
#include "runtime/plan/plan_gpu.h"
#include "runtime/self_test/record.h"
#include "runtime/text/generation_config.h"

/* What took longer in the latest chunk of a prompt. */
typedef enum { LIMIT_NOT_MEASURED, LIMITED_BY_DISK, LIMITED_BY_ARITHMETIC } PrefillLimit;

struct offload_model {
    /* These are known once the model's headers have been read. */
    offload_model_options options; /* its strings and callbacks may be invalid once the model is open */
    ModelSource *source;
    ModelSource *draft_source; /* NULL unless its MTP head is in a file of its own */
    offload_vocab *vocab;
    Generation generation;
    Network *network;
    ExpertLayout layout;
    CpuOptions cpu;
    Device *device; /* the CPU */
    Gpu *gpu;       /* NULL unless some layer runs on it */
    ReadQueue *queue;
    PlanFacts facts;
    Plan plan;
    GpuPlan gpu_plan;
    uint64_t free_vram;
    bool automatic;            /* no device was named, so the CPU may stand in for the GPU */
    bool copies_failed;        /* copies failed the self-test, so no expert is uploaded */
    char why_no_gpu[512];      /* empty unless "auto" fell back before the model was loaded */
    const char *gpu_fallback;  /* as offload_model_info has it */
    const char *failed_kernel; /* the first that failed the self-test, or NULL */

    /* These exist once it is loaded. */
    uint64_t identity;    /* for saved sessions; until then it covers only the description */
    uint64_t fingerprint; /* for usage profiles, which close relatives may well share */
    bool loaded, draft_head_failed;
    PrefillLimit prefill_limit;
    offload_session *sessions; /* a list of all that exist */
    Arena *arenas[PLACE_COUNT];
    ExpertCache *cache;     /* NULL for a dense model */
    offload_stats stats[2]; /* by phase */
    ScratchPlan scratch_plan;
    DraftGovernor draft_governor;
    DeviceMemory *vram; /* one allocation for everything in the GPU's plan */
    VramCache *vram_cache;
    Region pinned; /* the start of the RAM arena */
    SpotCheck *spot_check;
    uint32_t lost_recordings; /* in a row */
    GpuFault gpu_fault;       /* the cause of the latest failure, until model_recover clears it */
    /* Once this is set, the model can compute nothing more, and every call that would says why. */
    Status failure;
    char failure_message[1024];

    /* Guards the caches, the queue, the arenas and the devices against the model's own two threads. */
    pthread_mutex_t lock;
    MemoryWatch *memory_watch; /* NULL for a dense model */
    /* These are written under the lock, and read without it. */
    _Atomic uint64_t returned_bytes, most_returned_bytes;
    atomic_bool all_pinned;
    bool warming;
    atomic_bool stop_warming;
    pthread_t warmer;
};

static inline PolicyKind model_policy(const offload_model *model) {
    return model->options.policy == OFFLOAD_POLICY_LRU ? POLICY_LRU : POLICY_LFU;
}

static inline Device *model_device(const offload_model *model, Place place) {
    return place == ON_GPU ? &model->gpu->device : model->device;
}

/* Plans the memory of a model whose network and devices exist. `earlier_peak` is the process's peak memory
 * from before the model was opened. */
Status model_make_plan(offload_model *model, uint64_t earlier_peak);
/* Reads the headers and makes the plan. With `download`, an hf: model is fetched first. */
Status model_describe(const char *name, const offload_model_options *options, bool download,
                      offload_model **model);
/* Loads a model that model_describe has returned. */
Status model_load(offload_model *model);
/* Does the part of loading that depends on the plan: the arenas, the resident weights and the cache. */
Status model_fill_memory(offload_model *model, const Observer *observer);
/* Saves the usage profile, frees what model_fill_memory made, and closes the GPU. */
void model_empty_memory(offload_model *model);
/* Fills free slots from the usage profile in the background, until the model is next locked. */
void model_start_warming(offload_model *model);
void model_stop_warming(offload_model *model);
/* Ends the warming and the watch on memory. */
void model_stop_threads(offload_model *model);
/* Call these around any use of the caches, the queue, the arenas or the devices. They may be nested. */
void model_lock(offload_model *model);
void model_unlock(offload_model *model);
PassResources model_pass_resources(const offload_model *model);
/* Waits for every device. */
Status model_wait(offload_model *model);

/* ---- The GPU. Only model_fill_both_tiers needs one. ---- */

/* Reads a device's name. "auto" and NULL stand for GPU 0. */
Status gpu_number_from_name(const char *name, uint32_t *number);
/* Refuses a device that has no such name, or that is named and absent. */
Status model_open_gpu(offload_model *model);
/* Gives up a GPU that has just failed with `status`, before anything is loaded. With "auto" it closes the
 * GPU, notes the thread's error message as the reason, and succeeds. If the GPU was named, it fails. */
Status model_reject_gpu(offload_model *model, Status status);
uint64_t model_vram_budget(const offload_model *model);
/* Makes both plans from model->facts. With "auto", a GPU that can take no layer is closed. */
Status model_plan_memories(offload_model *model, uint64_t vram_budget);
/* Makes a plan for the CPU alone. It changes nothing if it fails. */
Status model_plan_for_cpu(offload_model *model, PlanWishes wishes);
/* With "auto", refuses a GPU whose last self-test never ended. A GPU that was named is tested again. */
Status model_heed_crash(offload_model *model, const TestRecord *record, const GpuCard *card);
/* Compares the GPU with the CPU on the kernels that this model needs, unless it has passed before, and plans
 * again without those that it gets wrong. */
Status model_test_gpu(offload_model *model, const Observer *observer);
/* Allocates the GPU's memory, planning again with less for as long as it refuses. */
Status model_take_vram(offload_model *model);
/* Pins the RAM arena and creates the VRAM cache. The RAM cache must exist. */
Status model_start_vram_cache(offload_model *model, const Observer *observer);
/* Preloads experts into VRAM and RAM. */
Status model_fill_both_tiers(offload_model *model, const Observer *observer);
void model_note_devices(const offload_model *model);
void model_describe_gpu(const offload_model *model, offload_model_info *info);
/* Frees everything on the GPU. Call it before the RAM arena is destroyed, since it unpins that. */
void model_close_gpu(offload_model *model);

/* ---- After the GPU has failed ---- */

/* Tries to recover from a call that has just failed with `status`. If the GPU is to blame and the model could
 * move to the CPU, this succeeds, and the call may be made again; every session is then stale. `added_tokens`
 * is how many the call would add to them. */
Status model_recover(offload_model *model, Status status, size_t added_tokens);
/* Fails if the model has failed for good. */
Status model_check_usable(const offload_model *model);

/* Totals that only grow, from which a phase's statistics are taken. */
typedef struct {
    CacheCounters cache;
    VramCounters vram;
    uint64_t bytes_to_gpu, bytes_from_gpu, spot_checks;
    CheckCounters checks;
    double seconds;
} CounterSnapshot;

CounterSnapshot model_snapshot_counters(const offload_model *model);
/* Adds what has happened since `before` to the phase's statistics. `work` has a pass's seconds, or is NULL.
 */
void model_record(offload_model *model, offload_phase phase, const CounterSnapshot *before, uint32_t tokens,
                  const double *work);

#endif
