#include "runtime/layers/embedding.h"

#include "kernels/mixing.h"

/* The rows of this many tokens are read together. More would overlap more reads, and take more scratch. */
enum { GROUP_TOKENS = 32 };

typedef struct {
    Layer layer;
    StoredMatrix table;
    const Matrix *tied;
    float scale;
    size_t row_room;
} Embedding;

size_t embedding_row_room(const StoredMatrix *table) {
    StoredMatrix row = stored_matrix_rows(table, 0, 1);
    size_t room = 0;
    for (uint32_t i = 0; i < table->plane_count; i++)
        room += read_span_limit(table->planes[i], row.planes[i].length);
    return room;
}

static Status read_rows(const Embedding *embedding, Pass *pass, const int32_t *tokens, uint32_t count,
                        uint8_t *room, Matrix *rows) {
    ReadRequest requests[GROUP_TOKENS * PLANE_COUNT];
    size_t request_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        StoredMatrix row = stored_matrix_rows(&embedding->table, (uint64_t)tokens[i], 1);
        const uint8_t *planes[PLANE_COUNT];
        for (uint32_t p = 0; p < row.plane_count; p++) {
            requests[request_count++] = (ReadRequest){.extent = row.planes[p], .buffer = room};
            planes[p] = room + read_skip(row.planes[p]);
            room += read_span(row.planes[p]);
        }
        rows[i] = stored_matrix_at(&row, planes);
    }
    return read_queue_read_all(pass->resources.queue, requests, request_count);
}

/* Room for one group of tokens. */
typedef struct {
    float *values;
    uint8_t *stored_rows;
} EmbeddingScratch;

static EmbeddingScratch take_scratch(const Embedding *embedding, Scratch *scratch, Buffer in) {
    size_t group = min_u64(in.rows, GROUP_TOKENS);
    EmbeddingScratch taken;
    taken.values = scratch_host_memory(scratch, group * embedding->table.columns * sizeof(float));
    taken.stored_rows = scratch_read_room(scratch, group * embedding->row_room);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    take_scratch((const Embedding *)layer, scratch, in);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const Embedding *embedding = (const Embedding *)layer;
    EmbeddingScratch work = take_scratch(embedding, &pass->scratch, in);
    /* A head that is tied to the table spares the reads, if it lies where the host can read it. */
    const Matrix *tied = pass->device->is_host ? embedding->tied : NULL;
    Device *device = pass->device;
    uint32_t width = embedding->table.columns;
    if (stream.columns > width)
        device->ops->mixing->clear(device, buffer_columns(stream, width, stream.columns - width));
    stream = buffer_columns(stream, 0, width);
    for (uint32_t first = 0; first < stream.rows; first += GROUP_TOKENS) {
        uint32_t count = min_u64(GROUP_TOKENS, stream.rows - first);
        const int32_t *tokens = pass->request.tokens + first;
        Matrix rows[GROUP_TOKENS];
        if (!tied)
            TRY(read_rows(embedding, pass, tokens, count, work.stored_rows, rows));
        for (size_t i = 0; i < count; i++) {
            float *values = work.values + i * stream.columns;
            if (tied)
                matrix_decode_row(tied, (size_t)tokens[i], values);
            else
                matrix_decode_row(&rows[i], 0, values);
        }
        device->ops->upload(device, buffer_rows(stream, first, count), work.values);
    }
    if (embedding->scale != 1)
        device->ops->scale(device, stream, embedding->scale);
    pass_add_time(pass, WORK_DENSE);
    return STATUS_OK;
}

uint32_t embedding_table_rows(const NetworkBuilder *builder) {
    return max_u64(weights_row_count(builder, EMBEDDING_NAMES), builder->network->vocab_size);
}

const Layer *embedding_create(NetworkBuilder *builder, uint32_t width, float scale, const Matrix *tied) {
    Embedding *embedding = builder_allocate(builder, sizeof *embedding);
    if (!embedding)
        return NULL;
    StoredMatrix table = weights_stored(builder, EMBEDDING_NAMES, embedding_table_rows(builder), width);
    *embedding = (Embedding){.layer = {.forward = forward, .measure = measure},
                             .table = table,
                             .tied = tied,
                             .scale = scale,
                             .row_room = builder_ok(builder) ? embedding_row_room(&table) : 0};
    return &embedding->layer;
}
