/* Attention over some of the entries of some caches. Each token has entries of its own, so a tile is some
 * of one token's heads. Its entries are gathered a page at a time, and then attended to like any page. */
#include <math.h>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/kv.h"
#include "kernels/cpu/sparse.h"

typedef struct {
    AttentionJob job;
    const SparseSpan *span;
} SparseJob;

/* What one token sees of a set: `chosen_count` entries in chosen blocks, and then a run from `first` on. */
typedef struct {
    const float *chosen;
    size_t block, blocks, chosen_count, first, count;
} Sight;

static Sight sight_of(const SparseSpan *span, const KeySet *set, size_t token) {
    size_t visible = visible_entries(span->position + token, set->ratio);
    if (set->chosen.memory && visible / set->block > set->chosen.columns) {
        size_t count = (size_t)set->chosen.columns * set->block, tail = visible % set->block;
        return (Sight){buffer_row(set->chosen, token),
                       set->block,
                       visible / set->block,
                       count,
                       visible - tail,
                       count + tail};
    }
    size_t count = set->window ? min_u64(visible, set->window) : visible;
    return (Sight){.first = visible - count - set->dropped, .count = count};
}

/* False if a choice is no visible block. */
static bool list_entries(const Sight *sight, size_t from, size_t count, uint32_t *entries) {
    for (size_t i = from; i < from + count; i++) {
        if (i >= sight->chosen_count) {
            *entries++ = sight->first + (i - sight->chosen_count);
            continue;
        }
        float block = sight->chosen[i / sight->block];
        if (!(block >= 0 && block < (float)sight->blocks))
            return false;
        *entries++ = (size_t)block * sight->block + i % sight->block;
    }
    return true;
}

static void attend_to_entries(const AttentionJob *job, AttentionStep step, const KvCache *cache, size_t head,
                              const uint32_t *entries, size_t count, SparseScratch *scratch) {
    uint8_t first[ATTENTION_ROWS] = {0}, end[ATTENTION_ROWS];
    for (size_t r = 0; r < step.rows; r++)
        end[r] = (uint8_t)count;
    KvCache gathered = *cache;
    gathered.pages = (DeviceMemory *[]){(DeviceMemory *)scratch->page};
    gathered.scattered = false;
    kv_gather(&job->cpu->kernels, &gathered, cache, head, entries, count);
    step.first = first;
    step.end = end;
    step.keys = kv_keys(&gathered, 0, 0);
    step.values = cache->latent ? NULL : kv_values(&gathered, 0, 0);
    job->cpu->kernels.attend(&step);
}

static void visit_entries(const AttentionJob *job, AttentionStep step, size_t head, size_t first_row,
                          size_t part, ThreadScratch *scratch) {
    const SparseSpan *span = ((const SparseJob *)job)->span;
    size_t page = 0;
    for (const KeySet *set = span->sets; set < span->sets + span->set_count; set++) {
        Sight sight = sight_of(span, set, first_row / job->group);
        for (size_t from = 0; from < sight.count; from += KV_PAGE_TOKENS, page++) {
            uint32_t entries[KV_PAGE_TOKENS];
            size_t count = min_u64(KV_PAGE_TOKENS, sight.count - from);
            if (page / job->part_pages != part)
                continue;
            if (list_entries(&sight, from, count, entries))
                attend_to_entries(job, step, set->cache, head, entries, count, &scratch->sparse);
            else
                for (size_t r = 0; r < step.rows; r++)
                    step.sums[r] = NAN;
        }
    }
}

/* The most that any of the tokens gathers. */
static size_t gathered_pages(const SparseSpan *span, size_t tokens) {
    size_t most = 0;
    for (size_t token = 0; token < tokens; token++) {
        size_t pages = 0;
        for (const KeySet *set = span->sets; set < span->sets + span->set_count; set++)
            pages += divide_up(sight_of(span, set, token).count, KV_PAGE_TOKENS);
        most = max_u64(most, pages);
    }
    return most;
}

static void attend_together(Device *device, Buffer out, Buffer queries, const SparseSpan *span) {
    SparseJob sparse = {attention_job(device, out, queries, span->sets[0].cache,
                                      (AttentionSpan){.scale = span->scale, .sinks = span->sinks}),
                        span};
    sparse.job.visit = visit_entries;
    sparse.job.run_rows = sparse.job.group;
    attention_run(&sparse.job, gathered_pages(span, queries.rows));
}

/* Decoded rows go one at a time, for the reason that attention.c gives. */
void cpu_attend_sparsely(Device *device, Buffer out, Buffer queries, const SparseSpan *span) {
    if (device->row_kind != ROWS_DECODED) {
        attend_together(device, out, queries, span);
        return;
    }
    for (uint32_t row = 0; row < queries.rows; row++) {
        SparseSpan alone = *span;
        alone.position += row;
        for (uint32_t i = 0; i < alone.set_count; i++)
            alone.sets[i].chosen = buffer_rows(span->sets[i].chosen, row, 1);
        attend_together(device, buffer_rows(out, row, 1), buffer_rows(queries, row, 1), &alone);
    }
}
