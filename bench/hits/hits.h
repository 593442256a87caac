/* The parts of `offload-bench hits`: what is to be compared, the results, and the ways of showing them. */
#ifndef BENCH_HITS_HITS_H
#define BENCH_HITS_HITS_H

#include <stdio.h>

#include "bench/hits/simulation.h"

/* A policy can appear twice: plain, and with --prefetch or --prefer-cached. */
enum { MOST_SIZES = 64, MOST_POLICIES = 16, MOST_VARIANTS = 2 * MOST_POLICIES + 1 };

/* One trace's results, for every variant at every size. */
typedef struct {
    const char *path;
    char name[256]; /* the file's name without folder and endings */
    TraceHeader header;
    uint64_t *expert_bytes; /* by layer; NULL if they are not known */
    uint64_t tokens, decoded;
    uint64_t *popularity; /* by key, how often decoded tokens chose it */
    size_t size_count;
    HitCounts *counts;       /* variants x sizes; the sizes ascend */
    UseCounts *layer_counts; /* the memory behind their `layers` */
} Sweep;

typedef struct {
    /* The first `shown_count` are those asked for. One more may follow: lru, if only the gap needs it. */
    PolicyVariant variants[MOST_VARIANTS];
    size_t variant_count, shown_count;
    /* The two ends of the gap, or NULL if belady was not asked for. */
    const PolicyVariant *lru, *belady;
    bool prefetch, prefer_cached; /* whether any variant does */
    bool per_layer;
    uint32_t chunk;
    double disk_bytes_per_second;
    double compute_seconds; /* a token's, with every expert in memory; 0 if that is not known */
    Sweep *sweeps;
    size_t sweep_count;
} HitReport;

static inline HitCounts *sweep_counts(const Sweep *sweep, size_t variant, size_t size) {
    return &sweep->counts[variant * sweep->size_count + size];
}

/* Returns the share of all experts that RAM holds at this size. */
static inline double sweep_share(const Sweep *sweep, size_t size) {
    return (double)sweep_counts(sweep, 0, size)->slots / (sweep->header.layers * sweep->header.experts);
}

/* Reads the rest of the trace, once, and fills in the sweep's counts, whose sizes are set. It refuses a trace
 * that has no decoded token, or lacks the scores or guesses that a variant needs. */
Status hits_replay(const HitReport *report, TraceReader *reader, Sweep *sweep);

void hits_print_table(const HitReport *report, const Sweep *sweep);
Status hits_print_json(const HitReport *report);

/* The order is that of --chart's choices. */
typedef enum { CHART_SIZES, CHART_LAYERS, CHART_TIME, CHART_POPULARITY } ChartKind;

/* Draws a panel for each trace, or for each size of each. `caption` may be NULL. */
Status hits_draw_svg(const HitReport *report, ChartKind kind, const char *caption, FILE *out);

#endif
