/* Belady's rule evicts the expert whose next use is farthest off, which no policy can beat. It looks into the
 * future, so it alone needs the whole trace in memory. */
#ifndef BENCH_HITS_BELADY_H
#define BENCH_HITS_BELADY_H

#include "bench/hits/counts.h"
#include "cache/policy/policy.h"

/* Tokens' routes, kept in memory. It starts zeroed, apart from its shape. */
typedef struct {
    CacheShape shape;
    size_t tokens, capacity;
    uint16_t *routes; /* tokens x layers x top_k */
    bool *in_prompt;  /* by token */
} Recording;

Status recording_add(Recording *recording, const uint16_t *routes, bool in_prompt);
void recording_free(Recording *recording);

/* Replays the recording for each of `count` entries of `counts`, which give the sizes and receive the
 * results. */
Status belady_replay(const Recording *recording, bool by_layer, HitCounts *counts, size_t count);

#endif
