#include "cache/policy.h"

#include <stdlib.h>

struct Policy {
    PolicyKind kind;
    CacheShape shape;
    uint64_t clock; /* counts uses */
    LayerWorth *layers;
    double *scores;
    float *usage;
};

static size_t key_count(CacheShape shape) {
    return (size_t)shape.layers * shape.experts;
}

size_t policy_bytes(PolicyKind kind, CacheShape shape) {
    (void)kind;
    return sizeof(Policy) + shape.layers * sizeof(LayerWorth) +
           key_count(shape) * (sizeof(double) + sizeof(float));
}

Status policy_create(PolicyKind kind, CacheShape shape, Policy **policy) {
    *policy = NULL;
    if (!shape.layers || !shape.top_k || shape.top_k > shape.experts || shape.experts > UINT16_MAX ||
        key_count(shape) > INT32_MAX)
        return FAIL(STATUS_INVALID, "cannot cache %u layers that each choose %u of %u experts", shape.layers,
                    shape.top_k, shape.experts);
    Policy *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    *self = (Policy){.kind = kind,
                     .shape = shape,
                     .layers = calloc(shape.layers, sizeof(LayerWorth)),
                     .scores = calloc(key_count(shape), sizeof(double)),
                     .usage = calloc(key_count(shape), sizeof(float))};
    if (!self->layers || !self->scores || !self->usage) {
        policy_destroy(self);
        return FAIL_NO_MEMORY();
    }
    for (uint32_t layer = 0; layer < shape.layers; layer++)
        self->layers[layer] = (LayerWorth){self->scores + (size_t)layer * shape.experts, 1, 1};
    *policy = self;
    return STATUS_OK;
}

void policy_destroy(Policy *policy) {
    if (!policy)
        return;
    free(policy->layers);
    free(policy->scores);
    free(policy->usage);
    free(policy);
}

static void observe_aged(Policy *policy, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    const float kept = 0.94387f; /* a half-life of 12 tokens */
    CacheShape shape = policy->shape;
    float *usage = policy->usage + (size_t)layer * shape.experts;
    double *scores = policy->layers[layer].scores;
    for (uint32_t token = 0; token < tokens; token++, routes += shape.top_k) {
        for (uint32_t expert = 0; expert < shape.experts; expert++)
            usage[expert] = usage[expert] * kept + 1e-20f;
        for (uint32_t rank = 0; rank < shape.top_k; rank++)
            usage[routes[rank]] += 1 - kept;
    }
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        scores[expert] = 0.8 * usage[expert];
    for (const uint16_t *last = routes - shape.top_k; last < routes; last++)
        scores[*last] += 0.2;
    for (uint32_t wait = 1; wait <= shape.layers; wait++)
        policy->layers[(layer + wait) % shape.layers].scale = tokens > 1 ? 1 : 1.0 / wait;
}

void policy_observe(Policy *policy, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    if (!tokens)
        return;
    LayerWorth *worth = &policy->layers[layer];
    worth->revision++;
    if (policy->kind == POLICY_LFU) {
        observe_aged(policy, layer, routes, tokens);
        return;
    }
    for (size_t i = 0; i < (size_t)tokens * policy->shape.top_k; i++) {
        double *score = &worth->scores[routes[i]];
        *score = policy->kind == POLICY_LRU ? (double)++policy->clock : *score + 1;
    }
}

static void raise_scores(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count,
                         double share) {
    if (policy->kind != POLICY_LFU)
        return;
    LayerWorth *worth = &policy->layers[layer];
    worth->revision++;
    for (uint32_t i = 0; i < count; i++)
        worth->scores[guesses[i].expert] += share * guesses[i].weight;
}

void policy_near_misses(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count) {
    raise_scores(policy, layer, guesses, count, 0.05);
}

void policy_look_ahead(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count) {
    raise_scores(policy, layer, guesses, count, 1);
}

void policy_seed(Policy *policy, const float *usage) {
    for (size_t key = 0; key < key_count(policy->shape); key++)
        policy->scores[key] = policy->usage[key] = usage[key];
    for (uint32_t layer = 0; layer < policy->shape.layers; layer++)
        policy->layers[layer].revision++;
}

double policy_worth(const Policy *policy, ExpertKey key) {
    return policy->scores[key] * policy->layers[key / policy->shape.experts].scale;
}

const LayerWorth *policy_layers(const Policy *policy) {
    return policy->layers;
}

CacheShape policy_shape(const Policy *policy) {
    return policy->shape;
}
