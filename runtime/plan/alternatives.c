/* Forecasts what would help: more RAM or VRAM, a faster disk, and other quantisations. Each alternative
 * changes one thing, and is planned on a shallow copy of the model. */
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/plan/planner.h"

/* A good PCIe 4 NVMe disk. */
#define FAST_DISK_SPEED 7e9
/* A change of hardware is listed only if it multiplies the speed by this much. */
#define LEAST_GAIN 1.03
/* A type is suggested only if it shrinks the experts to this share of their size. */
#define MOST_SIZE_RATIO 0.85
enum { MOST_SMALLER_TYPES = 2 };

/* The type of the experts, and the name of the usual GGUF that has it. */
static const struct {
    WeightType type;
    const char *file_type;
} SMALLER_TYPES[] = {{TYPE_Q4_K, "Q4_K_M"}, {TYPE_Q3_K, "Q3_K_S"}, {TYPE_IQ2_S, "IQ2_M"}};

static uint64_t file_bytes(const ModelSource *source, const ExpertLayout *layout) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < source->file_count; i++)
        bytes += source->files[i]->size;
    /* Assumed weights grow with each tensor that is looked up, and each layer's first expert is looked up
     * twice. */
    if (source->config_only && layout->class_count > 0)
        bytes -= layout->total_bytes / layout->shape.experts;
    return bytes;
}

/* The copy borrows all that the model points to, so it must not be closed. It has the model's budgets. */
static void copy_model(const offload_model *model, offload_model *copy) {
    memcpy(copy, model, sizeof *copy);
    copy->facts.layout = &copy->layout;
    copy->options.memory_bytes = model->plan.budget;
    copy->options.cache_slots = 0;
    copy->automatic = false; /* or else a GPU that holds no layer would be closed */
}

static Status add_if_faster(offload_plan *plan, const offload_forecast *forecast) {
    double present = plan->forecasts[0].decode_tokens_per_second;
    if (forecast->decode_tokens_per_second < LEAST_GAIN * present)
        return STATUS_OK;
    return plan_add_forecast(plan, forecast);
}

static Status add_budgets(offload_plan *plan, const char *change, uint64_t ram, uint64_t vram) {
    /* Planning places the network's layers, so the network is put back as it was afterwards. */
    Network *placed = malloc(sizeof *placed);
    if (!placed)
        return FAIL_NO_MEMORY();
    *placed = *plan->model->network;
    offload_model copy;
    copy_model(plan->model, &copy);
    copy.options.memory_bytes = ram;
    offload_forecast forecast = {.change = change};
    if (model_plan_memories(&copy, vram) == STATUS_OK)
        forecast_decoding(&copy, &plan->speeds, &plan->curve, 1, &forecast);
    *plan->model->network = *placed;
    free(placed);
    return add_if_faster(plan, &forecast);
}

static Status add_hardware(offload_plan *plan) {
    const offload_model *model = plan->model;
    uint64_t ram = model->plan.budget;
    uint64_t vram = model->gpu_plan.budget;
    TRY(add_budgets(plan, "ram", 2 * ram, vram));
    bool twice_is_not_enough = plan->forecasts[plan->forecast_count - 1].hit_rate < 1;
    if (twice_is_not_enough)
        TRY(add_budgets(plan, "ram", 4 * ram, vram));
    if (model->gpu && !model->gpu->card.unified)
        TRY(add_budgets(plan, "vram", ram, 2 * vram));

    MachineSpeeds speeds = plan->speeds;
    speeds.disk = fmax(FAST_DISK_SPEED, 2 * speeds.disk);
    offload_forecast forecast = {.change = "disk"};
    forecast_decoding(model, &speeds, &plan->curve, 1, &forecast);
    return add_if_faster(plan, &forecast);
}

static Status forecast_weights(const offload_plan *plan, ModelWeights *weights, offload_forecast *forecast) {
    offload_model copy;
    copy_model(plan->model, &copy);
    ModelWeights borrowed = *weights;
    model_weights_swap(&copy, &borrowed);
    TRY(model_plan_memories(&copy, plan->model->gpu_plan.budget));
    /* A repository may hold different models, and a CPU device is made for one model's widest matrix. */
    copy.cpu.max_columns = copy.network->max_columns;
    TRY(cpu_device_create(&copy.cpu, &copy.device));
    MachineSpeeds speeds = plan->speeds;
    Status status = machine_speeds_adapt(&copy, &speeds);
    if (status == STATUS_OK)
        forecast_decoding(&copy, &speeds, &plan->curve, 1, forecast);
    copy.device->ops->destroy(copy.device);
    return status;
}

/* A quantisation that cannot run still gets its row, and a note says why. */
static Status add_quantisation(offload_plan *plan, const char *name, const char *type,
                               offload_forecast forecast) {
    ModelWeights weights;
    Status status = model_weights_open(name, type, plan->model->network->kv_type, &weights);
    if (status == STATUS_OK) {
        forecast.file_bytes = file_bytes(weights.source, &weights.layout);
        status = forecast_weights(plan, &weights, &forecast);
    }
    if (status != STATUS_OK)
        report_note("no forecast for %s: %s", forecast.quant, error_message());
    model_weights_close(&weights);
    return plan_add_forecast(plan, &forecast);
}

static Status add_repository_quants(offload_plan *plan, const char *name) {
    for (const HubQuant *quant = plan->quants; quant < plan->quants + plan->quant_count; quant++) {
        char spec[PATH_MAX];
        snprintf(spec, sizeof spec, "%s:%s", name, quant->name);
        offload_forecast forecast = {
            .change = "repository_quant", .quant = quant->name, .file_bytes = quant->bytes};
        TRY(add_quantisation(plan, spec, NULL, forecast));
    }
    return STATUS_OK;
}

/* A model that has weights cannot be built again in another type, so only its experts are scaled. */
static Status add_scaled_experts(offload_plan *plan, const char *type, double scale) {
    const offload_model *model = plan->model;
    uint64_t saved = (uint64_t)((1 - scale) * (double)model->layout.total_bytes);
    offload_forecast forecast = {.change = "expert_type",
                                 .quant = type,
                                 .file_bytes = subtract(file_bytes(model->source, &model->layout), saved)};
    forecast_decoding(model, &plan->speeds, &plan->curve, scale, &forecast);
    return plan_add_forecast(plan, &forecast);
}

/* A type can hold only rows that are whole blocks. */
static bool experts_fit_blocks(const Network *network, const TypeTraits *traits) {
    for (const Workload *load = network->workloads; load; load = load->next)
        if (load->kind == WORKLOAD_EXPERT && load->matrix.columns % traits->block_values != 0)
            return false;
    return true;
}

/* Returns the bytes that a value of the routed experts takes, on average. */
static double bytes_per_expert_value(const Network *network) {
    double values = 0;
    double bytes = 0;
    for (const Workload *load = network->workloads; load; load = load->next) {
        if (load->kind != WORKLOAD_EXPERT)
            continue;
        values += (double)load->matrix.rows * load->matrix.columns;
        bytes += (double)stored_matrix_bytes(&load->matrix);
    }
    return bytes / values;
}

static Status add_smaller_types(offload_plan *plan, const char *name) {
    const offload_model *model = plan->model;
    size_t added = 0;
    for (size_t i = 0; i < COUNT_OF(SMALLER_TYPES) && added < MOST_SMALLER_TYPES; i++) {
        const TypeTraits *traits = type_traits(SMALLER_TYPES[i].type);
        double scale =
            (double)traits->block_bytes / traits->block_values / bytes_per_expert_value(model->network);
        /* Rows that are not whole blocks fall back to a type of 4 bits or more, so only the first type helps.
         */
        if (scale > MOST_SIZE_RATIO || (i > 0 && !experts_fit_blocks(model->network, traits)))
            continue;
        added++;
        const char *file_type = SMALLER_TYPES[i].file_type;
        if (model->source->config_only)
            TRY(add_quantisation(plan, name, file_type,
                                 (offload_forecast){.change = "type", .quant = file_type}));
        else
            TRY(add_scaled_experts(plan, traits->name, scale));
    }
    return STATUS_OK;
}

Status plan_add_alternatives(offload_plan *plan, const char *name) {
    plan->forecasts[0].file_bytes = file_bytes(plan->model->source, &plan->model->layout);
    TRY(add_hardware(plan));
    if (plan->quant_count > 0)
        return add_repository_quants(plan, name);
    return plan->model->layout.class_count > 0 ? add_smaller_types(plan, name) : STATUS_OK;
}
