/* A model's GPU: opening it, settling for the memory that it gives, and starting the VRAM tier. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cache/pinned_ram.h"
#include "runtime/cut.h"
#include "runtime/model.h"

enum { MAX_GPU_NUMBER = 999 };

#define VRAM_HEADROOM (512 * MIB)
/* Even --vram leaves this much: the driver needs VRAM for the page tables of pinned RAM, and for launches. */
#define LEAST_VRAM_HEADROOM (128 * MIB)

static bool is_automatic(const offload_model *model) {
    return !model->options.device || strcmp(model->options.device, "auto") == 0;
}

static Status parse_device(const char *name, uint32_t *number) {
    if (strcmp(name, "cuda") == 0)
        return STATUS_OK;
    char *end = NULL;
    unsigned long parsed =
        strncmp(name, "cuda:", 5) == 0 && isdigit((unsigned char)name[5]) ? strtoul(name + 5, &end, 10) : 0;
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
    gpu->ops->release(gpu, model->vram);
    vram_cache_destroy(model->vram_cache);
    arena_destroy(model->arenas[ON_GPU]);
    gpu->device.ops->destroy(&gpu->device);
    model->gpu = model->facts.gpu = NULL;
}

/* For the failure that has just set the thread's message. A device that was named is refused instead. */
static Status fall_back(offload_model *model, Status status) {
    if (!is_automatic(model)) {
        error_set("%s; or use --device cpu", error_message());
        return status == STATUS_NOT_FOUND ? STATUS_UNSUPPORTED : status;
    }
    snprintf(model->why_no_gpu, sizeof model->why_no_gpu, "%s", error_message());
    model_close_gpu(model);
    model->gpu_plan = (GpuPlan){0};
    for (size_t i = 0; model->network && i < COUNT_OF(model->network->placements); i++)
        model->network->placements[i].place = ON_CPU;
    return STATUS_OK;
}

Status model_open_gpu(offload_model *model) {
    uint32_t number = 0;
    if (!is_automatic(model) && strcmp(model->options.device, "cpu") == 0)
        return STATUS_OK;
    if (!is_automatic(model))
        TRY(parse_device(model->options.device, &number));
    Status status = gpu_open(number, &model->gpu);
    if (status == STATUS_OK)
        status = model->gpu->ops->free_bytes(model->gpu, &model->free_vram);
    return status == STATUS_OK ? STATUS_OK : fall_back(model, status);
}

uint64_t model_vram_budget(const offload_model *model) {
    uint64_t wish = model->options.vram_bytes;
    if (wish == 0 || wish > model->free_vram)
        return subtract(model->free_vram, VRAM_HEADROOM);
    return min_u64(wish, subtract(model->free_vram, LEAST_VRAM_HEADROOM));
}

static bool looks_ahead(const offload_model *model) {
    return model->options.prefetch != OFFLOAD_PREFETCH_OFF &&
           model->plan.slots < layout_expert_count(&model->layout);
}

Status model_plan_memories(offload_model *model, uint64_t vram_budget) {
    const offload_model_options *options = &model->options;
    PlanWishes asked = {options->memory_bytes, options->cache_slots, options->context,
                        .chunk = options->chunk};
    PlanWishes wishes = asked;
    model->network->keeps_sketches = false;
    Status status =
        model->gpu ? plan_gpu_layers(model->network, &model->facts,
                                     (GpuWishes){vram_budget, options->cpu_moe}, &wishes, &model->gpu_plan)
                   : STATUS_OK;
    if (status != STATUS_OK)
        TRY(fall_back(model, status));
    PlanFacts facts = model->facts;
    facts.program_bytes += model->gpu_plan.books_bytes;
    TRY(plan_make(&facts, model->gpu ? wishes : asked, &model->plan));
    if (model->gpu)
        plan_gpu_arena(&facts, &model->plan, &model->gpu_plan);
    else if (looks_ahead(model))
        model->network->keeps_sketches =
            plan_spare(&facts, asked, sketches_bytes(model->network->sketches), &model->plan);
    return STATUS_OK;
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
        if (status != STATUS_OK && status != STATUS_NO_MEMORY)
            TRY(fall_back(model, status));
        if (status != STATUS_OK)
            TRY(model_plan_memories(model, bytes - divide_up(bytes, 8)));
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

bool model_is_all_pinned(const offload_model *model) {
    return model->vram_cache && model->pinned.size == whole_arena(model).size;
}

Status model_start_vram_cache(offload_model *model, const Observer *observer) {
    const GpuPlan *plan = &model->gpu_plan;
    if (plan->upload_experts == 0)
        return STATUS_OK;
    Region arena = whole_arena(model);
    TRY(ram_pin(model->gpu, arena, model->cpu.threads, observer, &model->pinned));
    if (model->pinned.size < arena.size)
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
    for (uint32_t i = 0; i < model->network->moe.layers; i++)
        on_gpu[i] = network_place(model->network, model->network->expert_layers[i]) == ON_GPU;
    return vram_cache_fill(model->vram_cache, on_gpu, observer);
}

void model_note_devices(const offload_model *model) {
    const GpuPlan *plan = &model->gpu_plan;
    if (model->why_no_gpu[0] != '\0')
        report_note("using the CPU: %s", model->why_no_gpu);
    if (!model->gpu)
        return;
    if (model->options.vram_bytes > model_vram_budget(model))
        report_note("the GPU has only %s free; using %s", size_text(model->free_vram).text,
                    size_text(plan->budget).text);
    report_note("%s: %u of %u layers%s, and room for %u experts", model->gpu->card.model, plan->layers,
                model->network->layer_count,
                network_place(model->network, -1) == ON_GPU ? " and the head" : "", plan->slots);
    if (plan->unsupported)
        report_note("%s has no GPU kernel, so what needs it runs on the CPU", plan->unsupported);
}

void model_describe_gpu(const offload_model *model, offload_model_info *info) {
    const GpuPlan *plan = &model->gpu_plan;
    ArenaShape arena = plan->arena;
    if (!model->gpu)
        return;
    info->device = model->gpu->device.name;
    info->gpu_layers = plan->layers;
    info->unsupported_layers = plan->unsupported_layers;
    info->unsupported = plan->unsupported;
    info->vram_slots = plan->slots;
    info->gpu_head = network_place(model->network, -1) == ON_GPU;
    info->pinned_memory = model_is_all_pinned(model);
    info->vram_bytes = plan->budget;
    info->vram_dense_bytes = plan->dense_bytes;
    info->vram_kv_bytes = arena.state_slabs * arena.slab_bytes;
    info->vram_scratch_bytes = arena.scratch_slabs * arena.slab_bytes + plan->upload_bytes;
    info->vram_slot_bytes = (arena.slabs - arena.state_slabs - arena.scratch_slabs) * arena.slab_bytes;
}
