/* Saved sessions: a header, then each layer's state in order. docs/library.md specifies the bytes. */
#include <string.h>
#include <xxhash.h>

#include "runtime/session.h"

#define STATE_MAGIC "OFLSTATE"

enum { STATE_VERSION = 1 };

typedef struct {
    char magic[8];
    uint64_t checksum; /* of all that follows it */
    uint32_t version, kv_type;
    uint64_t model, tokens;
} StateHeader;

_Static_assert(sizeof(StateHeader) == 40, "the header has no padding");

static size_t state_size(const Network *network, uint32_t tokens) {
    size_t size = sizeof(StateHeader);
    for (uint32_t i = 0; i < network->stateful_count; i++)
        size += network->stateful[i]->state->saved_bytes(network->stateful[i], tokens);
    return size;
}

static uint64_t checksum(const void *state, size_t size) {
    return XXH3_64bits((const char *)state + offsetof(StateHeader, version),
                       size - offsetof(StateHeader, version));
}

size_t offload_session_state_size(const offload_session *session) {
    return state_size(session->model->network, session->length);
}

static Status save(const offload_session *session, char *state, size_t room) {
    const offload_model *model = session->model;
    size_t size = offload_session_state_size(session);
    if (room < size)
        return FAIL(STATUS_INVALID, "the state takes %zu bytes, and the buffer has %zu", size, room);
    char *at = state + sizeof(StateHeader);
    for (uint32_t i = 0; i < model->network->stateful_count; i++) {
        const Layer *layer = model->network->stateful[i];
        layer->state->save(layer, session->states[i], model->device, session->length, at);
        at += layer->state->saved_bytes(layer, session->length);
    }
    TRY(model->device->ops->wait(model->device));
    StateHeader header = {STATE_MAGIC,    0, STATE_VERSION, model->options.kv_type, model->fingerprint,
                          session->length};
    memcpy(state, &header, sizeof header);
    header.checksum = checksum(state, size);
    memcpy(state, &header, sizeof header);
    return STATUS_OK;
}

offload_status offload_session_save(const offload_session *session, void *state, size_t size) {
    return public_status(save(session, state, size));
}

static Status check_state(const offload_model *model, const void *state, size_t size, StateHeader *header) {
    if (size < sizeof *header || memcmp(state, STATE_MAGIC, sizeof header->magic) != 0)
        return FAIL(STATUS_DAMAGED, "this is not a saved session");
    memcpy(header, state, sizeof *header);
    if (header->version != STATE_VERSION)
        return FAIL(STATUS_UNSUPPORTED, "the saved session has format version %u; upgrade offload",
                    header->version);
    if (header->model != model->fingerprint || header->kv_type != model->options.kv_type)
        return FAIL(STATUS_INVALID, "the session was saved with another model or another KV type");
    size_t stated =
        header->tokens <= UINT32_MAX ? state_size(model->network, (uint32_t)header->tokens) : SIZE_MAX;
    if (size < stated || checksum(state, stated) != header->checksum)
        return FAIL(STATUS_DAMAGED, "the saved session is truncated or damaged");
    return STATUS_OK;
}

static Status restore(offload_session *session, const char *state, size_t size) {
    const offload_model *model = session->model;
    StateHeader header;
    TRY(check_state(model, state, size, &header));
    TRY(session_reserve(session, header.tokens));
    session->length = (uint32_t)header.tokens;
    session->has_logits = false;
    state += sizeof header;
    for (uint32_t i = 0; i < model->network->stateful_count; i++) {
        const Layer *layer = model->network->stateful[i];
        layer->state->restore(layer, session->states[i], model->device, session->length, state);
        state += layer->state->saved_bytes(layer, session->length);
    }
    return model->device->ops->wait(model->device);
}

offload_status offload_session_restore(offload_session *session, const void *state, size_t size) {
    return public_status(restore(session, state, size));
}
