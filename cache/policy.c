#include "cache/policy.h"

#include <stdlib.h>

#include "cache/forecast.h"

struct Policy {
    PolicyKind kind;
    CacheShape shape;
    Forecast *forecast; /* for POLICY_LFU; the other kinds keep nothing but their scores */
    uint64_t uses;
    double *scores;
    LayerWorth layers[]; /* followed by the scores */
};

static size_t own_bytes(CacheShape shape) {
    return sizeof(Policy) + shape.layers * (sizeof(LayerWorth) + shape.experts * sizeof(double));
}

size_t policy_bytes(PolicyKind kind, CacheShape shape) {
    return own_bytes(shape) + (kind == POLICY_LFU ? forecast_bytes(shape) : 0);
}

Status policy_create(PolicyKind kind, CacheShape shape, Policy **policy) {
    *policy = NULL;
    if (!shape.layers || !shape.top_k || shape.top_k > shape.experts || shape.experts > UINT16_MAX ||
        (uint64_t)shape.layers * shape.experts > INT32_MAX)
        return FAIL(STATUS_INVALID, "cannot cache %u layers that each choose %u of %u experts", shape.layers,
                    shape.top_k, shape.experts);
    Policy *self = calloc(1, own_bytes(shape));
    if (!self)
        return FAIL_NO_MEMORY();
    *self = (Policy){.kind = kind, .shape = shape, .scores = (double *)(self->layers + shape.layers)};
    for (uint32_t layer = 0; layer < shape.layers; layer++)
        self->layers[layer] = (LayerWorth){self->scores + (size_t)layer * shape.experts, 1, 1};
    Status status = kind == POLICY_LFU ? forecast_create(shape, self->layers, &self->forecast) : STATUS_OK;
    if (status == STATUS_OK)
        *policy = self;
    else
        free(self);
    return status;
}

void policy_destroy(Policy *policy) {
    if (policy)
        forecast_destroy(policy->forecast);
    free(policy);
}

void policy_observe(Policy *policy, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    if (!tokens)
        return;
    if (policy->forecast) {
        forecast_observe(policy->forecast, layer, routes, tokens);
        return;
    }
    LayerWorth *worth = &policy->layers[layer];
    worth->revision++;
    for (size_t i = 0; i < (size_t)tokens * policy->shape.top_k; i++) {
        double *score = &worth->scores[routes[i]];
        *score = policy->kind == POLICY_LRU ? (double)++policy->uses : *score + 1;
    }
}

void policy_near_misses(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count) {
    if (policy->forecast)
        forecast_near_misses(policy->forecast, layer, guesses, count);
}

void policy_look_ahead(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count) {
    if (policy->forecast)
        forecast_look_ahead(policy->forecast, layer, guesses, count);
}

void policy_seed(Policy *policy, const float *usage) {
    if (policy->forecast) {
        forecast_seed(policy->forecast, usage);
        return;
    }
    /* A share is at most 1, so it only orders the experts that this run has not used. */
    for (size_t key = 0; key < (size_t)policy->shape.layers * policy->shape.experts; key++)
        if (policy->scores[key] < 1)
            policy->scores[key] = usage[key];
    for (uint32_t layer = 0; layer < policy->shape.layers; layer++)
        policy->layers[layer].revision++;
}

double policy_worth(const Policy *policy, ExpertKey key) {
    return policy->scores[key] * policy->layers[key / policy->shape.experts].scale;
}

float policy_chance(const Policy *policy, uint32_t layer, uint16_t expert) {
    return policy->forecast ? forecast_chance(policy->forecast, layer, expert) : 0;
}

const LayerWorth *policy_layers(const Policy *policy) {
    return policy->layers;
}

CacheShape policy_shape(const Policy *policy) {
    return policy->shape;
}
