/* Top-k routing of one token by one block. kernels/router.c is the specification. */
#ifndef KERNELS_CUDA_FUSED_ROUTE_STEP_CUH
#define KERNELS_CUDA_FUSED_ROUTE_STEP_CUH

#include "kernels/cuda/threads.cuh"

struct RouteMemory {
    float parts[WARP]; /* for block_sum and block_max */
    float group_merits[MAX_GROUPS];
    uint32_t ranked[MAX_RANKED];
};

INLINE float score(Scoring scoring, float logit, float peak) {
    if (scoring == SCORE_SOFTMAX)
        return expf(logit - peak);
    if (scoring == SCORE_SIGMOID)
        return sigmoid(logit);
    return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
}

/* Counts the values that rank above values[index], but no further than `limit`. Ties go to the lower
 * index. */
INLINE uint32_t place_of(const float *values, uint32_t length, uint32_t index, uint32_t limit) {
    uint32_t place = 0;
    float own = values[index];
    for (uint32_t i = 0; i < length && place < limit; i++)
        if (values[i] > own || (values[i] == own && i < index))
            place++;
    return place;
}

INLINE bool any_in_block(bool condition) {
    return block_max(condition ? 1.f : 0.f) > 0;
}

INLINE void exclude_worse_groups(const Router &router, float *merits, float *group_merits) {
    uint32_t size = router.experts / router.groups;
    for (uint32_t group = threadIdx.x; group < router.groups; group += blockDim.x) {
        float best = -INFINITY;
        float second = -INFINITY;
        for (uint32_t i = group * size; i < (group + 1) * size; i++) {
            second = fmaxf(second, fminf(best, merits[i]));
            best = fmaxf(best, merits[i]);
        }
        group_merits[group] = router.scoring == SCORE_SOFTMAX || size == 1 ? best : best + second;
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < router.experts; i += blockDim.x)
        if (place_of(group_merits, router.groups, i / size, router.top_groups) == router.top_groups)
            merits[i] = -INFINITY;
    __syncthreads();
}

/* One token's scores. `total` is what they are divided by. */
struct Scores {
    const float *logits;
    float *merits;
    float peak, total;
};

INLINE Scores measure_scores(const Router &router, const float *logits, float *merits) {
    float peak = -INFINITY;
    float total = 0;
    for (uint32_t i = threadIdx.x; i < router.experts; i += blockDim.x)
        peak = fmaxf(peak, logits[i]);
    peak = block_max(peak);
    for (uint32_t i = threadIdx.x; i < router.experts; i += blockDim.x)
        total += expf(logits[i] - peak);
    return {logits, merits, peak, router.scoring == SCORE_SOFTMAX ? block_sum(total) : 1};
}

INLINE bool ranks_by_logits(const Router &router) {
    return router.scoring == SCORE_SOFTMAX && !router.bias;
}

/* Lists the best `count` experts in shared.ranked. Returns false, in every thread, if a logit or a bias is
 * not finite. */
INLINE bool rank_experts(const Router &router, const Scores &scores, uint32_t count, RouteMemory &shared) {
    bool damaged = false;
    for (uint32_t i = threadIdx.x; i < router.experts; i += blockDim.x) {
        float logit = scores.logits[i];
        float bias = router.bias ? router.bias[i] : 0;
        float merit =
            ranks_by_logits(router) ? logit : score(router.scoring, logit, scores.peak) / scores.total + bias;
        scores.merits[i] = merit;
        if (!isfinite(logit) || !isfinite(merit))
            damaged = true;
    }
    __syncthreads();
    if (any_in_block(damaged))
        return false;
    if (router.groups > 1)
        exclude_worse_groups(router, scores.merits, shared.group_merits);
    for (uint32_t i = threadIdx.x; i < router.experts; i += blockDim.x) {
        uint32_t place = place_of(scores.merits, router.experts, i, count);
        if (place < count)
            shared.ranked[place] = i;
    }
    __syncthreads();
    return true;
}

/* Returns how close an expert that was passed over came to a `better` one, from 0 to 1. */
INLINE float nearness(const Router &router, const Scores &scores, uint32_t expert, uint32_t better) {
    float gap = scores.merits[better] - scores.merits[expert];
    float logit = scores.logits[better];
    return ranks_by_logits(router) ? expf(-gap) : fmaxf(1 - gap / score(router.scoring, logit, logit), 0);
}

/* The router's arrays are in VRAM. Its table is never read: if it has one, `ids` already holds the ids. */
INLINE void route_token(float *ids, uint32_t count, const float *logits, float *merits,
                        const Router &router) {
    RouteMemory &shared = shared_memory<RouteMemory>();
    uint32_t place = threadIdx.x;
    Scores scores = measure_scores(router, logits, merits);
    if (!router.table && !rank_experts(router, scores, count, shared)) {
        if (place == 0)
            ids[0] = NAN;
        return;
    }
    uint32_t expert = 0;
    if (place < count)
        expert = router.table ? (uint32_t)ids[place] : shared.ranked[place];
    bool chosen = place < router.top_k;
    float value = chosen ? score(router.scoring, scores.logits[expert], scores.peak) : 0;
    float sum = block_sum(value) + 1e-20f; /* sigmoids may all be 0 */
    if (chosen)
        value = value / (router.renormalise ? sum : scores.total) * router.scale *
                (router.expert_scales ? router.expert_scales[expert] : 1);
    else if (place < count)
        value = nearness(router, scores, expert, shared.ranked[router.top_k - 1]);
    bool damaged = any_in_block(chosen && !(isfinite(value) && isfinite(scores.logits[expert])));
    if (place < count) {
        ids[place] = damaged && place == 0 ? NAN : (float)expert;
        ids[count + place] = value;
    }
}

/* As a step of a chain, it has one token. */
struct RouteStep {
    Rows ranking, logits, merits;
    Router router;

    __device__ void run() const {
        route_token(ranking[0], ranking.columns / 2, logits[0], merits[0], router);
    }
};

#endif
