#include "cache/policy/policy.h"

#include <math.h>
#include <stdlib.h>

#include "cache/policy/reuse_predictor.h"
#include "io/base/basics.h"

/* What the default policy knows of one text. */
typedef struct {
    ReusePredictor *predictor;
    LayerWorth *layers; /* the policy's own if there is only one text */
    uint64_t last_pass; /* 0 before its first */
} FollowedText;

struct Policy {
    PolicyKind kind;
    CacheShape shape;
    LayerWorth *layers;
    uint64_t uses;

    /* Only POLICY_LFU has any texts; the other kinds keep nothing but their scores. */
    FollowedText texts[MAX_TEXTS];
    uint32_t text_count;
    uint64_t passes;
    TextRows pass_texts[MAX_TEXTS]; /* if there is only one, all the pass's rows are its own */
    uint32_t pass_text_count;
};

static size_t layers_bytes(CacheShape shape) {
    return shape_all_layers(shape) * (sizeof(LayerWorth) + shape.experts * sizeof(double));
}

/* The scores follow the layers in one allocation. */
static LayerWorth *create_layers(CacheShape shape) {
    LayerWorth *layers = calloc(1, layers_bytes(shape));
    for (uint32_t layer = 0; layers && layer < shape_all_layers(shape); layer++) {
        double *scores = (double *)(layers + shape_all_layers(shape)) + (size_t)layer * shape.experts;
        layers[layer] = (LayerWorth){.scores = scores, .scale = 1, .revision = 1};
    }
    return layers;
}

static uint32_t texts_followed(PolicyKind kind, uint32_t texts) {
    return kind == POLICY_LFU ? min_u64(max_u64(texts, 1), MAX_TEXTS) : 0;
}

size_t policy_bytes(PolicyKind kind, CacheShape shape, uint32_t texts) {
    size_t count = texts_followed(kind, texts);
    size_t for_each = predictor_bytes(shape) + (count > 1 ? layers_bytes(shape) : 0);
    return sizeof(Policy) + layers_bytes(shape) + count * for_each;
}

static Status create_parts(Policy *policy) {
    policy->layers = create_layers(policy->shape);
    if (!policy->layers)
        return FAIL_NO_MEMORY();
    for (FollowedText *text = policy->texts; text < policy->texts + policy->text_count; text++) {
        text->layers = policy->text_count == 1 ? policy->layers : create_layers(policy->shape);
        if (!text->layers)
            return FAIL_NO_MEMORY();
        TRY(predictor_create(policy->shape, text->layers, policy->texts[0].predictor, &text->predictor));
    }
    return STATUS_OK;
}

Status policy_create(PolicyKind kind, CacheShape shape, uint32_t texts, Policy **out) {
    *out = NULL;
    if (!shape.layers || !shape.top_k || shape.top_k > shape.experts || shape.experts > UINT16_MAX ||
        (uint64_t)shape_all_layers(shape) * shape.experts > INT32_MAX)
        return FAIL(STATUS_INVALID, "cannot cache %u layers that each choose %u of %u experts", shape.layers,
                    shape.top_k, shape.experts);
    Policy *policy = malloc(sizeof *policy);
    if (!policy)
        return FAIL_NO_MEMORY();
    *policy = (Policy){.kind = kind, .shape = shape, .text_count = texts_followed(kind, texts)};
    policy_set_texts(policy, &(TextRows){0}, 1);
    Status status = create_parts(policy);
    if (status == STATUS_OK)
        *out = policy;
    else
        policy_destroy(policy);
    return status;
}

void policy_destroy(Policy *policy) {
    if (!policy)
        return;
    for (FollowedText *text = policy->texts; text < policy->texts + policy->text_count; text++) {
        predictor_destroy(text->predictor);
        if (text->layers != policy->layers)
            free(text->layers);
    }
    free(policy->layers);
    free(policy);
}

void policy_set_texts(Policy *policy, const TextRows *sequences, uint32_t count) {
    bool all_followed = true;
    for (uint32_t i = 0; i < count; i++)
        if (sequences[i].text >= policy->text_count)
            all_followed = false;
    policy->passes++;
    policy->pass_text_count = all_followed ? count : 1;
    for (uint32_t i = 0; i < policy->pass_text_count; i++) {
        policy->pass_texts[i] = all_followed ? sequences[i] : (TextRows){0};
        policy->texts[policy->pass_texts[i].text].last_pass = policy->passes;
    }
}

/* A text is active if it was in one of the last text_count passes. So texts that take turns all count, and
 * one that has stopped soon drops out. */
static bool is_active(const Policy *policy, const FollowedText *text) {
    return text->last_pass > 0 && policy->passes - text->last_pass < policy->text_count;
}

/* A batch reads an expert once, so its worth is the chance that any of the texts will want it. */
static void combine_texts(Policy *policy, uint32_t layer) {
    if (policy->text_count == 1)
        return;
    double *scores = policy->layers[layer].scores;
    for (uint32_t expert = 0; expert < policy->shape.experts; expert++)
        scores[expert] = 0;
    for (const FollowedText *text = policy->texts; text < policy->texts + policy->text_count; text++) {
        if (!is_active(policy, text))
            continue;
        for (uint32_t expert = 0; expert < policy->shape.experts; expert++)
            scores[expert] += (1 - scores[expert]) * text->layers[layer].scores[expert];
    }
    policy->layers[layer].revision++;
    for (uint32_t index = 0; index < policy->shape.layers; index++)
        policy->layers[index].scale = policy->texts[policy->pass_texts[0].text].layers[index].scale;
}

static ReusePredictor *predictor_of_sequence(const Policy *policy, uint32_t sequence) {
    return policy->texts[policy->pass_texts[sequence].text].predictor;
}

static void fade_scores(CacheShape shape, double *scores) {
    /* This keeps an idle expert's score from decaying into slow subnormal numbers. */
    const double least_gain = 1e-300;
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        scores[expert] = scores[expert] * (1 - AGING_RATE) + least_gain;
}

/* Moves each of a layer's scores towards 1 if the token chose the expert, and otherwise towards 0. */
static void age_scores(CacheShape shape, double *scores, const uint16_t *routes) {
    fade_scores(shape, scores);
    for (uint32_t rank = 0; rank < shape.top_k; rank++)
        scores[routes[rank]] += AGING_RATE;
}

/* A draft head runs too irregularly for the reuse predictor, so its experts are worth their aged frequency.
 * They age with the model's passes, so that those of a head that is not used make way. */
static void observe_for_draft_head(Policy *policy, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    CacheShape shape = policy->shape;
    LayerWorth *worth = &policy->layers[shape.layers];
    worth->revision++;
    if (layer < shape.layers) {
        fade_scores(shape, worth->scores);
        return;
    }
    for (size_t i = 0; i < (size_t)tokens * shape.top_k; i++)
        worth->scores[routes[i]] = fmin(worth->scores[routes[i]] + AGING_RATE, 1);
}

void policy_observe(Policy *policy, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    if (!tokens)
        return;
    if (policy->kind == POLICY_LFU) {
        if (policy->shape.draft_layers > 0 && layer + 1 >= policy->shape.layers)
            observe_for_draft_head(policy, layer, routes, tokens);
        if (layer == policy->shape.layers)
            return;
        for (uint32_t i = 0; i < policy->pass_text_count; i++) {
            uint32_t rows = policy->pass_text_count == 1 ? tokens : policy->pass_texts[i].rows;
            predictor_observe(predictor_of_sequence(policy, i), layer, routes, rows);
            routes += (size_t)rows * policy->shape.top_k;
        }
        combine_texts(policy, layer);
        return;
    }
    LayerWorth *worth = &policy->layers[layer];
    worth->revision++;
    if (policy->kind == POLICY_LFU_AGED) {
        for (size_t token = 0; token < tokens; token++)
            age_scores(policy->shape, worth->scores, routes + token * policy->shape.top_k);
        return;
    }
    for (size_t i = 0; i < (size_t)tokens * policy->shape.top_k; i++) {
        double *score = &worth->scores[routes[i]];
        if (policy->kind == POLICY_LRU) {
            policy->uses++;
            *score = (double)policy->uses;
        } else {
            *score += 1;
        }
    }
}

void policy_near_misses(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count) {
    if (policy->kind != POLICY_LFU || layer == policy->shape.layers)
        return;
    predictor_near_misses(predictor_of_sequence(policy, 0), layer, guesses, count);
    combine_texts(policy, layer);
}

void policy_look_ahead(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count) {
    if (policy->kind != POLICY_LFU)
        return;
    LayerWorth *worth = &policy->layers[layer];
    for (uint32_t i = 0; i < count; i++) {
        double *score = &worth->scores[guesses[i].expert];
        *score = fmax(*score, clamp_share(guesses[i].weight));
    }
    worth->revision++;
}

void policy_seed(Policy *policy, const float *usage) {
    if (policy->kind == POLICY_LFU) {
        for (uint32_t i = 0; i < policy->text_count; i++)
            predictor_seed(policy->texts[i].predictor, usage);
        for (uint32_t layer = 0; layer < policy->shape.layers; layer++)
            combine_texts(policy, layer);
        return;
    }
    /* A share is at most 1, so it only orders the experts that this run has not used. */
    for (size_t key = 0; key < (size_t)policy->shape.layers * policy->shape.experts; key++)
        if (policy->layers[0].scores[key] < 1)
            policy->layers[0].scores[key] = usage[key];
    for (uint32_t layer = 0; layer < policy->shape.layers; layer++)
        policy->layers[layer].revision++;
}

double policy_worth(const Policy *policy, ExpertKey key) {
    CacheShape shape = policy->shape;
    uint32_t layer = key / shape.experts;
    double total = 0;
    for (uint32_t run = 0; run < shape_runs_of_layer(shape, layer); run++) {
        const LayerWorth *of_run = &policy->layers[layer + run * shape.loop.length];
        double worth = of_run->scores[key % shape.experts] * of_run->scale;
        /* The time of the last use is the latest of the runs', while frequencies add up. */
        total = policy->kind == POLICY_LRU ? fmax(total, worth) : total + worth;
    }
    return total;
}

float policy_chance(const Policy *policy, uint32_t layer, uint16_t expert) {
    float chance = 0;
    for (uint32_t i = 0; policy->kind == POLICY_LFU && i < policy->pass_text_count; i++)
        chance += (1 - chance) * predictor_chance(predictor_of_sequence(policy, i), layer, expert);
    return chance;
}

const LayerWorth *policy_layers(const Policy *policy) {
    return policy->layers;
}

CacheShape policy_shape(const Policy *policy) {
    return policy->shape;
}
