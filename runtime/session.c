#include "runtime/session.h"

#include <stdlib.h>
#include <string.h>

/* Returns an id for the cache policy that no other session has, or MAX_TEXTS if all are taken. */
static uint32_t first_free_text(const offload_model *model) {
    bool taken[MAX_TEXTS + 1] = {false};
    for (const offload_session *session = model->sessions; session; session = session->next)
        taken[session->text] = true;
    uint32_t text = 0;
    while (text < MAX_TEXTS && taken[text])
        text++;
    return text;
}

static Status create(offload_session *session, offload_model *model, const offload_session_options *options) {
    const Network *network = model->network;
    session->model = model;
    session->context = model->plan.context;
    session->text = first_free_text(model);
    session->next = model->sessions;
    model->sessions = session;
    if (model->gpu && model->automatic) {
        session->tokens = malloc(session->context * sizeof *session->tokens);
        if (!session->tokens)
            return FAIL_NO_MEMORY();
    }
    TRY(struct_import(&session->options, sizeof session->options, options, "offload_session_options"));
    user_observer_init(&session->watcher, session->options.progress, session->options.cancel,
                       session->options.user);
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        session->states[i] = calloc(1, layer->state->bytes(layer, session->context));
        if (!session->states[i])
            return FAIL_NO_MEMORY();
    }
    session->logits = malloc(network->vocab_size * sizeof *session->logits);
    return session->logits ? STATUS_OK : FAIL_NO_MEMORY();
}

offload_status offload_session_create(offload_model *model, const offload_session_options *options,
                                      offload_session **session) {
    *session = calloc(1, sizeof **session);
    Status status = *session ? create(*session, model, options) : FAIL_NO_MEMORY();
    if (status != STATUS_OK) {
        offload_session_destroy(*session);
        *session = NULL;
    }
    return public_status(status);
}

void offload_session_destroy(offload_session *session) {
    if (!session)
        return;
    session_release_pages(session);
    for (uint32_t i = 0; i < session->model->network->stateful_count; i++)
        free(session->states[i]);
    offload_session **link = &session->model->sessions;
    while (*link != session)
        link = &(*link)->next;
    *link = session->next;
    free(session->tokens);
    free(session->logits);
    free(session);
}

void session_empty(offload_session *session) {
    session_release_pages(session);
    session->length = 0;
    session->unknown_tokens = 0;
    session->has_logits = false;
    session->stale = false;
}

void session_lose_state(offload_session *session) {
    session_release_pages(session);
    session->stale = session->length > 0;
}

Status session_check_tokens(const offload_session *session, const int32_t *tokens, size_t count) {
    const Network *network = session->model->network;
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || (uint32_t)tokens[i] >= network->vocab_size)
            return FAIL(STATUS_INVALID, "the token id %d is outside the model's vocabulary, 0 to %u",
                        tokens[i], network->vocab_size - 1);
    return STATUS_OK;
}

const float *offload_session_logits(const offload_session *session) {
    return session->has_logits ? session->logits : NULL;
}

size_t offload_session_length(const offload_session *session) {
    return session->length;
}

static Status set_tokens(offload_session *session, const int32_t *tokens, size_t count) {
    if (count != session->length)
        return FAIL(STATUS_INVALID, "the session has %u tokens, not %zu", session->length, count);
    TRY(session_check_tokens(session, tokens, count));
    if (session->tokens && count > 0)
        memcpy(session->tokens, tokens, count * sizeof *tokens);
    session->unknown_tokens = 0;
    return STATUS_OK;
}

offload_status offload_session_set_tokens(offload_session *session, const int32_t *tokens, size_t count) {
    return public_status(set_tokens(session, tokens, count));
}

static bool can_truncate(const offload_session *session, size_t length) {
    const Network *network = session->model->network;
    if (session->stale || length == 0 || length >= session->length)
        return true;
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        if (layer->state->can_truncate &&
            !layer->state->can_truncate(layer, session->states[i], (uint32_t)length))
            return false;
    }
    return true;
}

size_t offload_session_can_keep(const offload_session *session, size_t length) {
    length = min_u64(length, session->length);
    while (!can_truncate(session, length))
        length--;
    return length;
}

static Status truncate_to(offload_session *session, size_t length) {
    if (length > session->length)
        return FAIL(STATUS_INVALID, "cannot keep %zu tokens of a session that has %u", length,
                    session->length);
    if (!can_truncate(session, length))
        return FAIL(STATUS_UNSUPPORTED,
                    "this model cannot go back to token %zu; restore a saved state instead", length);
    if (length < session->length)
        session->has_logits = false;
    session->length = (uint32_t)length;
    session->unknown_tokens = min_u64(session->unknown_tokens, length);
    if (length == 0)
        session_empty(session);
    else
        session_release_spare_pages(session);
    return STATUS_OK;
}

offload_status offload_session_truncate(offload_session *session, size_t length) {
    return public_status(truncate_to(session, length));
}
