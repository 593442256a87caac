/* What `offload-bench quality` measures, and the ways in which it reports that. */
#ifndef BENCH_QUALITY_H
#define BENCH_QUALITY_H

#include "bench/command_line.h"

enum { MAX_STRENGTHS = 16 };

/* One run through the text. All but the setting are means over the scored tokens. */
typedef struct {
    float strength;
    offload_kv_type kv_type;
    double misses;     /* uses of experts that had to be read from disk, early or not */
    double bytes_read; /* wasted prefetches too */
    double tokens_per_second;
    double divergence; /* Kullback-Leibler, from the exact model, in nats */
    double agreement;  /* the share of tokens at which the likeliest one is the exact model's */
    double perplexity;
} QualityRun;

typedef struct {
    const char *model;
    uint32_t tokens, cache_slots, experts;
    QualityRun runs[MAX_STRENGTHS + 2]; /* the exact model's comes first */
    size_t run_count;
} QualityReport;

void quality_print_table(const QualityReport *report);
/* Returns an exit status. */
int quality_print_json(const QualityReport *report);
void quality_draw_svg(const QualityReport *report, FILE *out);

#endif
