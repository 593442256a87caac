/* Sparse attention. Each token attends to its own selection of entries, so a tile holds heads of one token
 * only. The selected entries are copied into a scratch page, a page at a time, for the dense kernel. */
#include <math.h>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/kv.h"
#include "kernels/cpu/sparse.h"

typedef struct {
    AttentionJob job; /* first, so that visit_entries can cast a pointer to it back to the SparseJob */
    const SparseSpan *span;
} SparseJob;

/* The entries of a KeySet that one token attends to: those of its chosen blocks, and then a run of
 * consecutive entries. */
typedef struct {
    const float *chosen; /* the numbers of the chosen blocks; NULL if there is only the run */
    size_t block;        /* entries in a block */
    size_t blocks;       /* that the token can choose from */
    size_t chosen_count; /* entries in the chosen blocks */
    size_t first;        /* the run's first entry */
    size_t count;        /* entries in all */
} EntrySelection;

static EntrySelection select_entries(const SparseSpan *span, const KeySet *set, size_t token, size_t head) {
    size_t visible = visible_entries(span->position + token, set->ratio);
    size_t blocks = set->chosen.memory ? choosable_blocks(set, visible) : 0;
    if (blocks > set->chosen.columns) {
        size_t count = (size_t)set->chosen.columns * set->block;
        size_t tail = visible - blocks * set->block;
        size_t start = set->by_head ? head * set->chosen.columns : 0;
        return (EntrySelection){.chosen = buffer_row(set->chosen, token) + start,
                                .block = set->block,
                                .blocks = blocks,
                                .chosen_count = count,
                                .first = visible - tail,
                                .count = count + tail};
    }
    size_t count = set->window ? min_u64(visible, set->window) : visible;
    return (EntrySelection){.first = visible - count - set->dropped, .count = count};
}

/* Writes the numbers of `count` selected entries, starting with the one at index `from`. Returns false if a
 * chosen block is not one that the token can see. */
static bool list_entries(const EntrySelection *selection, size_t from, size_t count, uint32_t *entries) {
    for (size_t i = from; i < from + count; i++) {
        if (i >= selection->chosen_count) {
            entries[i - from] = selection->first + (i - selection->chosen_count);
            continue;
        }
        float block = selection->chosen[i / selection->block];
        if (!(block >= 0 && block < (float)selection->blocks))
            return false;
        entries[i - from] = (size_t)block * selection->block + i % selection->block;
    }
    return true;
}

static void attend_to_entries(const AttentionJob *job, AttentionStep step, const KvCache *cache, size_t head,
                              const uint32_t *entries, size_t count, SparseScratch *scratch) {
    uint8_t first[ATTENTION_ROWS] = {0};
    uint8_t end[ATTENTION_ROWS];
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
        EntrySelection selection = select_entries(span, set, first_row / job->group, head);
        for (size_t from = 0; from < selection.count; from += KV_PAGE_TOKENS, page++) {
            uint32_t entries[KV_PAGE_TOKENS];
            size_t count = min_u64(KV_PAGE_TOKENS, selection.count - from);
            if (page / job->part_pages != part)
                continue;
            if (list_entries(&selection, from, count, entries))
                attend_to_entries(job, step, set->cache, head, entries, count, &scratch->sparse);
            else
                for (size_t r = 0; r < step.rows; r++)
                    step.sums[r] = NAN;
        }
    }
}

/* Returns the most scratch pages that any of the tokens fills. */
static size_t gathered_pages(const SparseSpan *span, size_t tokens) {
    size_t most = 0;
    for (size_t token = 0; token < tokens; token++) {
        size_t pages = 0;
        for (const KeySet *set = span->sets; set < span->sets + span->set_count; set++)
            pages += divide_up(select_entries(span, set, token, 0).count, KV_PAGE_TOKENS);
        most = max_u64(most, pages);
    }
    return most;
}

static void attend_together(Device *device, Buffer out, Buffer queries, const SparseSpan *span) {
    AttentionSpan dense = {.scale = span->scale, .sinks = span->sinks};
    SparseJob sparse = {.job = attention_job(device, out, queries, span->sets[0].cache, dense), .span = span};
    sparse.job.visit = visit_entries;
    sparse.job.run_rows = sparse.job.group;
    attention_run(&sparse.job, gathered_pages(span, queries.rows));
}

/* Decoded rows go one at a time, since each must cut its own entries into parts as it would alone. */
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
