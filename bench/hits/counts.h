/* What happened to one simulated cache: in all, by layer and over time. Its size does not depend on the
 * length of the trace. */
#ifndef BENCH_HITS_COUNTS_H
#define BENCH_HITS_COUNTS_H

#include <stdint.h>

/* A use is a layer's need for one expert. It is a hit, prefetched or a miss. */
typedef struct {
    uint64_t uses, prefetched, misses;
    uint64_t vram_hits; /* the hits that were in the upper tier */
    uint64_t wasted;    /* experts read on a wrong guess */
    uint64_t swapped;   /* uses of a cached runner-up in place of the router's choice */
} UseCounts;

enum { MOST_PERIODS = 64 };

typedef struct {
    uint32_t slots, vram_slots; /* `slots` are those in RAM */
    /* These three count decoded tokens only. */
    UseCounts total;
    UseCounts *layers;
    UseCounts periods[MOST_PERIODS];
    uint64_t period_tokens; /* starts at 1, and doubles whenever the periods run out */
    uint64_t prompt_misses;
    double cpu_seconds; /* in the policy and the search for victims */
} HitCounts;

/* Counts one layer of a decoded token. `token` is the number of tokens decoded before it. */
void counts_add(HitCounts *counts, uint64_t token, uint32_t layer, UseCounts added);

/* There must have been a use. */
static inline double counts_hit_rate(const UseCounts *counts) {
    return (double)(counts->uses - counts->prefetched - counts->misses) / (double)counts->uses;
}

#endif
