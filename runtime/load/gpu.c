/* A model's GPU: opening it, settling for the memory that it gives, and starting the VRAM tier. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cache/vram/pinned_ram.h"
#include "runtime/model.h"
#include "runtime/moe/spot_check.h"
#include "runtime/plan/slab_sizing.h"

enum { MAX_GPU_NUMBER = 999 };

/* By default this much VRAM stays free for the driver and other programs, at the cost of fewer slots. */
#define VRAM_HEADROOM (512 * MIB)
/* Even --vram leaves this much: the driver needs VRAM for the page tables of pinned RAM, and for launches. */
#define LEAST_VRAM_HEADROOM (128 * MIB)

/* With unified memory the GPU gets all but 1 / UNIFIED_HOST_SHARE of the budget, since experts are best run
 * there and RAM slots only bring them from the disk. */
enum { UNIFIED_HOST_SHARE = 8 };

Status gpu_number_from_name(const char *name, uint32_t *number) {
    *number = 0;
    if (!name || strcmp(name, "auto") == 0 || strcmp(name, "cuda") == 0)
        return STATUS_OK;
    char *end = NULL;
    unsigned long parsed = 0;
    if (strncmp(name, "cuda:", 5) == 0 && isdigit((unsigned char)name[5]))
        parsed = strtoul(name + 5, &end, 10);
    if (!end || *end != '\0' || parsed > MAX_GPU_NUMBER)
        return FAIL(STATUS_INVALID, "there is no device '%s'; use auto, cpu, cuda or cuda:N", name);
    *number = (uint32_t)parsed;
    return STATUS_OK;
}

void model_close_gpu(offload_model *model) {
    Gpu *gpu = model->gpu;
    if (!gpu)
        return;
    gpu->device.poll = NULL;
    ram_unpin(gpu, &model->pinned);
    model->all_pinned = false;
    gpu->ops->release(gpu, model->vram);
    vram_cache_destroy(model->vram_cache);
    spot_check_destroy(model->spot_check);
    arena_destroy(model->arenas[ON_GPU]);
    gpu->device.ops->destroy(&gpu->device);
    model->gpu = NULL;
    model->facts.gpu = NULL;
    model->vram = NULL;
    model->vram_cache = NULL;
    model->spot_check = NULL;
    model->arenas[ON_GPU] = NULL;
    model->gpu_plan = (GpuPlan){0};
}

Status model_reject_gpu(offload_model *model, Status status) {
    if (!model->automatic) {
        error_set("%s; or use --device cpu", error_message());
        return status == STATUS_NOT_FOUND ? STATUS_UNSUPPORTED : status;
    }
    snprintf(model->why_no_gpu, sizeof model->why_no_gpu, "%s", error_message());
    model_close_gpu(model);
    model->facts.keeps_tokens = false;
    return STATUS_OK;
}

/* Loading the kernels is the first part of the self-test, so a crash there is remembered too. */
static Status open_gpu(offload_model *model, uint32_t number) {
    GpuCard card;
    TRY(gpu_find(number, &card));
    TestRecord record = test_record_open(&card, NO_MODEL);
    Status status = model_heed_crash(model, &record, &card);
    if (status == STATUS_OK) {
        test_record_begin(&record);
        status = gpu_open(number, &model->gpu);
    }
    test_record_close(&record, status == STATUS_OK);
    TRY(status);
    return model->gpu->ops->free_bytes(model->gpu, &model->free_vram);
}

Status model_open_gpu(offload_model *model) {
    const char *name = model->options.device;
    if (name && strcmp(name, "cpu") == 0)
        return STATUS_OK;
    uint32_t number;
    TRY(gpu_number_from_name(name, &number));
    model->automatic = !name || strcmp(name, "auto") == 0;
    Status status = open_gpu(model, number);
    if (status == STATUS_IO && !model->gpu_fallback)
        model->gpu_fallback = "error";
    return status == STATUS_OK ? STATUS_OK : model_reject_gpu(model, status);
}

static bool has_unified_memory(const offload_model *model) {
    return model->gpu && model->gpu->card.unified;
}

static PlanWishes asked_wishes(const offload_model *model) {
    const offload_model_options *options = &model->options;
    return (PlanWishes){.budget = options->memory_bytes,
                        .slots = options->cache_slots,
                        .context = options->context,
                        .chunk = options->chunk};
}

/* What the driver calls free is no guide with unified memory: it leaves out the page cache. */
uint64_t model_vram_budget(const offload_model *model) {
    uint64_t wish = model->options.vram_bytes;
    if (has_unified_memory(model)) {
        uint64_t shared =
            subtract(plan_budget(&model->facts, asked_wishes(model)), model->facts.program_bytes);
        return wish > 0 ? min_u64(wish, shared) : shared - shared / UNIFIED_HOST_SHARE;
    }
    if (wish == 0 || wish > model->free_vram)
        return subtract(model->free_vram, VRAM_HEADROOM);
    return min_u64(wish, subtract(model->free_vram, LEAST_VRAM_HEADROOM));
}

static uint64_t an_eighth_less(uint64_t bytes) {
    return bytes - divide_up(bytes, 8);
}

Status model_plan_for_cpu(offload_model *model, PlanWishes wishes) {
    Network *network = model->network;
    Place places[COUNT_OF(network->placements)];
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        places[i] = network->placements[i].place;
        network->placements[i].place = ON_CPU;
    }
    PlanFacts facts = model->facts;
    facts.gpu = NULL;
    network->keeps_quantised_routers = false;
    Plan plan;
    Status status = plan_make(&facts, wishes, &plan);
    if (status != STATUS_OK) {
        for (size_t i = 0; i < COUNT_OF(places); i++)
            network->placements[i].place = places[i];
        return status;
    }
    if (model->options.prefetch != OFFLOAD_PREFETCH_OFF && plan.slots < layout_expert_count(&model->layout))
        network->keeps_quantised_routers =
            plan_spare(&facts, wishes, quantised_routers_bytes(network->quantised_routers), &plan);
    model->plan = plan;
    return STATUS_OK;
}

/* Plans RAM, and then the GPU's arena, once the layers have been placed. */
static Status plan_host_and_arenas(offload_model *model, PlanWishes wishes) {
    PlanFacts facts = model->facts;
    facts.program_bytes += model->gpu_plan.metadata_bytes;
    uint64_t shared_bytes = has_unified_memory(model) ? model->gpu_plan.budget : 0;
    facts.program_bytes += shared_bytes;
    TRY(plan_make(&facts, wishes, &model->plan));
    model->plan.program_bytes -= shared_bytes;
    plan_gpu_arena(&facts, &model->plan, &model->gpu_plan);
    return STATUS_OK;
}

Status model_plan_memories(offload_model *model, uint64_t vram_budget) {
    GpuWishes gpu_wishes = {.budget = vram_budget, .cpu_moe = model->options.cpu_moe || model->copies_failed};
    while (model->gpu) {
        PlanWishes wishes = asked_wishes(model);
        Status status = plan_gpu_layers(model->network, &model->facts, gpu_wishes, &wishes, &model->gpu_plan);
        if (status != STATUS_OK) {
            TRY(model_reject_gpu(model, status));
            break;
        }
        status = plan_host_and_arenas(model, wishes);
        if (status != STATUS_NO_MEMORY || !has_unified_memory(model))
            return status;
        /* The host lacks memory. The two share it, so a smaller budget for the GPU leaves more. */
        gpu_wishes.budget = an_eighth_less(gpu_wishes.budget);
    }
    return model_plan_for_cpu(model, asked_wishes(model));
}

/* Other programs may have taken VRAM since it was counted, and not all that is free can be had in one piece.
 */
Status model_take_vram(offload_model *model) {
    uint64_t wanted = model->gpu ? plan_gpu_bytes(&model->gpu_plan) : 0;
    while (model->gpu && !model->vram) {
        uint64_t bytes = plan_gpu_bytes(&model->gpu_plan);
        Status status = model->gpu->ops->allocate(model->gpu, bytes, &model->vram);
        if (status == STATUS_OK && bytes < wanted)
            report_note("the GPU refused %s of memory; using %s", size_text(wanted).text,
                        size_text(bytes).text);
        if (status != STATUS_OK && status != STATUS_NO_MEMORY) {
            model->gpu_fallback = "error";
            TRY(model_reject_gpu(model, status));
        }
        if (status != STATUS_OK)
            TRY(model_plan_memories(model, an_eighth_less(bytes)));
    }
    if (!model->gpu)
        return STATUS_OK;
    const GpuPlan *plan = &model->gpu_plan;
    return vram_arena_create(model->gpu, plan->arena,
                             (uint8_t *)model->vram + plan->dense_bytes + plan->upload_bytes,
                             &model->arenas[ON_GPU]);
}

static Region whole_arena(const offload_model *model) {
    ArenaShape shape = model->plan.arena;
    return (Region){arena_slab(model->arenas[ON_CPU], 0), shape.slabs * shape.slab_bytes};
}

Status model_start_vram_cache(offload_model *model, const Observer *observer) {
    const GpuPlan *plan = &model->gpu_plan;
    if (plan->upload_experts == 0)
        return STATUS_OK;
    TRY(spot_check_create(model->network, &model->layout, model->device, &model->spot_check));
    Region arena = whole_arena(model);
    TRY(ram_pin(model->gpu, arena, model->cpu.threads, observer, &model->pinned));
    model->all_pinned = model->pinned.size == arena.size;
    if (!model->all_pinned)
        report_note(
            "only %s of %s could be pinned; experts in the rest reach the GPU only during long prompts",
            size_text(model->pinned.size).text, size_text(arena.size).text);
    VramOptions options = {.gpu = model->gpu,
                           .slots = plan->slots,
                           .policy = model_policy(model),
                           .exclusive = model->plan.slots < layout_expert_count(&model->layout),
                           .upload_experts = plan->upload_experts,
                           .upload_memory = (uint8_t *)model->vram + plan->dense_bytes,
                           .pinned = model->pinned};
    return vram_cache_create(&model->layout, model->arenas[ON_GPU], model->cache, options,
                             &model->vram_cache);
}

Status model_fill_both_tiers(offload_model *model, const Observer *observer) {
    bool on_gpu[MAX_LAYERS];
    for (uint32_t i = 0; i < shape_all_layers(model->network->moe); i++)
        on_gpu[i] = network_place(model->network, model->network->expert_layers[i]) == ON_GPU;
    return vram_cache_fill(model->vram_cache, on_gpu, observer);
}

void model_note_devices(const offload_model *model) {
    const GpuPlan *plan = &model->gpu_plan;
    if (model->why_no_gpu[0] != '\0')
        report_note("using the CPU: %s", model->why_no_gpu);
    if (!model->gpu)
        return;
    if (has_unified_memory(model))
        report_note("the GPU shares the host's memory, so its %s are part of the budget of %s",
                    size_text(plan->budget).text, size_text(model->plan.budget).text);
    else if (model->options.vram_bytes > model_vram_budget(model))
        report_note("the GPU has only %s free; using %s", size_text(model->free_vram).text,
                    size_text(plan->budget).text);
    report_note("%s: %u of %u layers%s, and room for %u experts", model->gpu->card.model, plan->layers,
                model->network->layer_count,
                network_place(model->network, NO_LAYER) == ON_GPU ? " and the head" : "", plan->slots);
    if (plan->unsupported)
        report_note("%s has no GPU kernel, so what needs it runs on the CPU", plan->unsupported);
}

void model_describe_gpu(const offload_model *model, offload_model_info *info) {
    const GpuPlan *plan = &model->gpu_plan;
    ArenaShape arena = plan->arena;
    info->gpu_fallback = model->gpu_fallback;
    info->failed_kernel = model->failed_kernel;
    if (!model->gpu)
        return;
    info->failed_layers = plan->failed_layers;
    info->unified_memory = has_unified_memory(model);
    info->device = model->gpu->device.name;
    info->gpu_layers = plan->layers;
    info->unsupported_layers = plan->unsupported_layers;
    info->unsupported = plan->unsupported;
    info->vram_slots = plan->slots;
    info->gpu_head = network_place(model->network, NO_LAYER) == ON_GPU;
    info->pinned_memory = model->all_pinned;
    info->vram_bytes = plan->budget;
    info->vram_dense_bytes = plan->dense_bytes;
    info->vram_kv_bytes = arena.state_slabs * arena.slab_bytes;
    info->vram_scratch_bytes = arena.scratch_slabs * arena.slab_bytes + plan->upload_bytes;
    info->vram_slot_bytes = (arena.slabs - arena.state_slabs - arena.scratch_slabs) * arena.slab_bytes;
}
