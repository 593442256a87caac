/* Forecasts a planned model's speed from its hit rate and the speeds of a machine's parts. */
#ifndef RUNTIME_PLAN_FORECAST_H
#define RUNTIME_PLAN_FORECAST_H

#include "runtime/plan/hit_rate.h"
#include "runtime/plan/probe.h"

/* The speeds are in bytes a second. Each origin is "given", "measured", "assumed" or "modelled". */
typedef struct {
    double disk;
    double ram; /* at which the CPU gets through a decoded token's weights */
    GpuSpeeds gpu;
    const char *disk_origin, *ram_origin, *gpu_origin;
    KernelRates kernels; /* always this machine's; prompts on the CPU depend on them */
} MachineSpeeds;

/* Takes the speeds that `options` gives, and measures or assumes the others. `name` is the model's. */
Status machine_speeds_find(const offload_model *model, const char *name, const offload_plan_options *options,
                           MachineSpeeds *speeds);
/* Measures the CPU again for a model with other weight types, unless its speed was given. */
Status machine_speeds_adapt(const offload_model *model, MachineSpeeds *speeds);

/* Fills all that concerns decoding. `expert_scale` is 1, or else the size that the routed experts would have
 * in another type, as a share of their present size. */
void forecast_decoding(const offload_model *model, const MachineSpeeds *speeds, const HitCurve *curve,
                       double expert_scale, offload_forecast *forecast);
void forecast_prompts(const offload_model *model, const MachineSpeeds *speeds, offload_forecast *forecast);

#endif
