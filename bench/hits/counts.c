#include "bench/hits/counts.h"

#include <stddef.h>

static void add_uses(UseCounts *sum, UseCounts added) {
    sum->uses += added.uses;
    sum->prefetched += added.prefetched;
    sum->misses += added.misses;
    sum->vram_hits += added.vram_hits;
    sum->wasted += added.wasted;
    sum->swapped += added.swapped;
}

/* Merges the periods in pairs, which frees the second half of them. */
static void double_periods(HitCounts *counts) {
    for (size_t period = 1; period < MOST_PERIODS; period++) {
        add_uses(&counts->periods[period / 2], counts->periods[period]);
        counts->periods[period] = (UseCounts){0};
    }
    counts->period_tokens *= 2;
}

void counts_add(HitCounts *counts, uint64_t token, uint32_t layer, UseCounts added) {
    while (token / counts->period_tokens >= MOST_PERIODS)
        double_periods(counts);
    add_uses(&counts->total, added);
    add_uses(&counts->layers[layer], added);
    add_uses(&counts->periods[token / counts->period_tokens], added);
}
