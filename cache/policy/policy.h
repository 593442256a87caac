/* How much each expert is worth keeping, judged from the routing so far. A policy covers every
 * expert, resident or not, and knows nothing of slots or tiers. Nothing allocates after creation. */
#ifndef CACHE_POLICY_POLICY_H
#define CACHE_POLICY_POLICY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "io/base/error.h"

/* In a looped model, `length` layers from `first` on are followed by `repeats` further runs of themselves.
 * Each run of a layer routes, and is traced and predicted, as a layer of its own. But it has the experts of
 * the first run. */
typedef struct {
    uint32_t first, length, repeats;
} LayerLoop;

/* `layers` counts MoE layers only. */
typedef struct {
    uint32_t layers, experts, top_k;
    /* 1 if a draft head has experts. They follow those of the model's own layers, and no token is routed
     * through them unless it is drafted from. */
    uint32_t draft_layers;
    LayerLoop loop; /* all zeros if there is none */
} CacheShape;

static inline uint32_t shape_all_layers(CacheShape shape) {
    return shape.layers + shape.draft_layers;
}

/* Returns how many layers use this one's experts, if it is the first of them. Otherwise it returns 1. */
static inline uint32_t shape_runs_of_layer(CacheShape shape, uint32_t layer) {
    bool looped = layer >= shape.loop.first && layer < shape.loop.first + shape.loop.length;
    return looped ? 1 + shape.loop.repeats : 1;
}

/* Returns the first layer that uses this one's experts. */
static inline uint32_t shape_original_layer(CacheShape shape, uint32_t layer) {
    LayerLoop loop = shape.loop;
    if (layer < loop.first || layer >= loop.first + loop.length * (1 + loop.repeats))
        return layer;
    return loop.first + (layer - loop.first) % loop.length;
}

/* An expert's number in the whole model: layer * experts + expert. The caches know an expert of a looped
 * layer only by the key of its first run. */
typedef uint32_t ExpertKey;

static inline ExpertKey shape_key(CacheShape shape, uint32_t layer, uint32_t expert) {
    return shape_original_layer(shape, layer) * shape.experts + expert;
}

static inline ExpertKey shape_original_key(CacheShape shape, ExpertKey key) {
    return shape_key(shape, key / shape.experts, key % shape.experts);
}

typedef enum {
    POLICY_LFU,       /* the default: aged frequency, corrected by the reuse predictor */
    POLICY_LRU,       /* the time of the last use */
    POLICY_LFU_PLAIN, /* the number of uses */
    POLICY_LFU_AGED,  /* aged frequency alone */
} PolicyKind;

/* The share of an aged frequency that each token replaces, which gives a half-life of 12 tokens. */
#define AGING_RATE 0.056f

typedef struct Policy Policy;

/* A swap between RAM and VRAM crosses the bus twice. On recorded routing, asking for this gain rather than
 * for any saves most of the swaps for a few points of VRAM hits. Only the default policy's worths have a
 * scale. */
#define SWAP_GAIN 8.0

enum { MAX_TEXTS = 64 };

/* The default policy predicts from what a text has just chosen, so it keeps the history of up to `texts`
 * apart. */
Status policy_create(PolicyKind kind, CacheShape shape, uint32_t texts, Policy **out);
size_t policy_bytes(PolicyKind kind, CacheShape shape, uint32_t texts);
void policy_destroy(Policy *policy);

/* One sequence's part of a pass. */
typedef struct {
    uint32_t text;
    uint32_t rows;
} TextRows;

/* Says, before a pass, which text each of its sequences belongs to. Until it is first called all rows
 * count as text 0's, as they also do if a sequence names a text that the policy does not follow. */
void policy_set_texts(Policy *policy, const TextRows *sequences, uint32_t count);

/* A layer has routed: routes is tokens x top_k, best first. Called before any of those experts is
 * fetched, layer after layer, with one token in decoding and a whole chunk in prefill. After an
 * error or a cancel, the layers start again from 0 without having finished. */
void policy_observe(Policy *policy, uint32_t layer, const uint16_t *routes, uint32_t tokens);

/* An expert that a router did not choose, or has not chosen yet, with a weight from 0 to 1. */
typedef struct {
    uint16_t expert;
    float weight;
} ExpertGuess;

/* Optional, after policy_observe of one token: the best experts that the layer passed over. The
 * weight is an expert's score as a share of the last chosen one's. Best called before the layer's misses
 * take their slots, since most victims come from the layer that has just run. */
void policy_near_misses(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count);
/* Optional: experts that a layer which has not run yet is expected to choose for the current
 * token. The weight is the probability. They count until that layer is observed. */
void policy_look_ahead(Policy *policy, uint32_t layer, const ExpertGuess *guesses, uint32_t count);

/* Starts from an earlier run's usage: for each key, the share of tokens that chose it. */
void policy_seed(Policy *policy, const float *usage);

/* Returns what keeping the expert is worth. It is never negative, and any two experts' worths at one
 * moment can be compared. */
double policy_worth(const Policy *policy, ExpertKey key);

/* Returns the probability that the layer will choose the expert when it next runs, judged from past
 * routing alone, or 0 if the policy cannot tell. */
float policy_chance(const Policy *policy, uint32_t layer, uint16_t expert);

/* Outside a loop, policy_worth is scores[expert] * scale. As time passes only the scale moves, so the order
 * within a layer stands until its revision changes. */
typedef struct {
    double *scores;
    double scale;
    uint64_t revision; /* never 0 */
} LayerWorth;

/* Returns an array with an entry for each layer, which the policy keeps up to date in place. */
const LayerWorth *policy_layers(const Policy *policy);
CacheShape policy_shape(const Policy *policy);

#endif
