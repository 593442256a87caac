#include "runtime/session.h"

#include <stdlib.h>
#include <string.h>

/* A call's progress through its tokens. */
typedef struct {
    offload_session *session;
    size_t done, chunk, total;
} Progress;

static Status create(offload_session *session, offload_model *model, const offload_session_options *options) {
    const Network *network = model->network;
    session->model = model;
    session->memory = (StateMemory){.device = model->device, .arena = model->arena};
    TRY(struct_import(&session->options, sizeof session->options, options, "offload_session_options"));
    user_observer_init(&session->watcher, session->options.progress, session->options.cancel,
                       session->options.user);
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        if (!(session->states[i] = calloc(1, layer->state->bytes(layer, model->plan.context))))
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
    if (session->memory.pages.slabs > 0)
        arena_release_pages(session->memory.arena, &session->memory.pages);
    for (uint32_t i = 0; i < session->model->network->stateful_count; i++)
        free(session->states[i]);
    free(session->logits);
    free(session);
}

static Status check_length(const offload_session *session, size_t length) {
    uint32_t context = session->model->plan.context;
    if (length > context)
        return FAIL(STATUS_CONTEXT_FULL,
                    "%zu tokens do not fit in the context of %u; raise -c or shorten the prompt", length,
                    context);
    return STATUS_OK;
}

Status session_reserve(offload_session *session, size_t length) {
    const Network *network = session->model->network;
    TRY(check_length(session, length));
    model_claim(session->model);
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        if (!layer->state->reserve(layer, session->states[i], &session->memory, (uint32_t)length))
            return FAIL(STATUS_CONTEXT_FULL,
                        "other sessions hold the rest of the context; destroy one, or raise -c");
    }
    return STATUS_OK;
}

static void step_done(void *user, uint32_t done, uint32_t steps) {
    const Progress *progress = user;
    observer_progress(&progress->session->watcher.observer, STAGE_PREFILL,
                      progress->done + progress->chunk * done / steps, progress->total);
}

static void logits_ready(void *user, const float *logits) {
    const offload_session_options *options = &((const Progress *)user)->session->options;
    options->logits(options->user, logits);
}

static void report_routing(const offload_session *session, offload_phase phase, const Pass *pass) {
    CacheShape shape = session->model->network->moe;
    for (size_t token = 0; session->options.routing && shape.layers > 0 && token < pass->token_count; token++)
        session->options.routing(session->options.user, phase,
                                 pass->routes + token * shape.layers * shape.top_k);
}

static Status run_chunk(offload_session *session, offload_phase phase, const int32_t *tokens,
                        Progress *progress) {
    offload_model *model = session->model;
    uint32_t count = (uint32_t)progress->chunk;
    bool last = progress->done + count == progress->total;
    model_claim(model);
    Readings before = model_readings(model);
    /* Scratch first: what it gives back spares the new pages an eviction. */
    uint8_t *scratch =
        arena_resize_scratch(model->arena, network_scratch_bytes(model->network, model->device, count));
    TRY(session_reserve(session, session->length + count));
    Pass pass = {.model_path = model->source->path,
                 .device = model->device,
                 .cache = model->cache,
                 .queue = model->queue,
                 .observer = &session->watcher.observer,
                 .tokens = tokens,
                 .token_count = count,
                 .position = session->length,
                 .states = session->states,
                 .logits = last || session->options.logits ? session->logits : NULL,
                 .logits_ready = session->options.logits ? logits_ready : NULL,
                 .step_done = phase == OFFLOAD_PHASE_PREFILL ? step_done : NULL,
                 .user = progress,
                 .scratch = scratch,
                 .charged_until = clock_seconds()};
    Status status = network_forward(model->network, &pass);
    if (model->cache)
        expert_cache_settle(model->cache);
    model_record(model, phase, &before, status == STATUS_OK ? count : 0, pass.seconds);
    TRY(status);
    session->length += count;
    report_routing(session, phase, &pass);
    return STATUS_OK;
}

static Status append(offload_session *session, offload_phase phase, const int32_t *tokens, size_t count) {
    const offload_model *model = session->model;
    if (count == 0)
        return FAIL(STATUS_INVALID, "the prompt has no tokens");
    TRY(check_length(session, session->length + count));
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || (uint32_t)tokens[i] >= model->network->vocab_size)
            return FAIL(STATUS_INVALID, "the token id %d is outside the model's vocabulary, 0 to %u",
                        tokens[i], model->network->vocab_size - 1);
    session->has_logits = false;
    for (Progress progress = {session, .total = count}; progress.done < count;
         progress.done += progress.chunk) {
        progress.chunk = min_u64(model->plan.chunk, count - progress.done);
        TRY(run_chunk(session, phase, tokens + progress.done, &progress));
    }
    session->has_logits = true;
    return STATUS_OK;
}

offload_status offload_session_prefill(offload_session *session, const int32_t *tokens, size_t count) {
    return public_status(append(session, OFFLOAD_PHASE_PREFILL, tokens, count));
}

offload_status offload_session_decode(offload_session *session, int32_t token) {
    return public_status(append(session, OFFLOAD_PHASE_DECODE, &token, 1));
}

const float *offload_session_logits(const offload_session *session) {
    return session->has_logits ? session->logits : NULL;
}

size_t offload_session_length(const offload_session *session) {
    return session->length;
}

static Status truncate_to(offload_session *session, size_t length) {
    const Network *network = session->model->network;
    if (length > session->length)
        return FAIL(STATUS_INVALID, "cannot keep %zu tokens of a session that has %u", length,
                    session->length);
    if (length == session->length)
        return STATUS_OK;
    for (uint32_t i = 0; length > 0 && i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        if (!layer->state->can_truncate(layer, session->states[i], (uint32_t)length))
            return FAIL(STATUS_UNSUPPORTED,
                        "this model cannot go back to token %zu; restore a saved state instead", length);
    }
    /* An emptied session gives its pages back to the slots. */
    for (uint32_t i = 0; length == 0 && i < network->stateful_count; i++)
        memset(session->states[i], 0,
               network->stateful[i]->state->bytes(network->stateful[i], session->model->plan.context));
    if (length == 0)
        arena_release_pages(session->memory.arena, &session->memory.pages);
    session->length = (uint32_t)length;
    session->has_logits = false;
    return STATUS_OK;
}

offload_status offload_session_truncate(offload_session *session, size_t length) {
    return public_status(truncate_to(session, length));
}
