/* --plan, which offload-run and offload-serve share. Functions that return an int return an exit status. */
#ifndef RUNTIME_PROGRAMS_COMMON_PLAN_H
#define RUNTIME_PROGRAMS_COMMON_PLAN_H

#include "runtime/programs/common/engine_flags.h"

typedef struct {
    bool wanted;
    offload_plan_options options;
} PlanFlags;

FlagTable plan_flags_table(PlanFlags *plan);
/* Refuses a flag that describes a plan, if no plan is wanted. */
int plan_flags_finish(const PlanFlags *plan);

/* Prints the plan, and writes it as JSON to `stats_path` unless that is NULL. */
int plan_run(const PlanFlags *flags, const char *model, const offload_model_options *options,
             const char *stats_path);

/* All that is reported of a plan. */
typedef struct {
    const char *model;
    const offload_plan_options *options;
    offload_model_info info;
    offload_forecast *forecasts; /* the first is for what was asked, and the others are alternatives */
    size_t forecast_count;
} PlanReport;

void plan_print(const PlanReport *report);

#endif
