/* The pages of a session's layer states. They are taken in the order of the tokens that they will hold, all
 * layers for each KV_PAGE_TOKENS in turn, so that those of a sequence's end lie in slabs of their own and can
 * go back. */
#include <string.h>

#include "runtime/session.h"

Status session_check_length(const offload_session *session, size_t length) {
    uint32_t context = session->model->plan.context;
    if (length > context)
        return FAIL(STATUS_CONTEXT_FULL,
                    "%zu tokens do not fit in the context of %u; raise -c or shorten the prompt", length,
                    context);
    return STATUS_OK;
}

static Status reserve_in_every_layer(offload_session *session, uint32_t length) {
    const Network *network = session->model->network;
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        Place place = network_state_place(network, i);
        StateMemory *memory = &session->memory[place];
        /* The arenas are new if the model has moved to the CPU. */
        memory->device = model_device(session->model, place);
        memory->arena = session->model->arenas[place];
        if (!layer->state->reserve(layer, session->states[i], memory, length))
            return FAIL(STATUS_CONTEXT_FULL,
                        "other sessions hold the rest of the context; destroy one, or raise -c");
    }
    session->reserved = length;
    return STATUS_OK;
}

Status session_reserve(offload_session *session, size_t length) {
    TRY(model_check_usable(session->model));
    TRY(session_check_length(session, length));
    Status status = STATUS_OK;
    model_lock(session->model);
    while (status == STATUS_OK && session->reserved < length)
        status =
            reserve_in_every_layer(session, min_u64(length, round_up(session->reserved + 1, KV_PAGE_TOKENS)));
    model_unlock(session->model);
    return status;
}

void session_release_pages(offload_session *session) {
    const Network *network = session->model->network;
    for (uint32_t i = 0; i < network->stateful_count && session->states[i]; i++)
        memset(session->states[i], 0,
               network->stateful[i]->state->bytes(network->stateful[i], session->context));
    session->reserved = 0;
    for (StateMemory *memory = session->memory; memory < session->memory + PLACE_COUNT; memory++) {
        if (memory->pages.slabs == 0)
            continue;
        model_lock(session->model);
        arena_release_pages(memory->arena, &memory->pages);
        model_unlock(session->model);
    }
}

/* Returns the length whose pages must stay. Pages go back in the reverse of the order in which they were
 * taken, so all must stay up to the last one that a state that cannot shrink, such as a window, may take. */
static uint32_t length_to_keep(const offload_session *session) {
    const Network *network = session->model->network;
    uint32_t kept = (uint32_t)round_up(session->length, KV_PAGE_TOKENS);
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        const StateKind *kind = layer->state;
        while (!kind->shrink && kind->page_count(layer, kept) < kind->page_count(layer, session->context))
            kept += KV_PAGE_TOKENS;
    }
    return kept;
}

void session_release_spare_pages(offload_session *session) {
    const Network *network = session->model->network;
    if (session->length == 0) {
        session_release_pages(session);
        return;
    }
    uint32_t kept = length_to_keep(session);
    model_lock(session->model);
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        if (layer->state->shrink)
            layer->state->shrink(layer, session->states[i], &session->memory[network_state_place(network, i)],
                                 kept);
    }
    model_unlock(session->model);
    session->reserved = min_u64(session->reserved, kept);
}
