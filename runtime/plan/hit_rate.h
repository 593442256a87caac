/* The hit rate to expect of a model at any size of cache, from the best evidence at hand. */
#ifndef RUNTIME_PLAN_HIT_RATE_H
#define RUNTIME_PLAN_HIT_RATE_H

#include "runtime/model.h"
#include "runtime/plan/hit_curves.h"

/* The three are equal unless the rate is an estimate. */
typedef struct {
    double expected, low, high;
} HitRate;

/* A replayed trace also has points for the sizes that were planned: VRAM alone, and all tiers together. */
enum { MOST_CURVE_POINTS = CURVE_POINTS + 2 };

typedef struct {
    const char *source;      /* as offload_forecast.hit_rate_source has it */
    const char *measured_on; /* the model of a measured curve, or NULL */
    size_t count;
    double shares[MOST_CURVE_POINTS]; /* in rising order, between 0 and 1 */
    HitRate rates[MOST_CURVE_POINTS];
} HitCurve;

/* Takes the curve from a trace if a path is given, or else from a measured curve or the model's shape,
 * with its usage profile if it has one. The model must have been planned. */
Status hit_curve_find(const offload_model *model, const char *trace_path, HitCurve *curve);
/* Returns the hit rate when `share` of the experts are cached. */
HitRate hit_curve_at(const HitCurve *curve, double share);

/* Returns how many different experts RAM and VRAM hold together. An expert that moves to VRAM gives up its
 * slot in RAM. */
static inline uint32_t cached_experts(const offload_model *model) {
    return min_u64((uint64_t)model->plan.slots + model->gpu_plan.slots, layout_expert_count(&model->layout));
}

/* Replays a trace through the model's cache policy at `count` sizes, at most MOST_CURVE_POINTS. It counts as
 * `offload-bench hits` does. A trace of a model with another shape is refused. */
Status trace_hit_rates(const offload_model *model, const char *path, const uint32_t *slots, size_t count,
                       double *hit_rates);

#endif
