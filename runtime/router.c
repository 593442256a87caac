#include "runtime/router.h"

#include <math.h>

bool router_rank(const Router *router, const float *logits, uint32_t count, uint16_t *ranked) {
    for (uint32_t expert = 0; expert < router->experts; expert++) {
        float logit = logits[expert];
        if (!isfinite(logit))
            return false;
        if (expert >= count && logit <= logits[ranked[count - 1]])
            continue;
        uint32_t place = expert < count ? expert : count - 1;
        for (; place > 0 && logit > logits[ranked[place - 1]]; place--)
            ranked[place] = ranked[place - 1];
        ranked[place] = (uint16_t)expert;
    }
    return true;
}

float router_score_ratio(const float *logits, uint16_t expert, uint16_t other) {
    return expf(logits[expert] - logits[other]);
}

void router_weigh(const Router *router, const float *logits, const uint16_t *ranked, float *weights) {
    float total = 0;
    for (uint32_t i = 0; i < (router->renormalise ? router->top_k : router->experts); i++)
        total += router_score_ratio(logits, router->renormalise ? ranked[i] : (uint16_t)i, ranked[0]);
    for (uint32_t i = 0; i < router->top_k; i++)
        weights[i] = router_score_ratio(logits, ranked[i], ranked[0]) / total * router->scale;
}
