#include "kernels/router.h"

#include <math.h>

/* Writes the indices of the `count` largest values, largest first, by insertion. Ties go to the lower
 * index. */
static void rank(const float *values, uint32_t length, uint32_t count, uint16_t *ranked) {
    for (uint32_t i = 0; i < length; i++) {
        if (i >= count && values[i] <= values[ranked[count - 1]])
            continue;
        uint32_t place = i < count ? i : count - 1;
        for (; place > 0 && values[i] > values[ranked[place - 1]]; place--)
            ranked[place] = ranked[place - 1];
        ranked[place] = (uint16_t)i;
    }
}

/* Returns an expert's score. Under softmax it is not yet normalised: a logit of `peak` scores 1. */
static float score(const Router *router, float logit, float peak) {
    if (router->scoring == SCORE_SOFTMAX)
        return expf(logit - peak);
    if (router->scoring == SCORE_SIGMOID)
        return 1 / (1 + expf(-logit));
    return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
}

static float highest(const float *values, uint32_t length) {
    float peak = values[0];
    for (uint32_t i = 1; i < length; i++)
        peak = values[i] > peak ? values[i] : peak;
    return peak;
}

/* Returns the divisor that normalises the scores, which is 1 except under softmax. */
static float total_score(const Router *router, const float *logits, float peak) {
    if (router->scoring != SCORE_SOFTMAX)
        return 1;
    float total = 0;
    for (uint32_t expert = 0; expert < router->experts; expert++)
        total += score(router, logits[expert], peak);
    return total;
}

/* Softmax keeps the logits' order, so they can stand for the merits. */
static bool ranks_by_logits(const Router *router) {
    return router->scoring == SCORE_SOFTMAX && !router->bias;
}

/* Computes the value by which each expert is ranked. Returns false if a logit or a merit is not finite. */
static bool find_merits(const Router *router, const float *logits, float *merits) {
    bool plain = ranks_by_logits(router);
    bool finite = true;
    float peak = plain ? 0 : highest(logits, router->experts);
    float total = plain ? 1 : total_score(router, logits, peak);
    for (uint32_t i = 0; i < router->experts; i++) {
        float bias = router->bias ? router->bias[i] : 0;
        merits[i] = plain ? logits[i] : score(router, logits[i], peak) / total + bias;
        if (!isfinite(logits[i]) || !isfinite(merits[i]))
            finite = false;
    }
    return finite;
}

/* Sets the merits of all experts outside the best top_groups groups to minus infinity. */
static void exclude_worse_groups(const Router *router, float *merits) {
    uint32_t size = router->experts / router->groups;
    uint32_t counted = router->scoring == SCORE_SOFTMAX || size == 1 ? 1 : 2;
    float group_merits[MAX_GROUPS] = {0};
    uint16_t best[MAX_GROUPS] = {0};
    for (uint32_t group = 0; group < router->groups; group++) {
        const float *members = merits + group * size;
        rank(members, size, counted, best);
        group_merits[group] = members[best[0]] + (counted == 2 ? members[best[1]] : 0);
    }
    rank(group_merits, router->groups, router->groups, best);
    for (uint32_t place = router->top_groups; place < router->groups; place++)
        for (uint32_t i = 0; i < size; i++)
            merits[best[place] * size + i] = -INFINITY;
}

bool router_rank(const Router *router, const float *logits, float *merits, uint32_t count, uint16_t *ranked) {
    if (!find_merits(router, logits, merits))
        return false;
    if (router->groups > 1)
        exclude_worse_groups(router, merits);
    rank(merits, router->experts, count, ranked);
    return true;
}

bool router_look_up(const Router *router, int32_t token, uint16_t *chosen) {
    const uint16_t *row = router->table + (uint64_t)token * router->top_k;
    for (uint32_t i = 0; i < router->top_k; i++) {
        chosen[i] = row[i];
        if (chosen[i] >= router->experts)
            return false;
    }
    return true;
}

bool router_weigh(const Router *router, const float *logits, const uint16_t *chosen, float *weights) {
    float peak = highest(logits, router->experts);
    float sum = 1e-20f; /* not 0, since every sigmoid may underflow and we divide by this */
    for (uint32_t i = 0; i < router->top_k; i++) {
        weights[i] = score(router, logits[chosen[i]], peak);
        sum += weights[i];
    }
    float total = router->renormalise ? sum : total_score(router, logits, peak);
    bool finite = true;
    for (uint32_t i = 0; i < router->top_k; i++) {
        weights[i] = weights[i] / total * router->scale *
                     (router->expert_scales ? router->expert_scales[chosen[i]] : 1);
        if (!isfinite(logits[chosen[i]]) || !isfinite(weights[i]))
            finite = false;
    }
    return finite;
}

float router_nearness(const Router *router, const float *logits, const float *merits, uint16_t expert,
                      uint16_t better) {
    float gap = merits[better] - merits[expert];
    if (ranks_by_logits(router))
        return expf(-gap);
    /* This is the ratio of the two scores, taking any difference of bias as one of score. fmaxf turns the NaN
     * of 0 / 0 into 0. */
    return fmaxf(1 - gap / score(router, logits[better], logits[better]), 0);
}
