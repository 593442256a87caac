/* The public calls that plan a model without loading it. */
#include "runtime/plan/planner.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/assumed.h"
#include "formats/locate.h"
#include "io/base/machine.h"
#include "runtime/models/families.h"
#include "runtime/plan/modelled_gpu.h"

/* No model's dense weights come near this budget. */
#define UNLIMITED_BUDGET (65536 * GIB)

Status model_weights_open(const char *name, const char *type, KvType kv_type, ModelWeights *weights) {
    *weights = (ModelWeights){0};
    TRY(locate_headers(name, SOURCE_PLAN, &weights->source));
    if (type)
        TRY(assumed_weights_quantise(weights->source, type));
    TRY(network_build(weights->source, NULL, kv_type, &weights->network));
    return layout_init(&weights->layout, weights->network->moe, weights->network->experts);
}

void model_weights_close(ModelWeights *weights) {
    layout_release(&weights->layout);
    network_destroy(weights->network);
    source_close(weights->source);
}

void model_weights_swap(offload_model *model, ModelWeights *weights) {
    ModelWeights own = {.source = model->source, .network = model->network, .layout = model->layout};
    model->source = weights->source;
    model->network = weights->network;
    model->layout = weights->layout;
    model->facts.model_path = model->source->path;
    model->facts.network = model->network;
    *weights = own;
}

Status plan_add_forecast(offload_plan *plan, const offload_forecast *forecast) {
    offload_forecast *forecasts = reallocarray(plan->forecasts, plan->forecast_count + 1, sizeof *forecasts);
    if (!forecasts)
        return FAIL_NO_MEMORY();
    plan->forecasts = forecasts;
    forecasts[plan->forecast_count++] = *forecast;
    return STATUS_OK;
}

static Status make_forecast(offload_plan *plan, const char *name, const offload_plan_options *options,
                            offload_forecast *forecast) {
    const offload_model *model = plan->model;
    model_note_devices(model);
    TRY(hit_curve_find(model, options->trace, &plan->curve));
    TRY(machine_speeds_find(model, name, options, &plan->speeds));
    *forecast = (offload_forecast){0};
    forecast_decoding(model, &plan->speeds, &plan->curve, 1, forecast);
    forecast_prompts(model, &plan->speeds, forecast);
    return STATUS_OK;
}

offload_status offload_model_plan(const char *name, const offload_model_options *options,
                                  offload_model_info *info, offload_forecast *forecast) {
    offload_plan plan = {0};
    offload_forecast ours;
    Status status = model_describe(name, options, false, &plan.model);
    if (status == STATUS_OK)
        status = (Status)offload_model_get_info(plan.model, info);
    if (status == STATUS_OK && forecast) {
        status = make_forecast(&plan, name, &(offload_plan_options){0}, &ours);
        if (status == STATUS_OK)
            status = struct_export(forecast, &ours, sizeof ours, "offload_forecast");
    }
    offload_model_close(plan.model);
    return public_status(status);
}

static Status check_speeds(const offload_plan_options *options) {
    double speeds[] = {options->disk_bytes_per_second, options->ram_bytes_per_second,
                       options->gpu_bytes_per_second};
    for (size_t i = 0; i < COUNT_OF(speeds); i++)
        if (!isfinite(speeds[i]) || speeds[i] < 0)
            return FAIL(STATUS_INVALID, "a speed must be a positive number, or 0 to measure it");
    return STATUS_OK;
}

/* Reads the model's headers. Its type and its GPU are yet to be settled, so it is planned on the CPU and with
 * no limit for now. */
static Status describe_without_limits(offload_plan *plan, const char *name, offload_model_options options) {
    options.device = "cpu";
    options.memory_bytes = UNLIMITED_BUDGET;
    options.cache_slots = 0;
    Status status = model_describe(name, &options, false, &plan->model);
    if (status == STATUS_OK || plan->quant_count == 0)
        return status;
    /* The repository has no default quant, or one that cannot be used. The one in the middle stands in. */
    char spec[PATH_MAX];
    snprintf(spec, sizeof spec, "%s:%s", name, plan->quants[plan->quant_count / 2].name);
    report_note("planning %s in full", spec);
    return model_describe(spec, &options, false, &plan->model);
}

static Status assume_type(offload_model *model, const char *name, const char *type) {
    ModelWeights weights;
    Status status = model_weights_open(name, type, model->network->kv_type, &weights);
    if (status == STATUS_OK) {
        model_weights_swap(model, &weights);
        assumed_weights_note(model->source, model->network->moe.layers > 0);
    }
    model_weights_close(&weights);
    return status;
}

/* A budget of VRAM is for a modelled GPU if this machine has none, or if the GPU's speed is given too. */
static Status open_or_model_gpu(offload_model *model, const offload_plan_options *options) {
    const char *device = model->options.device;
    if (model->options.vram_bytes == 0 || (device && strcmp(device, "cpu") == 0))
        return model_open_gpu(model);
    uint32_t number;
    GpuCard card;
    TRY(gpu_number_from_name(device, &number));
    if (options->gpu_bytes_per_second == 0 && gpu_find(number, &card) == STATUS_OK)
        return model_open_gpu(model);
    model->automatic = !device || strcmp(device, "auto") == 0;
    model->free_vram = UINT64_MAX;
    return modelled_gpu_create(model->device, &model->gpu);
}

static Status create_plan(offload_plan *plan, const char *name, const offload_model_options *asked_model,
                          const offload_plan_options *asked_plan) {
    offload_model_options model_options;
    offload_plan_options options;
    TRY(struct_import(&model_options, sizeof model_options, asked_model, "offload_model_options"));
    TRY(struct_import(&options, sizeof options, asked_plan, "offload_plan_options"));
    TRY(check_speeds(&options));
    model_options.size = sizeof model_options;
    char repository[HUB_BARE_SPEC_BYTES];
    bool lists_quants = hub_names_only_repository(name, repository);
    if (lists_quants)
        name = repository;
    /* A model that is in the cache can be planned without the hub, so a failure here loses only the list. */
    if (lists_quants && hub_list_quants(name, &plan->quants, &plan->quant_count) != STATUS_OK)
        report_note("cannot list the repository's quants: %s", error_message());

    uint64_t earlier_peak = process_peak_resident_bytes();
    TRY(describe_without_limits(plan, name, model_options));
    offload_model *model = plan->model;
    model->options = model_options;
    if (options.type)
        TRY(assume_type(model, name, options.type));
    TRY(open_or_model_gpu(model, &options));
    if (options.gpu_bytes_per_second > 0 && !model->gpu)
        report_note("--gpu-speed has no effect without a GPU; give --vram to plan for one");
    TRY(model_make_plan(model, earlier_peak));

    offload_forecast forecast;
    TRY(make_forecast(plan, name, &options, &forecast));
    TRY(plan_add_forecast(plan, &forecast));
    return plan_add_alternatives(plan, name);
}

offload_status offload_plan_create(const char *name, const offload_model_options *model_options,
                                   const offload_plan_options *options, offload_plan **plan) {
    *plan = calloc(1, sizeof **plan);
    Status status = *plan ? create_plan(*plan, name, model_options, options) : FAIL_NO_MEMORY();
    if (status != STATUS_OK) {
        offload_plan_destroy(*plan);
        *plan = NULL;
    }
    return public_status(status);
}

void offload_plan_destroy(offload_plan *plan) {
    if (!plan)
        return;
    offload_model_close(plan->model);
    hub_free_quants(plan->quants, plan->quant_count);
    free(plan->forecasts);
    free(plan);
}

const offload_model *offload_plan_model(const offload_plan *plan) {
    return plan->model;
}

size_t offload_plan_forecast_count(const offload_plan *plan) {
    return plan->forecast_count;
}

offload_status offload_plan_get_forecast(const offload_plan *plan, size_t index, offload_forecast *forecast) {
    if (index >= plan->forecast_count)
        return public_status(
            FAIL(STATUS_INVALID, "there is no forecast %zu; the plan has %zu", index, plan->forecast_count));
    return public_status(
        struct_export(forecast, &plan->forecasts[index], sizeof *forecast, "offload_forecast"));
}
