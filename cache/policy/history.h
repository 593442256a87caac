/* The routing of the latest tokens, and which of them a new token resembles in the layers that it has
 * passed. What followed those tokens hints at what will follow this one.
 *
 * A chunk of one or more tokens goes through layer by layer: history_start_layer, history_skip for its first
 * tokens if it is long, history_match for the rest, and after the last layer history_finish_chunk. A chunk
 * that is never finished is written over. */
#ifndef CACHE_POLICY_HISTORY_H
#define CACHE_POLICY_HISTORY_H

#include "cache/policy/lanes.h"
#include "cache/policy/policy.h"

enum { HISTORY_TOKENS = 4096, MOST_MATCHED = 128, NEIGHBOURS = 32 };

/* How much a token has in common with the one at each place of the ring. */
typedef struct {
    uint16_t *places;
    uint32_t own; /* with itself */
} Likeness;

typedef struct {
    /* The past tokens most like the one just matched. */
    uint32_t ages[NEIGHBOURS];         /* 0 for none */
    Lanes octaves[NEIGHBOURS / LANES]; /* log2 of the likeness as a share of the best */
    LaneBits *counts;                  /* scratch for a vote */

    CacheShape shape;
    uint16_t *routes; /* layers x HISTORY_TOKENS x top_k; a token's place is its number modulo the size */
    uint16_t *users;  /* for each key, a bit for each place whose token chose it */

    uint64_t finished, added; /* tokens before this chunk; and with those that this layer has had */
    uint32_t layer, matched;
    Likeness likeness[MOST_MATCHED];
    Likeness lead_up, finished_lead_up; /* the likeness of the tokens that came before the two */
} History;

void history_lay_out(History *history, CacheShape shape, Carver *carver);

void history_start_layer(History *history, uint32_t layer);
void history_skip(History *history, const uint16_t *routes);
/* usage: each expert's long-run share of tokens. */
void history_match(History *history, const uint16_t *routes, const float *usage);
void history_finish_chunk(History *history);

/* Asks the tokens `first` (1 or more) to `last` after each neighbour, weighted by its likeness raised to
 * `power`. */
typedef struct {
    uint32_t first, last;
    float power;
} VoteQuery;

/* For each expert of the layer, the share of those tokens that chose it. */
void history_vote(const History *history, VoteQuery query, Lanes *votes);

#endif
