/* Saved sessions and checkpoints: a header, then the layers' states in order. docs/reference/file-formats.md
 * specifies the bytes. */
#include <stdlib.h>
#include <string.h>
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "runtime/layers/attention/kv_calibration.h"
#include "runtime/load/rope_overrides.h"
#include "runtime/session.h"

typedef enum { WHOLE_STATE, CHECKPOINT } StateScope;

static const char *const magics[] = {[WHOLE_STATE] = "OFLSTATE", [CHECKPOINT] = "OFLCHECK"};
static const char *const nouns[] = {[WHOLE_STATE] = "saved session", [CHECKPOINT] = "checkpoint"};

typedef struct {
    char magic[8];
    uint64_t checksum; /* of all that follows it */
    uint32_t version;
    uint16_t kv_type;
    uint16_t calibrated; /* 1 if it holds the calibrations of a rotated KV cache, which older states lack */
    uint64_t model, tokens;
} StateHeader;

_Static_assert(sizeof(StateHeader) == 40, "the header has no padding");

/* Returns the hash by which a state names its model. The format's two versions differ only in this. */
static uint64_t model_hash(const offload_model *model, uint32_t version) {
    /* A state that preferred cached experts is not the exact model's, whatever the strength was. */
    if (model->network->cache_preference > 0)
        return XXH3_64bits_withSeed("prefer_cached", strlen("prefer_cached"), model->identity);
    /* Version 1's hash leaves the config out, and no state of that version was saved with RoPE overridden. */
    return version == 1 && !rope_is_overridden(&model->options) ? model->fingerprint : model->identity;
}

uint64_t session_state_id(const offload_model *model, uint32_t version) {
    uint64_t parts[] = {model_hash(model, version), model->options.kv_type, version};
    return XXH3_64bits(parts, sizeof parts);
}

static bool is_saved(const Layer *layer, StateScope scope) {
    return scope == WHOLE_STATE || layer->forgets;
}

static size_t layer_bytes(const Layer *layer, StateScope scope, uint32_t tokens) {
    return tokens > 0 && is_saved(layer, scope) ? layer->state->saved_bytes(layer, tokens) : 0;
}

static bool has_calibrations(const Network *network, StateScope scope) {
    for (uint32_t i = 0; i < network->stateful_count; i++)
        if (is_kv_calibration(network->stateful[i]) && is_saved(network->stateful[i], scope))
            return true;
    return false;
}

/* Returns whether a state lacks a layer that it would have if it were saved now. */
static bool is_missing(const Layer *layer, const StateHeader *header) {
    return !header->calibrated && is_kv_calibration(layer);
}

static size_t state_size(const Network *network, StateScope scope, uint32_t tokens) {
    size_t size = sizeof(StateHeader);
    for (uint32_t i = 0; i < network->stateful_count; i++)
        size += layer_bytes(network->stateful[i], scope, tokens);
    return size;
}

size_t offload_session_state_size(const offload_session *session) {
    return state_size(session->model->network, WHOLE_STATE, session->length);
}

size_t offload_session_checkpoint_size(const offload_session *session) {
    return state_size(session->model->network, CHECKPOINT, session->length);
}

/* Returns scratch memory that can hold the saved state of any one layer. The memory plan allows for it. */
static uint8_t *take_room(offload_model *model, StateScope scope, uint32_t tokens) {
    size_t bytes = 0;
    for (uint32_t i = 0; i < model->network->stateful_count; i++)
        bytes = max_u64(bytes, layer_bytes(model->network->stateful[i], scope, tokens));
    model_lock(model);
    uint8_t *room = arena_resize_scratch(model->arenas[ON_CPU], bytes);
    model_unlock(model);
    return room;
}

static void start_checksum(XXH3_state_t *hash, const StateHeader *header) {
    XXH3_INITSTATE(hash);
    XXH3_64bits_reset(hash);
    XXH3_64bits_update(hash, &header->version, sizeof *header - offsetof(StateHeader, version));
}

static uint64_t checksum(const void *state, size_t size) {
    return XXH3_64bits((const char *)state + offsetof(StateHeader, version),
                       size - offsetof(StateHeader, version));
}

static Device *device_of(const offload_model *model, uint32_t index) {
    return model_device(model, network_state_place(model->network, index));
}

static Status save_layer(const offload_session *session, uint32_t index, uint32_t tokens, void *to) {
    const Layer *layer = session->model->network->stateful[index];
    model_lock(session->model);
    layer->state->save(layer, session->states[index], device_of(session->model, index), tokens, to);
    Status status = model_wait(session->model);
    model_unlock(session->model);
    return status;
}

static Status restore_layer(offload_session *session, uint32_t index, uint32_t tokens, const void *from) {
    const Layer *layer = session->model->network->stateful[index];
    model_lock(session->model);
    layer->state->restore(layer, session->states[index], device_of(session->model, index), tokens, from);
    Status status = model_wait(session->model);
    model_unlock(session->model);
    return status;
}

static StateHeader header_of(const offload_session *session, StateScope scope, uint32_t tokens) {
    StateHeader header = {.version = STATE_VERSION,
                          .kv_type = session->model->options.kv_type,
                          .calibrated = has_calibrations(session->model->network, scope) ? 1 : 0,
                          .model = model_hash(session->model, STATE_VERSION),
                          .tokens = tokens};
    memcpy(header.magic, magics[scope], sizeof header.magic);
    return header;
}

/* To its caller, saving does not change a session. But one whose state was lost with the GPU is stale, and
 * must first be computed again, so the const is cast away. */
static offload_session *refreshable(const offload_session *session) {
    return (offload_session *)session;
}

static Status fail_transfer(const char *verb, StateScope scope) {
    return FAIL(STATUS_IO, "the %s could not be %s", nouns[scope], verb);
}

static bool add_to_checksum(void *hash, const void *bytes, size_t size) {
    return XXH3_64bits_update(hash, bytes, size) == XXH_OK;
}

static Status fail_lost_with_gpu(StateScope scope) {
    return FAIL(STATUS_IO, "the GPU failed in the middle of the %s; the CPU has taken over, so try again",
                nouns[scope]);
}

/* Handles an error in the middle of a stream. If the GPU caused it, the CPU takes over, but the call still
 * fails, because a stream cannot be rewound. */
static Status fail_broken_off(offload_model *model, StateScope scope, Status status) {
    TRY(model_recover(model, status, 0));
    return fail_lost_with_gpu(scope);
}

/* The header holds the checksum and is written first. So a writer goes through the layers twice: once to
 * compute the checksum, and once to write them. */
struct offload_state_writer {
    XXH3_state_t hash;
    offload_session *session;
    StateHeader header;
    StateScope scope;
    uint32_t next_layer;
    bool had_gpu; /* when the writer started */
    bool header_written;
};

static void start_writer(offload_state_writer *writer, const offload_session *session, StateScope scope,
                         uint32_t tokens) {
    *writer = (offload_state_writer){.session = refreshable(session),
                                     .scope = scope,
                                     .header = header_of(session, scope, tokens),
                                     .had_gpu = session->model->gpu};
    start_checksum(&writer->hash, &writer->header);
}

/* A layer that does not forget only appends to its state, so further tokens leave the written part alone. */
static bool session_has_changed(const offload_state_writer *writer) {
    const offload_session *session = writer->session;
    if (network_forgets(session->model->network))
        return session->length != writer->header.tokens;
    return session->length < writer->header.tokens;
}

/* A session that has gone on since the GPU failed is no longer stale, but the CPU rounded its state anew. */
static bool was_lost_with_gpu(const offload_state_writer *writer) {
    return writer->session->stale || (writer->had_gpu && !writer->session->model->gpu);
}

static Status write_next_layer(offload_state_writer *writer, offload_write_fn *write, void *user) {
    offload_session *session = writer->session;
    uint32_t tokens = (uint32_t)writer->header.tokens;
    uint32_t index = writer->next_layer++;
    size_t bytes = layer_bytes(session->model->network->stateful[index], writer->scope, tokens);
    if (bytes == 0)
        return STATUS_OK;
    uint8_t *room = take_room(session->model, writer->scope, tokens);
    TRY(save_layer(session, index, tokens, room));
    return write(user, room, bytes) ? STATUS_OK : fail_transfer("written", writer->scope);
}

static Status checksum_step(offload_state_writer *writer) {
    offload_session *session = writer->session;
    if (was_lost_with_gpu(writer))
        start_writer(writer, session, writer->scope, (uint32_t)writer->header.tokens);
    Status status = session_refresh(session);
    if (status == STATUS_OK)
        status = write_next_layer(writer, add_to_checksum, &writer->hash);
    return status == STATUS_OK ? STATUS_OK : model_recover(session->model, status, 0);
}

static Status writer_step(offload_state_writer *writer, offload_write_fn *write, void *user, bool *done) {
    offload_session *session = writer->session;
    uint32_t layers = session->model->network->stateful_count;
    *done = false;
    if (session_has_changed(writer))
        return FAIL(STATUS_INVALID, "the session changed while it was being written");
    if (!writer->header_written && (writer->next_layer < layers || was_lost_with_gpu(writer)))
        return checksum_step(writer);
    if (!writer->header_written) {
        writer->header.checksum = XXH3_64bits_digest(&writer->hash);
        writer->header_written = true;
        writer->next_layer = 0;
        return write(user, &writer->header, sizeof writer->header) ? STATUS_OK
                                                                   : fail_transfer("written", writer->scope);
    }
    if (was_lost_with_gpu(writer))
        return fail_lost_with_gpu(writer->scope);
    *done = writer->next_layer == layers;
    Status status = *done ? STATUS_OK : write_next_layer(writer, write, user);
    return status == STATUS_OK ? STATUS_OK : fail_broken_off(session->model, writer->scope, status);
}

static Status write_state(const offload_session *session, StateScope scope, offload_write_fn *write,
                          void *user) {
    offload_state_writer writer;
    start_writer(&writer, session, scope, session->length);
    for (bool done = false; !done;)
        TRY(writer_step(&writer, write, user, &done));
    return STATUS_OK;
}

/* `cursor` points to the next byte of a buffer that is known to be large enough. */
static bool write_to_memory(void *cursor, const void *bytes, size_t size) {
    char **next = cursor;
    *next = mempcpy(*next, bytes, size);
    return true;
}

static Status save(const offload_session *session, char *state, size_t room) {
    size_t size = offload_session_state_size(session);
    if (room < size)
        return FAIL(STATUS_INVALID, "the state takes %zu bytes, and the buffer has %zu", size, room);
    return write_state(session, WHOLE_STATE, write_to_memory, &state);
}

offload_status offload_session_save(const offload_session *session, void *state, size_t size) {
    Status status = save(session, state, size);
    /* If the GPU failed half way, the session is now stale. Unlike a stream, a buffer can be filled again. */
    if (status == STATUS_IO && session->stale)
        status = save(session, state, size);
    return public_status(status);
}

static Status create_writer(const offload_session *session, StateScope scope, size_t length,
                            offload_state_writer **writer) {
    *writer = NULL;
    if (length > session->length)
        return FAIL(STATUS_INVALID, "cannot write %zu tokens of a session that has %u", length,
                    session->length);
    if (length < session->length && network_forgets(session->model->network))
        return FAIL(STATUS_UNSUPPORTED, "this model forgets, so only a whole session can be written");
    *writer = aligned_alloc(_Alignof(offload_state_writer), sizeof **writer);
    if (!*writer)
        return FAIL_NO_MEMORY();
    start_writer(*writer, session, scope, (uint32_t)length);
    return STATUS_OK;
}

offload_status offload_state_writer_create(const offload_session *session, size_t length,
                                           offload_state_writer **writer) {
    return public_status(create_writer(session, WHOLE_STATE, length, writer));
}

offload_status offload_state_writer_create_checkpoint(const offload_session *session,
                                                      offload_state_writer **writer) {
    return public_status(create_writer(session, CHECKPOINT, session->length, writer));
}

size_t offload_state_writer_size(const offload_state_writer *writer) {
    return state_size(writer->session->model->network, writer->scope, (uint32_t)writer->header.tokens);
}

offload_status offload_state_writer_step(offload_state_writer *writer, offload_write_fn *write, void *user,
                                         bool *done) {
    return public_status(writer_step(writer, write, user, done));
}

void offload_state_writer_destroy(offload_state_writer *writer) {
    free(writer);
}

offload_status offload_session_write(const offload_session *session, offload_write_fn *write, void *user) {
    return public_status(write_state(session, WHOLE_STATE, write, user));
}

offload_status offload_session_write_checkpoint(const offload_session *session, offload_write_fn *write,
                                                void *user) {
    return public_status(write_state(session, CHECKPOINT, write, user));
}

static Status fail_damaged(StateScope scope) {
    return FAIL(STATUS_DAMAGED, "the %s is truncated or damaged", nouns[scope]);
}

static Status check_header(const offload_model *model, StateScope scope, const StateHeader *header) {
    if (memcmp(header->magic, magics[scope], sizeof header->magic) != 0)
        return FAIL(STATUS_DAMAGED, "this is not a %s", nouns[scope]);
    if (header->version < 1 || header->version > STATE_VERSION)
        return FAIL(STATUS_UNSUPPORTED, "the %s has format version %u; upgrade offload", nouns[scope],
                    header->version);
    if (header->model != model_hash(model, header->version) || header->kv_type != model->options.kv_type)
        return FAIL(STATUS_INVALID, "the session was saved with another model or another KV type");
    if (header->calibrated && !has_calibrations(model->network, scope))
        return fail_damaged(scope);
    return header->tokens <= UINT32_MAX ? STATUS_OK : fail_damaged(scope);
}

/* Records the restored length. After a failure it empties the session, since half a state is of no use. */
static Status end_restoring(offload_session *session, StateScope scope, uint32_t tokens, Status status) {
    session->length = tokens;
    session->unknown_tokens = scope == WHOLE_STATE ? tokens : min_u64(session->unknown_tokens, tokens);
    session->has_logits = session->stale = false;
    if (status != STATUS_OK || tokens == 0)
        session_empty(session);
    else
        session_release_spare_pages(session);
    return status;
}

static Status read_layers(offload_session *session, StateScope scope, const StateHeader *header,
                          offload_read_fn *read, void *user) {
    const Network *network = session->model->network;
    uint32_t tokens = (uint32_t)header->tokens;
    uint8_t *room = take_room(session->model, scope, tokens);
    XXH3_state_t hash;
    start_checksum(&hash, header);
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        bool missing = is_missing(network->stateful[i], header);
        size_t bytes = missing ? 0 : layer_bytes(network->stateful[i], scope, tokens);
        if (bytes > 0 && !read(user, room, bytes))
            return fail_transfer("read", scope);
        add_to_checksum(&hash, room, bytes);
        if (is_saved(network->stateful[i], scope) && tokens > 0)
            TRY(restore_layer(session, i, tokens, missing ? NULL : room));
    }
    return XXH3_64bits_digest(&hash) == header->checksum ? STATUS_OK : fail_damaged(scope);
}

/* Returns the header of a state in memory, or zeros if the state is too short to have one. */
static StateHeader header_in(const void *state, size_t size) {
    StateHeader header = {0};
    if (size >= sizeof header)
        memcpy(&header, state, sizeof header);
    return header;
}

static bool read_from_memory(void *cursor, void *bytes, size_t size) {
    const char **next = cursor;
    memcpy(bytes, *next, size);
    *next += size;
    return true;
}

/* A state in memory can be checked before any of it is used, so a damaged one leaves the session unchanged.
 */
static Status restore(offload_session *session, const char *state, size_t size) {
    const Network *network = session->model->network;
    StateHeader header = header_in(state, size);
    TRY(check_header(session->model, WHOLE_STATE, &header));
    uint32_t tokens = (uint32_t)header.tokens;
    size_t stated = state_size(network, WHOLE_STATE, tokens);
    for (uint32_t i = 0; i < network->stateful_count; i++)
        if (is_missing(network->stateful[i], &header))
            stated -= layer_bytes(network->stateful[i], WHOLE_STATE, tokens);
    if (size < stated || checksum(state, stated) != header.checksum)
        return fail_damaged(WHOLE_STATE);
    TRY(session_reserve(session, tokens));
    const char *next = state + sizeof header;
    Status status = read_layers(session, WHOLE_STATE, &header, read_from_memory, &next);
    return end_restoring(session, WHOLE_STATE, tokens, status);
}

offload_status offload_session_restore(offload_session *session, const void *state, size_t size) {
    Status status = restore(session, state, size);
    if (status == STATUS_OK)
        return OFFLOAD_OK;
    /* If it was the GPU that failed, the CPU takes over, and the state is restored there. */
    status = model_recover(session->model, status, header_in(state, size).tokens);
    if (status == STATUS_OK)
        status = restore(session, state, size);
    return public_status(status);
}

static Status read_state(offload_session *session, StateScope scope, offload_read_fn *read, void *user) {
    StateHeader header;
    if (!read(user, &header, sizeof header))
        return fail_transfer("read", scope);
    TRY(check_header(session->model, scope, &header));
    uint32_t tokens = (uint32_t)header.tokens;
    if (scope == CHECKPOINT && tokens > session->length)
        return FAIL(STATUS_INVALID, "the checkpoint is at token %u, and the session has only %u", tokens,
                    session->length);
    if (scope == CHECKPOINT)
        TRY(session_refresh(session));
    TRY(session_reserve(session, tokens));
    Status status = end_restoring(session, scope, tokens, read_layers(session, scope, &header, read, user));
    return status == STATUS_OK ? STATUS_OK : fail_broken_off(session->model, scope, status);
}

offload_status offload_session_read(offload_session *session, offload_read_fn *read, void *user) {
    return public_status(read_state(session, WHOLE_STATE, read, user));
}

offload_status offload_session_read_checkpoint(offload_session *session, offload_read_fn *read, void *user) {
    return public_status(read_state(session, CHECKPOINT, read, user));
}
