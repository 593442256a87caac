#include "runtime/plan/plan_gpu.h"

#include <string.h>

#include "cache/vram/vram_cache.h"
#include "runtime/forward/recording.h"
#include "runtime/layers/draft_head.h"
#include "runtime/moe/spot_check.h"
#include "runtime/plan/slab_sizing.h"

enum {
    USEFUL_CHUNK = 256, /* a layer goes to the CPU sooner than the default chunk falls below this */
    UPLOAD_SHARE = 32,  /* each half of the upload memory takes at most this part of the budget */
};

/* Enough for one upload to keep a bus busy for a millisecond or more. */
#define UPLOAD_BYTES (32 * MIB)

/* A layer's `operations` has a bit for each entry of DeviceOps that it needs, so the table is read as an
 * array. */
static const char *missing_operation(const Network *network, const Gpu *gpu, int layer) {
    void (*table[OPERATION_COUNT])(void);
    memcpy(table, gpu->device.ops, sizeof table);
    for (size_t i = 0; i < OPERATION_COUNT; i++)
        if ((network->placements[layer + 1].operations >> i & 1) && !table[i])
            return network->operation_names[i];
    return NULL;
}

const char *gpu_missing_kernel(const Network *network, const Gpu *gpu, int layer) {
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        if (resident->layer == layer && resident->matrix &&
            !gpu->ops->has_weight_type(resident->matrix->type))
            return type_traits(resident->matrix->type)->name;
    for (uint32_t i = 0; i < network->stateful_count; i++)
        if (network->state_layers[i] == layer && !gpu->ops->has_kv_type(network->kv_type))
            return kv_flag(network->kv_type);
    return missing_operation(network, gpu, layer);
}

static const char *missing_expert_type(const Network *network, const Gpu *gpu) {
    for (const Workload *load = network->workloads; load; load = load->next)
        if (load->kind == WORKLOAD_EXPERT && !gpu->ops->has_weight_type(load->matrix.type))
            return type_traits(load->matrix.type)->name;
    return NULL;
}

/* A draft head uses the model's final norm and output matrix, so it runs where they do. */
static void place_heads(Network *network, Place place) {
    network->placements[NO_LAYER + 1].place = place;
    if (network_has_draft_head(network))
        network->placements[network->layer_count + 1].place = place;
}

static bool draft_head_needs_cpu(const Network *network, const Gpu *gpu) {
    int layer = (int)network->layer_count;
    return network_has_draft_head(network) &&
           (gpu_missing_kernel(network, gpu, layer) || network->placements[layer + 1].failed_kernel);
}

/* Returns the end of the run of layers that starts at `first` and must share one device. */
static int group_end(const Network *network, int first) {
    int end = first + 1;
    while (end < (int)network->layer_count && network->placements[end + 1].follows_previous)
        end++;
    return end;
}

/* Where one layer of a group cannot run on the GPU, the others join it on the CPU. */
static void keep_groups_together(Network *network, GpuPlan *plan) {
    for (int first = 0; first < (int)network->layer_count; first = group_end(network, first)) {
        int end = group_end(network, first);
        int on_gpu = 0;
        for (int layer = first; layer < end; layer++)
            if (network_place(network, layer) == ON_GPU)
                on_gpu++;
        if (on_gpu == end - first)
            continue;
        plan->layers -= (uint32_t)on_gpu;
        for (int layer = first; layer < end; layer++)
            network->placements[layer + 1].place = ON_CPU;
    }
}

static void place_all_that_can_run(Network *network, const Gpu *gpu, GpuPlan *plan) {
    plan->layers = 0;
    plan->unsupported_layers = 0;
    plan->failed_layers = 0;
    for (int layer = NO_LAYER; layer < (int)network->layer_count; layer++) {
        Placement *placement = &network->placements[layer + 1];
        const char *missing = gpu_missing_kernel(network, gpu, layer);
        placement->place = missing || placement->failed_kernel ? ON_CPU : ON_GPU;
        if (!plan->unsupported)
            plan->unsupported = missing;
        if (layer == NO_LAYER)
            continue;
        if (missing)
            plan->unsupported_layers++;
        else if (placement->failed_kernel)
            plan->failed_layers++;
        else
            plan->layers++;
    }
    place_heads(network, draft_head_needs_cpu(network, gpu) ? ON_CPU : network_place(network, NO_LAYER));
    keep_groups_together(network, plan);
}

uint32_t layers_with_gpu_experts(const Network *network) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < shape_all_layers(network->moe) && !network->experts_on_cpu; i++)
        if (network_place(network, network->expert_layers[i]) == ON_GPU)
            count++;
    return count;
}

static uint64_t arena_slabs(SlabSizing sizing, const GpuPlan *plan) {
    return min_u64(subtract(plan->budget, plan->dense_bytes + plan->upload_bytes) / sizing.slab_bytes,
                   UINT32_MAX);
}

static uint64_t reserved_slabs(ArenaShape shape) {
    return (uint64_t)shape.state_slabs + shape.scratch_slabs;
}

/* Sizes the layers that are placed now, and returns the least budget that they need. */
static uint64_t size_placement(const PlanFacts *facts, PlanWishes *wishes, GpuPlan *plan) {
    SlabSizing sizing = sizing_finest(facts, ON_GPU);
    plan->dense_bytes = network_vram_bytes(facts->network);
    plan->upload_experts = 0;
    if (layers_with_gpu_experts(facts->network) > 0) {
        uint64_t fit = min_u64(UPLOAD_BYTES, plan->budget / UPLOAD_SHARE) / facts->layout->largest_slot;
        plan->upload_experts = min_u64(max_u64(fit, 1), MAX_ARRIVALS);
    }
    plan->upload_bytes = vram_cache_upload_bytes(facts->layout, plan->upload_experts);
    wishes->most_context = 0; /* longest_context must not see the limit of an earlier placement */
    wishes->most_context =
        sizing_most_tokens(sizing, sizing_state_slabs, plan->budget / CONTEXT_SHARE / sizing.slab_bytes,
                           shortest_context(facts, *wishes), longest_context(facts, *wishes));
    wishes->most_chunk = min_u64(wishes->chunk ? wishes->chunk : USEFUL_CHUNK, wishes->most_context);
    return plan->dense_bytes + plan->upload_bytes +
           reserved_slabs(sizing_shape(sizing, wishes->most_context, wishes->most_chunk)) * sizing.slab_bytes;
}

/* Moves layers to the CPU until the rest fit. It takes them from the start, so that activations cross the bus
 * only once each way. Returns the least budget of the last placement tried. */
static uint64_t shed_layers(Network *network, const PlanFacts *facts, PlanWishes *wishes, GpuPlan *plan) {
    uint64_t least = size_placement(facts, wishes, plan);
    for (int layer = 0; least > plan->budget && plan->layers > 1; layer = group_end(network, layer)) {
        if (network_place(network, layer) == ON_CPU)
            continue;
        int end = group_end(network, layer);
        if ((uint32_t)(end - layer) == plan->layers)
            break;
        for (int moved = layer; moved < end; moved++)
            network->placements[moved + 1].place = ON_CPU;
        plan->layers -= (uint32_t)(end - layer);
        least = size_placement(facts, wishes, plan);
    }
    return least;
}

/* Lets the default chunk grow into the VRAM that is left. Half the arena stays with the slots, as in RAM. */
static void raise_chunk(const PlanFacts *facts, PlanWishes *wishes, const GpuPlan *plan) {
    SlabSizing sizing = sizing_finest(facts, ON_GPU);
    uint64_t slabs = arena_slabs(sizing, plan);
    uint64_t spare = slabs - sizing_state_slabs(sizing, wishes->most_context);
    if (!wishes->chunk)
        wishes->most_chunk = sizing_most_tokens(
            sizing, sizing_scratch_slabs, plan->upload_experts ? min_u64(spare, slabs / 2) : spare,
            wishes->most_chunk, min_u64(MAX_DEFAULT_CHUNK, wishes->most_context));
}

Status plan_gpu_layers(Network *network, const PlanFacts *facts, GpuWishes gpu_wishes, PlanWishes *wishes,
                       GpuPlan *plan) {
    *plan = (GpuPlan){.budget = gpu_wishes.budget,
                      .unsupported = gpu_wishes.cpu_moe ? NULL : missing_expert_type(network, facts->gpu)};
    network->experts_on_cpu = gpu_wishes.cpu_moe || plan->unsupported;
    place_all_that_can_run(network, facts->gpu, plan);
    if (plan->layers == 0 && plan->failed_layers > 0)
        return FAIL(STATUS_IO, "every layer needs a kernel that GPU %u gets wrong", facts->gpu->card.number);
    if (plan->layers == 0)
        return FAIL(STATUS_UNSUPPORTED, "every layer of %s needs %s, which has no GPU kernel",
                    facts->model_path, plan->unsupported);
    uint64_t least = shed_layers(network, facts, wishes, plan);
    if (least > plan->budget) {
        /* Not one layer fits beside the head, so try again with the head on the CPU. */
        place_all_that_can_run(network, facts->gpu, plan);
        place_heads(network, ON_CPU);
        least = shed_layers(network, facts, wishes, plan);
    }
    if (least > plan->budget)
        return FAIL(STATUS_NO_MEMORY, "%s of VRAM holds no layer of %s, which takes at least %s",
                    size_text(plan->budget).text, facts->model_path, size_text(least).text);
    raise_chunk(facts, wishes, plan);
    SlabSizing sizing = sizing_finest(facts, ON_GPU);
    ArenaShape most = {.slab_bytes = sizing.slab_bytes, .slabs = (uint32_t)arena_slabs(sizing, plan)};
    plan->metadata_bytes = most.slabs * sizeof(uint64_t);
    if (facts->gpu->graph)
        plan->metadata_bytes += facts->gpu->graph->reserved_bytes(recording_most_launches(network));
    if (plan->upload_experts > 0)
        plan->metadata_bytes +=
            vram_cache_bytes(facts->layout, most) + spot_check_bytes(network, facts->layout, facts->device);
    return STATUS_OK;
}

void plan_gpu_arena(const PlanFacts *facts, const Plan *host, GpuPlan *plan) {
    SlabSizing finest = sizing_finest(facts, ON_GPU);
    SlabSizing best = finest;
    SlabSizing sizing;
    uint32_t experts = layers_with_gpu_experts(facts->network) * facts->layout->shape.experts;
    plan->slots = experts ? sizing_most_slots(finest, arena_slabs(finest, plan)) : 0;
    for (uint32_t i = 0; plan->slots < experts && sizing_candidate(finest, i, &sizing); i++) {
        uint64_t slabs = arena_slabs(sizing, plan);
        if (slabs < LEAST_SLABS || slabs < reserved_slabs(sizing_shape(sizing, host->context, host->chunk)) ||
            sizing_most_slots(sizing, slabs) <= plan->slots)
            continue;
        best = sizing;
        plan->slots = sizing_most_slots(sizing, slabs);
    }
    plan->slots = min_u64(plan->slots, experts);
    plan->arena = sizing_shape(best, host->context, host->chunk);
    uint64_t useful = reserved_slabs(plan->arena) +
                      (experts ? layout_slabs_for_any_slots(facts->layout, best.slab_bytes, experts) : 0);
    plan->arena.slabs = (uint32_t)min_u64(arena_slabs(best, plan), useful);
}
