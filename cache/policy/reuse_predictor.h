/* The `lfu` policy: aged frequency, corrected by what has been learnt since the start of the run. The
 * functions are those of policy.h. They write their results into the caller's array of layers. */
#ifndef CACHE_POLICY_REUSE_PREDICTOR_H
#define CACHE_POLICY_REUSE_PREDICTOR_H

#include "cache/policy/policy.h"

typedef struct Forecast Forecast;

/* Anything outside 0 to 1, NaN included, would poison the learner for good. */
static inline float clamp_share(float share) {
    return share > 1 ? 1 : share > 0 ? share : 0;
}

/* It follows one text. If there is an `elder`, which must outlive it, the two train and use one learner. */
Status forecast_create(CacheShape shape, LayerWorth *worth, Forecast *elder, Forecast **forecast);
size_t forecast_bytes(CacheShape shape);
void forecast_destroy(Forecast *forecast);

void forecast_observe(Forecast *forecast, uint32_t layer, const uint16_t *routes, uint32_t tokens);
void forecast_near_misses(Forecast *forecast, uint32_t layer, const ExpertGuess *guesses, uint32_t count);
void forecast_seed(Forecast *forecast, const float *usage);
float forecast_chance(const Forecast *forecast, uint32_t layer, uint16_t expert);

#endif
