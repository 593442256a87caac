/* The cache of experts in RAM. One thread at a time uses it. This header is for its owner; the forward pass
 * uses serving.h and guesses.h, and warming.h, retiring.h and upper_tier.h each have one other user. */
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
    uint32_t texts; /* How many texts' histories the policy keeps apart. 0 counts as 1. */
} CacheOptions;

/* The layout, the arena and the queue must outlive the cache. */
Status expert_cache_create(const ExpertLayout *layout, Arena *arena, ReadQueue *queue, CacheOptions options,
                           ExpertCache **out);
/* Returns the bytes of the cache's metadata. Slots are not counted: they belong to the arena. */
size_t expert_cache_bytes(const ExpertLayout *layout, ArenaShape arena, PolicyKind policy, uint32_t texts);
void expert_cache_destroy(ExpertCache *cache);

/* Each use of an expert by a layer, once per chunk, is exactly one of the first three. */
typedef struct {
    uint64_t hits, prefetched, misses;
    uint64_t upper_hits;                 /* those of the hits that were in the upper tier */
    uint64_t guessed_misses;             /* prefetched or missed, and named by a guess, read in time or not */
    uint64_t wasted_hints, wasted_bytes; /* read, wholly or in part, for a layer that chose otherwise */
    uint64_t bytes_read;                 /* of experts, for demands and hints */
    double waiting_seconds;
} CacheCounters;

const CacheCounters *expert_cache_counters(const ExpertCache *cache);
/* Returns whether the expert is in a RAM slot and has been read completely. */
bool expert_cache_holds(const ExpertCache *cache, ExpertKey key);

#endif
