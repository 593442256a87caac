#include "runtime/layers/ngram/ngram_table.h"

#include <stdio.h>

#include "runtime/layers/embedding.h"

/* Enough to keep a disk busy, and few enough that an expert's read does not wait long behind them. */
enum { MAX_ROWS_IN_FLIGHT = 64, MAX_SHARDS = 4096 };

typedef struct NgramFetch NgramFetch;

typedef struct {
    NgramFetch *fetch;
    ReadRequest requests[PLANE_COUNT];
    uint32_t planes_left;
    StoredMatrix row;
    size_t place; /* among the pass's rows */
    uint8_t *room;
} RowRead;

/* The reads of one pass, in its scratch. */
struct NgramFetch {
    const NgramTable *table;
    RowRead *reads; /* each goes on to another row when its own has landed */
    size_t read_count;
    uint8_t *room;
    ReadQueue *queue;
    uint32_t *rows;
    float *values;
    size_t started, count;
    uint32_t in_flight;
    ReadRequest failed; /* its error is 0 until one fails */
};

struct NgramTable {
    Preparation preparation; /* starts the reads */
    const NgramHash *hash;
    uint32_t row_size, shard_rows;
    size_t row_room;
    StoredMatrix shards[];
};

static void plane_done(ReadRequest *request);

static void start_next_row(RowRead *read) {
    NgramFetch *fetch = read->fetch;
    const NgramTable *table = fetch->table;
    if (fetch->started == fetch->count || fetch->failed.error)
        return;
    read->place = fetch->started++;
    uint32_t row = fetch->rows[read->place];
    read->row = stored_matrix_rows(&table->shards[row / table->shard_rows], row % table->shard_rows, 1);
    read->planes_left = read->row.plane_count;
    fetch->in_flight++;
    uint8_t *room = read->room;
    for (uint32_t i = 0; i < read->row.plane_count; i++) {
        read->requests[i] =
            (ReadRequest){.extent = read->row.planes[i], .buffer = room, .done = plane_done, .user = read};
        read_queue_submit(fetch->queue, &read->requests[i], READ_DEMAND);
        room += read_span(read->row.planes[i]);
    }
}

static void plane_done(ReadRequest *request) {
    RowRead *read = request->user;
    NgramFetch *fetch = read->fetch;
    if (request->error && !fetch->failed.error)
        fetch->failed = *request;
    read->planes_left--;
    if (read->planes_left > 0)
        return;
    fetch->in_flight--;
    const uint8_t *planes[PLANE_COUNT];
    for (uint32_t i = 0; i < read->row.plane_count; i++)
        planes[i] = read->requests[i].buffer + read_skip(read->requests[i].extent);
    Matrix row = stored_matrix_at(&read->row, planes);
    if (!fetch->failed.error)
        matrix_decode_row(&row, 0, fetch->values + read->place * row.columns);
    start_next_row(read);
}

/* Fills `fetch` with the pass's buffers, and returns scratch to which it can be copied for the rest of the
 * pass. */
static NgramFetch *take_scratch(const NgramTable *table, Scratch *scratch, uint32_t tokens,
                                NgramFetch *fetch) {
    size_t count = (size_t)tokens * table->hash->heads;
    *fetch = (NgramFetch){.table = table, .count = count, .read_count = min_u64(count, MAX_ROWS_IN_FLIGHT)};
    fetch->rows = scratch_host_memory(scratch, count * sizeof *fetch->rows);
    fetch->values = scratch_host_memory(scratch, count * table->row_size * sizeof *fetch->values);
    fetch->reads = scratch_host_memory(scratch, fetch->read_count * sizeof *fetch->reads);
    fetch->room = scratch_read_room(scratch, fetch->read_count * table->row_room);
    return scratch_host_memory(scratch, sizeof *fetch);
}

static void measure(const Preparation *preparation, Scratch *scratch, uint32_t rows) {
    NgramFetch taken;
    take_scratch((const NgramTable *)preparation, scratch, rows, &taken);
}

static void start_reads(const Preparation *preparation, Pass *pass) {
    const NgramTable *table = (const NgramTable *)preparation;
    NgramFetch taken;
    NgramFetch *fetch = take_scratch(table, &pass->scratch, pass->request.rows, &taken);
    *fetch = taken;
    fetch->queue = pass->resources.queue;
    pass->prepared[preparation->index].data = fetch;
    if (!ngram_hash_is_sound(table->hash))
        return;

    ngram_hash_rows(table->hash, pass, fetch->rows);
    for (size_t i = 0; i < fetch->read_count; i++) {
        fetch->reads[i] = (RowRead){.fetch = fetch, .room = fetch->room + i * table->row_room};
        start_next_row(&fetch->reads[i]);
    }
    read_queue_advance(fetch->queue, false);
}

/* After a failure or a cancel, reads may still be on their way into the pass's scratch. */
static void stop_reads(const Preparation *preparation, Pass *pass) {
    NgramFetch *fetch = pass->prepared[preparation->index].data;
    fetch->count = fetch->started;
    while (fetch->in_flight > 0)
        read_queue_advance(fetch->queue, true);
}

Status ngram_table_fetch(const NgramTable *table, Pass *pass, Buffer out) {
    NgramFetch *fetch = pass->prepared[table->preparation.index].data;
    if (!ngram_hash_is_sound(table->hash))
        return FAIL(
            STATUS_DAMAGED,
            "%s: the offsets and sizes of the n-gram heads do not fit in their table of %u rows; fetch "
            "the model again",
            pass->resources.model_path, table->hash->rows);
    while (fetch->in_flight > 0) {
        TRY(pass_check(pass));
        read_queue_advance(fetch->queue, true);
    }
    pass_add_time(pass, WORK_WAITING);
    if (fetch->failed.error)
        return read_request_status(&fetch->failed);
    pass->device->ops->upload(pass->device, out, fetch->values + (size_t)pass->rows_before * out.columns);
    return STATUS_OK;
}

#define SHARD_NAME "ple.ple_embedding.ngram_embedding.shard_%u"

/* All shards but the last have this many rows. */
static uint32_t rows_per_shard(NetworkBuilder *builder, uint32_t rows) {
    char name[64];
    snprintf(name, sizeof name, SHARD_NAME, 0);
    uint32_t stated = weights_row_count(builder, name);
    return stated ? stated : divide_up(rows, config_count_or(builder, "split_ngram_parts", 512));
}

static StoredMatrix find_shard(NetworkBuilder *builder, const NgramTable *table, uint32_t shard,
                               const char *whole_name) {
    uint32_t rows = min_u64(table->shard_rows, table->hash->rows - shard * table->shard_rows);
    if (builder_reads_gguf(builder)) {
        int layer = builder->layer;
        builder->layer = NO_LAYER;
        StoredMatrix whole = weights_stored(builder, GGUF_NGRAM_TABLE, rows, table->row_size);
        builder->layer = layer;
        return whole;
    }
    if (whole_name)
        return weights_stored(builder, whole_name, rows, table->row_size);
    char name[64];
    snprintf(name, sizeof name, SHARD_NAME, shard);
    return weights_stored(builder, name, rows, table->row_size);
}

const NgramTable *ngram_table_create(NetworkBuilder *builder, const NgramHash *hash, uint32_t row_size,
                                     const char *name) {
    if (!builder_ok(builder))
        return NULL;
    uint32_t shard_rows =
        builder_reads_gguf(builder) || name ? hash->rows : rows_per_shard(builder, hash->rows);
    uint32_t shards = divide_up(hash->rows, shard_rows);
    if (shards > MAX_SHARDS)
        builder_fail(builder, STATUS_UNSUPPORTED, "an n-gram table in %u shards is beyond the limit, %d",
                     shards, MAX_SHARDS);
    NgramTable *table = builder_allocate(builder, sizeof *table + shards * sizeof(StoredMatrix));
    if (!table)
        return NULL;
    *table = (NgramTable){.hash = hash, .row_size = row_size, .shard_rows = shard_rows};
    for (uint32_t i = 0; i < shards && builder_ok(builder); i++) {
        table->shards[i] = find_shard(builder, table, i, name);
        if (builder_ok(builder))
            table->row_room = max_u64(table->row_room, embedding_row_room(&table->shards[i]));
    }
    table->preparation = (Preparation){.begin = start_reads, .measure = measure, .end = stop_reads};
    builder_add_preparation(builder, &table->preparation);
    return table;
}
