/* How much each expert is worth keeping, judged from the routing so far. A policy covers every
 * expert, resident or not, and knows nothing of slots or tiers. Nothing allocates after creation. */
#ifndef CACHE_POLICY_POLICY_H
#define CACHE_POLICY_POLICY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "io/base/error.h"

/* `layers` counts MoE layers only. */
typedef struct {
    uint32_t layers, experts, top_k;
} CacheShape;

/* layer * experts + expert */
typedef uint32_t ExpertKey;

typedef enum { POLICY_LFU, POLICY_LRU, POLICY_LFU_PLAIN } PolicyKind;

typedef struct Policy Policy;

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

/* Says, before a pass, which text each of its sequences belongs to. At first all rows are text 0's, and so
 * they are if any text is beyond those that the policy follows. */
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

/* Not negative, and comparable between any two experts at one moment. */
double policy_worth(const Policy *policy, ExpertKey key);

/* That the layer will choose the expert when it next runs, from the routing alone. 0 if unknown. */
float policy_chance(const Policy *policy, uint32_t layer, uint16_t expert);

/* policy_worth is scores[expert] * scale. As time passes only the scale moves, so the order within a
 * layer stands until its revision changes. */
typedef struct {
    double *scores;
    double scale;
    uint64_t revision; /* never 0 */
} LayerWorth;

/* One for each layer, kept up to date in place. */
const LayerWorth *policy_layers(const Policy *policy);
CacheShape policy_shape(const Policy *policy);

#endif
