/* Causal attention with an online softmax.
 *
 * A "row" is one query head of one token. The rows that share a KV head are cut into tiles, and a tile reads
 * each page once. Decoding has too few tiles to keep the threads busy, so there the context is also cut into
 * parts, whose results are merged in order. If there are still more threads than pieces, the tiles shrink.
 *
 * The rotated KV types are never rotated back in the cache. Instead, the queries get the keys' rotation, and
 * the values' rotation is undone on the output. */
#include "kernels/cpu/attention.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu/kv.h"

/* The context is split until there are about ENOUGH_PIECES pieces of work, but into parts of no fewer than
 * MIN_PART_PAGES pages, since every part must be merged. Changing either changes the rounding of results. */
enum { ENOUGH_PIECES = 64, MIN_PART_PAGES = 4 };

/* A piece whose rows times its pages are fewer takes about as long as handing it to another thread. */
enum { MIN_PIECE_STEPS = 4 };

/* The caller merges fewer values than this by itself. It is an estimate of where a fork starts to pay. */
enum { LEAST_SHARED_MERGE = 32768 };

/* One row's result for one part of the context. */
typedef struct {
    float maximum, sum, values[];
} Partial;

/* Returns the size of a Partial, in floats. */
static size_t partial_values(const KvCache *cache) {
    return sizeof(Partial) / sizeof(float) + cache->value_size;
}

static Partial *find_partial(const AttentionJob *job, size_t head, size_t row, size_t part) {
    size_t index = (head * job->parts + part) * job->rows + row;
    return (Partial *)(job->cpu->partials + index * partial_values(job->cache));
}

/* Returns a row's place in the queries or in the output, whose heads have `size` values. */
static float *row_in(const AttentionJob *job, Buffer buffer, size_t size, size_t head, size_t row) {
    return buffer_row(buffer, row / job->group) + (head * job->group + row % job->group) * size;
}

/* A row attends to the tokens from visible_first to before visible_end. */
static size_t visible_end(const AttentionJob *job, size_t row) {
    return job->span.position + row / job->group + 1;
}

static size_t visible_first(const AttentionJob *job, size_t end) {
    return job->span.window && end > job->span.window ? end - job->span.window : 0;
}

/* Returns a token's position relative to a page, clamped to that page. */
static uint8_t within_page(size_t token, size_t page) {
    size_t start = page * KV_PAGE_TOKENS;
    return token < start ? 0 : min_u64(token - start, KV_PAGE_TOKENS);
}

/* Writes one row's relative-position bias for each of a page's tokens. */
static void write_biases(const AttentionJob *job, float *biases, size_t head, size_t row, size_t page) {
    const RelativeBias *relative = &job->span.relative;
    const float *features = row_in(job, relative->features, relative->table.rows, head, row);
    size_t extent = relative->table.columns;
    size_t row_end = visible_end(job, row);
    size_t first = within_page(row_end - min_u64(row_end, extent), page);
    size_t end = within_page(row_end, page);
    memset(biases, 0, KV_PAGE_TOKENS * sizeof *biases);
    if (first == end)
        return;
    size_t column = page * KV_PAGE_TOKENS + first + extent - row_end;
    for (size_t i = 0; i < relative->table.rows; i++)
        job->cpu->kernels.add(biases + first, buffer_row(relative->table, i) + column, features[i],
                              end - first);
}

/* Returns the step for a calibrated cache's first page. The queries that it takes follow the step's own. */
static AttentionStep on_first_page(AttentionStep step, const KvCache *cache, size_t head) {
    KvCache first = kv_first_page(cache);
    step.type = first.type;
    step.queries += step.rows * step.key_size;
    step.keys = kv_keys(&first, 0, head);
    step.values = kv_values(&first, 0, head);
    return step;
}

static void visit_pages(const AttentionJob *job, AttentionStep step, size_t head, size_t first_row,
                        size_t part, ThreadScratch *scratch) {
    (void)scratch;
    size_t ends[ATTENTION_ROWS] = {0};
    for (size_t r = 0; r < step.rows; r++)
        ends[r] = visible_end(job, first_row + r);
    size_t part_start = job->first_page + part * job->part_pages;
    size_t first_page = max_u64(part_start, visible_first(job, ends[0]) / KV_PAGE_TOKENS);
    size_t end_page = min_u64(part_start + job->part_pages,
                              divide_up(visible_end(job, first_row + step.rows - 1), KV_PAGE_TOKENS));
    uint8_t first[ATTENTION_ROWS];
    uint8_t end[ATTENTION_ROWS];
    step.first = first;
    step.end = end;
    for (size_t page = first_page; page < end_page; page++) {
        for (size_t r = 0; r < step.rows; r++) {
            first[r] = within_page(visible_first(job, ends[r]), page);
            end[r] = within_page(ends[r], page);
        }
        const RelativeBias *relative = &job->span.relative;
        step.biased =
            relative->features.memory && (page + 1) * KV_PAGE_TOKENS + relative->table.columns > ends[0];
        for (size_t r = 0; step.biased && r < step.rows; r++)
            write_biases(job, step.scores[r], head, first_row + r, page);
        if (job->cache->calibrated && page == 0) {
            AttentionStep exact = on_first_page(step, job->cache, head);
            job->cpu->kernels.attend(&exact);
            continue;
        }
        step.centre = job->cache->calibrated ? kv_centre(job->cache, page, head) : NULL;
        step.keys = kv_keys(job->cache, page, head);
        step.values = job->cache->latent ? NULL : kv_values(job->cache, page, head);
        bool more = (page + 1) * KV_PAGE_TOKENS < ends[step.rows - 1];
        step.upcoming = more ? kv_keys(job->cache, page + 1, head) : NULL;
        job->cpu->kernels.attend(&step);
    }
}

/* Normalises a row's weighted sum of values and writes it to the output. `weighted` may be that output. */
static void finish_row(const AttentionJob *job, size_t head, size_t row, const float *weighted, float maximum,
                       float sum) {
    const Kernels *kernels = &job->cpu->kernels;
    float *out = row_in(job, job->out, job->cache->value_size, head, row);
    Buffer sinks = sinks_of_tokens(job->span.sinks, row / job->group, 1);
    if (sinks.memory)
        sum += expf(buffer_row(sinks, 0)[head * job->group + row % job->group] - maximum);
    kernels->scale(out, weighted, 1 / sum, job->cache->value_size);
    if (kv_is_rotated(job->cache->type))
        kernels->hadamard(out, kv_value_signs, job->cache->value_size, true);
}

static void attend_piece(const void *context, size_t piece, uint32_t thread) {
    const AttentionJob *job = context;
    const KvCache *cache = job->cache;
    const Kernels *kernels = &job->cpu->kernels;
    AttentionScratch *scratch = &job->cpu->scratch[thread].attention;
    /* Later tiles see more tokens: taking them first leaves short pieces for the end. */
    size_t part = piece % job->parts;
    size_t tile = job->tiles - 1 - piece / job->parts % job->tiles;
    size_t head = piece / job->parts / job->tiles;
    size_t run_tiles = divide_up(job->run_rows, job->tile_rows);
    size_t in_run = tile % run_tiles * job->tile_rows;
    size_t first_row = tile / run_tiles * job->run_rows + in_run;
    size_t rows = min_u64(job->tile_rows, job->run_rows - in_run);
    size_t padded = kv_padded_value_size(cache);
    float *out = scratch->rows;
    float *queries = out + rows * padded;

    memset(out, 0, rows * padded * sizeof *out);
    for (size_t r = 0; r < rows; r++) {
        float *query = queries + r * cache->key_size;
        kernels->scale(query, row_in(job, job->queries, cache->key_size, head, first_row + r),
                       job->span.scale, cache->key_size);
        if (cache->calibrated) {
            memcpy(query + rows * cache->key_size, query, cache->key_size * sizeof *query);
            for (size_t i = 0; i < cache->key_size; i++)
                query[i] /= kv_balance(cache, head)[i];
        }
        if (kv_is_rotated(cache->type))
            kernels->hadamard(query, kv_key_signs, cache->key_size, false);
        scratch->maxima[r] = -FLT_MAX;
        scratch->sums[r] = 0;
    }
    AttentionStep step = {.type = cache->type,
                          .rows = rows,
                          .key_size = cache->key_size,
                          .value_size = padded,
                          .queries = queries,
                          .maxima = scratch->maxima,
                          .sums = scratch->sums,
                          .out = out,
                          .scores = scratch->scores};
    job->visit(job, step, head, first_row, part, &job->cpu->scratch[thread]);
    for (size_t r = 0; r < rows; r++) {
        if (job->parts == 1) {
            finish_row(job, head, first_row + r, out + r * padded, scratch->maxima[r], scratch->sums[r]);
            continue;
        }
        Partial *partial = find_partial(job, head, first_row + r, part);
        partial->maximum = scratch->maxima[r];
        partial->sum = scratch->sums[r];
        memcpy(partial->values, out + r * padded, cache->value_size * sizeof *out);
    }
}

/* Combines the parts' results for every row of one KV head. */
static void merge_head(const void *context, size_t head, uint32_t thread) {
    (void)thread;
    const AttentionJob *job = context;
    const Kernels *kernels = &job->cpu->kernels;
    size_t size = job->cache->value_size;
    for (size_t row = 0; row < job->rows; row++) {
        float *out = row_in(job, job->out, size, head, row);
        float maximum = -FLT_MAX;
        float sum = 0;
        for (size_t part = 0; part < job->parts; part++)
            maximum = fmaxf(maximum, find_partial(job, head, row, part)->maximum);
        memset(out, 0, size * sizeof *out);
        for (size_t part = 0; part < job->parts; part++) {
            const Partial *partial = find_partial(job, head, row, part);
            float weight = expf(partial->maximum - maximum);
            sum += weight * partial->sum;
            kernels->add(out, partial->values, weight, size);
        }
        finish_row(job, head, row, out, maximum, sum);
    }
}

/* Chooses the number of parts. The choice changes the rounding, so it must not depend on how many tokens
 * share the call: a prompt's context stays whole, and decoded tokens are each split as if alone. */
static void split_context(AttentionJob *job, size_t pages) {
    const KvCache *cache = job->cache;
    size_t rows = job->rows;
    size_t tiles = job->tiles;
    if (job->cpu->device.row_kind == ROWS_DECODED) {
        rows = job->group;
        tiles = divide_up(job->group, job->tile_rows);
    }
    size_t wanted = min_u64(ENOUGH_PIECES / (cache->heads * tiles), pages / MIN_PART_PAGES);
    if (job->cpu->device.row_kind == ROWS_OF_PROMPT)
        wanted = 1;
    size_t room = TOKEN_PARTIAL_VALUES / (cache->heads * rows * partial_values(cache));
    job->part_pages = divide_up(pages, max_u64(1, min_u64(wanted, room)));
    job->parts = divide_up(pages, job->part_pages);
}

static void set_tiles(AttentionJob *job, size_t tile_rows) {
    job->tile_rows = tile_rows;
    job->tiles = job->rows / job->run_rows * divide_up(job->run_rows, tile_rows);
}

/* Halves the tiles while some threads would have no piece. Smaller tiles read the pages more often, so this
 * is the last resort. A row's result does not depend on its tile, so it may follow the thread count. */
static void split_tiles(AttentionJob *job) {
    while (job->cache->heads * job->tiles * job->parts < job->cpu->threads) {
        size_t rows = min_u64(job->tile_rows, job->run_rows);
        size_t half = divide_up(rows, 2);
        if (rows == 1 || half * job->part_pages < MIN_PIECE_STEPS)
            return;
        set_tiles(job, half);
    }
}

AttentionJob attention_job(Device *device, Buffer out, Buffer queries, const KvCache *cache,
                           AttentionSpan span) {
    AttentionJob job = {.cpu = cpu_of(device),
                        .out = out,
                        .queries = queries,
                        .cache = cache,
                        .span = span,
                        .visit = visit_pages,
                        .group = queries.columns / cache->key_size / cache->heads};
    job.rows = queries.rows * job.group;
    job.run_rows = job.rows;
    return job;
}

/* Chooses the largest tiles that fit a thread's scratch, and the parts of the context. */
static void plan_pieces(AttentionJob *job, size_t pages) {
    const KvCache *cache = job->cache;
    size_t query_values = cache->calibrated ? 2 * cache->key_size : cache->key_size;
    size_t fitting = ATTENTION_SCRATCH_VALUES / (query_values + kv_padded_value_size(cache));
    set_tiles(job, min_u64(ATTENTION_ROWS, fitting / 8 * 8));
    split_context(job, pages);
}

void attention_run(AttentionJob *job, size_t pages) {
    const KvCache *cache = job->cache;
    if (job->rows == 0)
        return;
    plan_pieces(job, pages);
    split_tiles(job);
    cpu_run(job->cpu, attend_piece, job, cache->heads * job->tiles * job->parts);
    if (job->parts == 1)
        return;
    size_t merged_values = cache->heads * job->rows * job->parts * cache->value_size;
    cpu_run_job(job->cpu, (ParallelJob){.run = merge_head,
                                        .context = job,
                                        .pieces = cache->heads,
                                        .stays_with_caller = merged_values < LEAST_SHARED_MERGE});
}

/* Returns the pages from the first that the job's first token sees to the last that its last token sees, and
 * notes the first in the job. */
static size_t find_pages(AttentionJob *job) {
    job->first_page = visible_first(job, job->span.position + 1) / KV_PAGE_TOKENS;
    return divide_up(job->span.position + job->queries.rows, KV_PAGE_TOKENS) - job->first_page;
}

/* Returns how many decoded tokens, from the first of the queries on, can attend in one job. They must see
 * the same pages, so that each would cut them into the same parts, and those parts' results must fit. */
static uint32_t tokens_together(Device *device, Buffer queries, const KvCache *cache, AttentionSpan span) {
    AttentionJob first = attention_job(device, (Buffer){0}, buffer_rows(queries, 0, 1), cache, span);
    plan_pieces(&first, find_pages(&first));
    size_t most = min_u64(queries.rows, KV_PAGE_TOKENS - span.position % KV_PAGE_TOKENS);
    if (first.parts > 1)
        most = min_u64(most, ATTENTION_PARTIAL_VALUES /
                                 (cache->heads * first.rows * first.parts * partial_values(cache)));
    uint32_t tokens = 1;
    while (tokens < most &&
           visible_first(&first, span.position + tokens + 1) / KV_PAGE_TOKENS == first.first_page)
        tokens++;
    return tokens;
}

static void attend(Device *device, Buffer out, Buffer queries, const KvCache *cache, AttentionSpan span) {
    for (uint32_t first = 0; first < queries.rows;) {
        uint32_t tokens = queries.rows - first;
        if (device->row_kind == ROWS_DECODED && tokens > 1)
            tokens = tokens_together(device, buffer_rows(queries, first, tokens), cache,
                                     attention_span_rows(span, first, tokens));
        AttentionJob job =
            attention_job(device, buffer_rows(out, first, tokens), buffer_rows(queries, first, tokens), cache,
                          attention_span_rows(span, first, tokens));
        attention_run(&job, find_pages(&job));
        first += tokens;
    }
}

void cpu_fill_attention(DeviceOps *ops) {
    ops->attend = attend;
}
