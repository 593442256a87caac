/* Brings each MoE layer the experts that it routed to, from a slot or from disk.
 *
 *     begin -> (take -> compute -> release)* until every expert is released
 *
 * Misses start reading at the first poll after `begin`. `take` hands out experts in whatever order they
 * are ready, so a layer may need more experts than there are slots. One thread at a time uses a cache. */
#ifndef CACHE_EXPERT_CACHE_H
#define CACHE_EXPERT_CACHE_H

#include "cache/arena.h"
#include "cache/layout.h"
#include "cache/prefetch/governor.h"
#include "cache/prefetch/guess_confidence.h"
#include "cache/slots.h"
#include "io/base/report.h"
#include "io/queue/queue.h"

typedef struct ExpertCache ExpertCache;

typedef struct {
    uint32_t slots;
    PolicyKind policy;
    PrefetchMode prefetch;
    uint32_t texts; /* that the policy keeps apart; 0 counts as 1 */
} CacheOptions;

/* The layout, the arena and the queue must outlive the cache. */
Status expert_cache_create(const ExpertLayout *layout, Arena *arena, ReadQueue *queue, CacheOptions options,
                           ExpertCache **out);
/* Of its books; the slots are the arena's. */
size_t expert_cache_bytes(const ExpertLayout *layout, ArenaShape arena, PolicyKind policy, uint32_t texts);
void expert_cache_destroy(ExpertCache *cache);

typedef struct {
    const uint16_t *routes; /* tokens x top_k, best first */
    uint32_t tokens;
    const ExpertGuess *near_misses; /* optional, for one token: the best experts that were passed over */
    uint32_t near_miss_count;
} Routing;

/* Optional: the text of each sequence in the next pass. A pass of several sequences decodes a token for each.
 */
void expert_cache_set_texts(ExpertCache *cache, const uint32_t *texts, uint32_t count);
/* Optional, before the first layer: guesses may then be made about it, at distance 1. */
void expert_cache_begin_pass(ExpertCache *cache, uint32_t tokens);
/* Layers come in order, from 0. */
void expert_cache_begin(ExpertCache *cache, uint32_t layer, Routing routing);

typedef struct {
    uint16_t expert;
    bool first; /* it has not been handed out before */
    bool whole; /* otherwise only its early extents have landed, and it will come again */
    const uint8_t *extents[MAX_EXPERT_EXTENTS];
} Arrival;

enum { MAX_ARRIVALS = 16 };

/* Waits for at least one of the layer's experts. *count is 0 once all are released. */
Status expert_cache_take(ExpertCache *cache, Arrival arrivals[MAX_ARRIVALS], uint32_t *count);
/* For each whole arrival, before the next take, once nothing reads its memory any more. */
void expert_cache_release(ExpertCache *cache, uint16_t expert);
/* Ends a pass through the layers, finished or not: afterwards nothing is pinned or being read. */
void expert_cache_settle(ExpertCache *cache);
/* Keeps reads flowing during long arithmetic, and while the host waits for a GPU. Cheap when there is nothing
 * to do. */
void expert_cache_poll(ExpertCache *cache);

/* Whether guesses about the layer `distance` after the current one are worth making. */
bool expert_cache_wants_guesses(const ExpertCache *cache, uint32_t distance);
/* Likewise before `layer` has begun, for a pass of this many tokens. */
bool expert_cache_will_want_guesses(const ExpertCache *cache, uint32_t layer, uint32_t tokens,
                                    uint32_t distance);
/* Experts that that layer may choose, likeliest first: in decoding, only the first MAX_GUESSES count.
 * `margins` are those of GuessClues, or NULL. `seconds` is what the guessing took. */
void expert_cache_guess(ExpertCache *cache, uint32_t distance, const uint16_t *experts, const float *margins,
                        uint32_t count, double seconds);
/* The same for experts that that layer is sure to choose: they are read unless prefetch is off. */
void expert_cache_foretell(ExpertCache *cache, uint32_t distance, const uint16_t *experts, uint32_t count);

/* Reads the saved usage of this model, and from then on fills free slots from it while the disk idles.
 * False if there is none. */
bool expert_cache_load_profile(ExpertCache *cache, uint64_t model_id);
void expert_cache_save_profile(ExpertCache *cache, uint64_t model_id);
/* Fills free slots at full speed: with the profile's experts, then, if `all`, with any. */
Status expert_cache_fill(ExpertCache *cache, bool all, const Observer *observer);

/* Retires slabs or restores them until `wanted` are retired, but always leaves room for a token's experts.
 * Slabs before `first_allowed`, and those with an expert in use, are left for a later call. Call it wherever
 * a poll may be made, and after scratch or states have grown. */
void expert_cache_set_retired(ExpertCache *cache, uint32_t wanted, uint32_t first_allowed);
/* The first slab that this would retire if no expert were in use; the number of slabs if none. */
uint32_t expert_cache_first_to_retire(const ExpertCache *cache, uint32_t wanted);

/* A faster tier, whose experts count as hits and are neither read nor handed out. */
typedef struct {
    const Slots *slots;
    /* Called as each layer begins, with the tokens that chose each of its experts. */
    void (*begin)(void *user, uint32_t layer, const uint32_t *uses);
    /* Lets go of every expert that the tier holds here. */
    void (*let_go)(void *user);
    void *user;
} UpperTier;

void expert_cache_set_upper_tier(ExpertCache *cache, UpperTier tier);
Policy *expert_cache_policy(const ExpertCache *cache);
/* Keeps a whole expert in place while it is copied from, and says where its extents lie. */
void expert_cache_hold(ExpertCache *cache, ExpertKey key, uint8_t *extents[MAX_EXPERT_EXTENTS]);
/* Likewise gives an absent expert a slot to be copied into, unless that would evict one worth more. */
bool expert_cache_adopt(ExpertCache *cache, ExpertKey key, uint8_t *extents[MAX_EXPERT_EXTENTS]);
/* Ends either. Unless `keep`, the slot is freed. */
void expert_cache_let_go(ExpertCache *cache, ExpertKey key, bool keep);
/* The order in which the last fill went, or will go, through the experts. */
const ExpertKey *expert_cache_fill_order(const ExpertCache *cache, uint32_t *count);

/* Each use of an expert by a layer, once per chunk, is exactly one of the first three. */
typedef struct {
    uint64_t hits, prefetched, misses;
    uint64_t upper_hits;                 /* of the hits */
    uint64_t guessed_misses;             /* prefetched or missed, and named by a guess, read in time or not */
    uint64_t wasted_hints, wasted_bytes; /* read, wholly or in part, for a layer that chose otherwise */
    uint64_t bytes_read;                 /* of experts, for demands and hints */
    double waiting_seconds;
} CacheCounters;

const CacheCounters *expert_cache_counters(const ExpertCache *cache);
/* Whether the expert lies whole in a slot. */
bool expert_cache_holds(const ExpertCache *cache, ExpertKey key);

#endif
