/* The results of `offload-bench hits`, and the three ways of showing them. */
#ifndef BENCH_HITS_HITS_H
#define BENCH_HITS_HITS_H

#include <stdio.h>

#include "bench/hits/replay.h"

typedef enum { RULE_LFU, RULE_LRU, RULE_LFU_PLAIN, RULE_BELADY, RULE_COUNT } ReplayPolicy;
extern const char *const RULE_NAMES[RULE_COUNT];

enum { MOST_SIZES = 64 };

/* One trace's results. Sizes ascend. LRU and Belady are always replayed, as they bound the gap. */
typedef struct {
    const char *path;
    char name[256]; /* the file's name without folder and endings */
    TraceHeader header;
    size_t tokens, decoded;
    size_t size_count;
    HitCounts tallies[RULE_COUNT][MOST_SIZES];
} Sweep;

typedef struct {
    Sweep *sweeps;
    size_t sweep_count;
    ReplayPolicy rules[RULE_COUNT]; /* those to show, in order */
    size_t rule_count;
} HitReport;

/* Both from 0 to 1. */
double sweep_hit_rate(const Sweep *sweep, ReplayPolicy rule, size_t size);
double sweep_share(const Sweep *sweep, size_t size);

void hits_print_table(const HitReport *report, const Sweep *sweep);
Status hits_print_json(const HitReport *report);
/* A panel for each trace. `caption` may be NULL. */
void hits_draw_svg(const HitReport *report, const char *caption, FILE *out);

#endif
