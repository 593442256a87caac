/* What recorded traces say about the default policy's hit rate. bench/scripts/fit_hit_rates.py makes the
 * data, and docs/guide/memory-and-speed.md gives the errors of the fits. */
#ifndef RUNTIME_PLAN_HIT_CURVES_H
#define RUNTIME_PLAN_HIT_CURVES_H

#include "cache/policy/policy.h"

enum { CURVE_POINTS = 9 };

/* The shares of all experts that were cached, in rising order. */
extern const double CURVE_SHARES[CURVE_POINTS];

typedef struct {
    const char *model;
    CacheShape shape;
    double hit_rates[CURVE_POINTS];
} MeasuredCurve;

/* The list ends with a curve whose model is NULL. */
extern const MeasuredCurve MEASURED_CURVES[];

/* The weights of a linear model of the hit rate's log-odds. */
typedef struct {
    double constant;
    double share;          /* weighs the log-odds of the share of the experts that is cached */
    double sparsity;       /* weighs log(experts / top_k) */
    double shared_experts; /* is added if the model has any */
    double popularity;     /* weighs the log-odds of the share of uses that go to as many most used experts */
    double margin;         /* nine in ten errors on models that the fit had not seen were smaller than this */
} HitRateFit;

extern const HitRateFit SHAPE_FIT;
extern const HitRateFit PROFILE_FIT;

#endif
