/* The `lfu` policy: aged frequency, corrected by what has been learnt since the start of the run. The
 * functions are those of policy.h. They write their results into the caller's array of layers. */
#ifndef CACHE_POLICY_REUSE_PREDICTOR_H
#define CACHE_POLICY_REUSE_PREDICTOR_H

#include "cache/policy/policy.h"

typedef struct ReusePredictor ReusePredictor;

/* Limits a share to between 0 and 1, and turns NaN into 0. Any other value would ruin the learner for
 * good. */
static inline float clamp_share(float share) {
    if (share > 1)
        return 1;
    return share > 0 ? share : 0;
}

/* Creates a predictor for one text. If `learner_owner` is given, the new predictor trains and uses that
 * one's learner, so the owner must outlive it. */
Status predictor_create(CacheShape shape, LayerWorth *worth, ReusePredictor *learner_owner,
                        ReusePredictor **predictor);
size_t predictor_bytes(CacheShape shape);
void predictor_destroy(ReusePredictor *predictor);

void predictor_observe(ReusePredictor *predictor, uint32_t layer, const uint16_t *routes, uint32_t tokens);
void predictor_near_misses(ReusePredictor *predictor, uint32_t layer, const ExpertGuess *guesses,
                           uint32_t count);
void predictor_seed(ReusePredictor *predictor, const float *usage);
float predictor_chance(const ReusePredictor *predictor, uint32_t layer, uint16_t expert);

#endif
