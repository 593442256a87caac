/* Keeps the routing of the latest tokens in a ring, and finds the nearest neighbours of a new token: the
 * past tokens that chose most nearly the same experts in the layers so far. What followed those tokens
 * hints at what will follow this one.
 *
 * A chunk of one or more tokens goes through layer by layer: history_start_layer, history_skip for its first
 * tokens if it is long, history_match for the rest, and after the last layer history_finish_chunk. A chunk
 * that is never finished is written over. */
#ifndef CACHE_POLICY_HISTORY_H
#define CACHE_POLICY_HISTORY_H

#include "cache/policy/lanes.h"
#include "cache/policy/policy.h"

enum {
    HISTORY_TOKENS = 4096, /* A longer ring offers more neighbours, but every match scans all of it. */
    MOST_MATCHED = 128,    /* Only this many tokens at the end of a chunk are matched. */
    NEIGHBOURS = 32,
};

/* How much a token has in common with the one at each place of the ring. */
typedef struct {
    uint16_t *places;
    uint32_t own; /* the token's likeness to itself, which is the highest possible */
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
    /* How alike the tokens before the current one are to those before each place. The second is its value at
     * the end of the last finished chunk. */
    Likeness lead_up, finished_lead_up;
} History;

void history_lay_out(History *history, CacheShape shape, BumpAllocator *allocator);

void history_start_layer(History *history, uint32_t layer);
void history_skip(History *history, const uint16_t *routes);
/* Stores a token's routing and finds its neighbours. `usage` is each expert's long-run share of tokens. */
void history_match(History *history, const uint16_t *routes, const float *usage);
void history_finish_chunk(History *history);

/* Says which tokens vote: those from `first` (1 or more) to `last` places after each neighbour. A vote's
 * weight is the neighbour's likeness raised to `power`. */
typedef struct {
    uint32_t first, last;
    float power;
} VoteQuery;

/* Gives, for each expert of the layer, the weighted share of those tokens that chose it. */
void history_vote(const History *history, VoteQuery query, Lanes *votes);

#endif
