/* The code that dense and sparse attention share. They differ only in `visit`, the walk through the pages. */
#ifndef KERNELS_CPU_ATTENTION_H
#define KERNELS_CPU_ATTENTION_H

#include "kernels/cpu/state.h"

typedef struct AttentionJob AttentionJob;
struct AttentionJob {
    Cpu *cpu;
    Buffer out, queries;
    const KvCache *cache;
    AttentionSpan span;
    /* Runs the attention kernel for one tile of rows on each page of one part of the context. */
    void (*visit)(const AttentionJob *job, AttentionStep step, size_t head, size_t first_row, size_t part,
                  ThreadScratch *scratch);
    size_t group;    /* query heads for each KV head */
    size_t rows;     /* for each KV head */
    size_t run_rows; /* divides `rows`; no tile crosses from one such run into the next */
    size_t tile_rows, tiles;
    size_t first_page, part_pages, parts;
};

/* Returns a job for dense attention. Sparse attention then replaces `visit` and `run_rows`. */
AttentionJob attention_job(Device *device, Buffer out, Buffer queries, const KvCache *cache,
                           AttentionSpan span);
/* Cuts the job into pieces and runs them. `pages` is the most that any tile has to visit. */
void attention_run(AttentionJob *job, size_t pages);

#endif
