/* What attention over a whole cache and over chosen entries share: all but the walk through the pages. */
#ifndef KERNELS_CPU_ATTENTION_H
#define KERNELS_CPU_ATTENTION_H

#include "kernels/cpu/state.h"

typedef struct AttentionJob AttentionJob;
struct AttentionJob {
    Cpu *cpu;
    Buffer out, queries;
    const KvCache *cache;
    AttentionSpan span;
    /* Takes a tile's step through the pages of one part. */
    void (*visit)(const AttentionJob *job, AttentionStep step, size_t head, size_t first_row, size_t part,
                  ThreadScratch *scratch);
    size_t group;    /* query heads for each KV head */
    size_t rows;     /* for each KV head */
    size_t run_rows; /* divides `rows`; no tile crosses from one such run into the next */
    size_t tile_rows, tiles;
    size_t first_page, part_pages, parts;
};

/* For a whole cache. */
AttentionJob attention_job(Device *device, Buffer out, Buffer queries, const KvCache *cache,
                           AttentionSpan span);
/* Cuts the job up and runs it. No tile has more than `pages` to visit. */
void attention_run(AttentionJob *job, size_t pages);

#endif
