/* An offload_plan: a model that is planned but not loaded, its forecast, and those of some alternatives. */
#ifndef RUNTIME_PLAN_PLANNER_H
#define RUNTIME_PLAN_PLANNER_H

#include "formats/hub/hub.h"
#include "runtime/plan/forecast.h"

struct offload_plan {
    offload_model *model;
    MachineSpeeds speeds;
    HitCurve curve;
    HubQuant *quants; /* of an hf: repository that was named without one */
    size_t quant_count;
    offload_forecast *forecasts; /* the first is for the model and the machine as they were asked for */
    size_t forecast_count;
};

/* The part of a model that depends on its quantisation. */
typedef struct {
    ModelSource *source;
    Network *network;
    ExpertLayout layout;
} ModelWeights;

/* Reads a model's headers. `type` is NULL, or the quantisation to assume for a config. Close the weights even
 * after a failure. */
Status model_weights_open(const char *name, const char *type, KvType kv_type, ModelWeights *weights);
void model_weights_close(ModelWeights *weights);
/* Exchanges the model's weights with these. The model must be planned again afterwards. */
void model_weights_swap(offload_model *model, ModelWeights *weights);

/* Appends a copy of the forecast to the plan's list. */
Status plan_add_forecast(offload_plan *plan, const offload_forecast *forecast);
/* Adds forecasts for more memory, a faster disk and other quantisations. `name` is as the user gave it. */
Status plan_add_alternatives(offload_plan *plan, const char *name);

#endif
