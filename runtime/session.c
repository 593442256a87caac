#include "runtime/session.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/moe/spot_check.h"

_Static_assert((int)MAX_BATCH == (int)OFFLOAD_MAX_BATCH, "the limits have drifted apart");
_Static_assert((int)MAX_BATCH <= (int)MAX_TEXTS, "the policy has room for a batch");

/* A call's progress through its tokens. */
typedef struct {
    offload_session *session;
    size_t done, chunk, total;
    /* A chunk that the CPU repeats after the GPU has failed must not deliver any logits twice. */
    size_t logits_row, logits_delivered;
} Progress;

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
    if (model->gpu && model->automatic &&
        !(session->tokens = malloc(session->context * sizeof *session->tokens)))
        return FAIL_NO_MEMORY();
    TRY(struct_import(&session->options, sizeof session->options, options, "offload_session_options"));
    user_observer_init(&session->watcher, session->options.progress, session->options.cancel,
                       session->options.user);
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        if (!(session->states[i] = calloc(1, layer->state->bytes(layer, session->context))))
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

static void step_done(void *user, uint32_t done, uint32_t steps) {
    const Progress *progress = user;
    observer_progress(&progress->session->watcher.observer, STAGE_PREFILL,
                      progress->done + progress->chunk * done / steps, progress->total);
}

static void logits_ready(void *user, const float *logits) {
    Progress *progress = user;
    const offload_session_options *options = &progress->session->options;
    if (progress->logits_row++ < progress->logits_delivered)
        return;
    progress->logits_delivered++;
    options->logits(options->user, logits);
}

static void report_routing(const offload_session *session, offload_phase phase, const uint16_t *routes,
                           Sequence sequence) {
    CacheShape shape = session->model->network->moe;
    for (size_t row = 0; session->options.routing && shape.layers > 0 && row < sequence.rows; row++)
        session->options.routing(session->options.user, phase,
                                 routes + (sequence.first_row + row) * shape.layers * shape.top_k);
}

static Status forward(const Network *network, Pass *pass, const uint32_t *texts) {
    if (pass->cache)
        expert_cache_set_texts(pass->cache, texts, pass->sequence_count);
    Status status = network_forward(network, pass);
    if (pass->cache)
        expert_cache_settle(pass->cache);
    return status;
}

static Status run_locked_pass(offload_session *const *sessions, uint32_t count, offload_phase phase,
                              Pass pass) {
    offload_model *model = sessions[0]->model;
    uint32_t rows = pass.token_count / count;
    CounterSnapshot before = model_snapshot_counters(model);
    /* Scratch first: what it gives back spares the new pages an eviction. */
    model_take_scratch(model, pass.token_count, pass.scratch);
    Sequence sequences[MAX_BATCH];
    uint32_t texts[MAX_BATCH];
    for (uint32_t i = 0; i < count; i++) {
        TRY(session_reserve(sessions[i], sessions[i]->length + rows));
        sequences[i] = (Sequence){i * rows, rows, sessions[i]->length, sessions[i]->states};
        texts[i] = sessions[i]->text;
    }
    /* Computing a stale session again leaves its logits as they are, and counts in no statistics. */
    bool repeating = sessions[0]->stale;
    for (uint32_t i = 0; i < count && !repeating; i++)
        sessions[i]->has_logits = false;
    if (model->spot_check)
        spot_check_begin_pass(model->spot_check, pass.token_count);
    pass.model_path = model->source->path;
    pass.cpu = model->device;
    pass.gpu = model->gpu;
    pass.cache = model->cache;
    pass.vram_cache = model->vram_cache;
    pass.spot_check = model->spot_check;
    pass.queue = model->queue;
    pass.memory_watch = model->memory_watch;
    pass.sequences = sequences;
    pass.sequence_count = count;
    pass.charged_until = clock_seconds();
    pass.next_observer_poll = pass.charged_until + OBSERVER_POLL_SECONDS;
    model->device->row_kind = phase == OFFLOAD_PHASE_DECODE ? ROWS_DECODED : ROWS_OF_PROMPT;
    model->running_pass = &pass;
    Status status = forward(model->network, &pass, texts);
    model->running_pass = NULL;
    model->device->abandoned = false;
    model->gpu_fault = pass.gpu_fault;
    /* A GPU that has failed leaves nonsense, so its failure comes before any that the nonsense caused. */
    Status waited = model_wait(model);
    status = waited != STATUS_OK ? waited : status;
    if (!repeating)
        model_record(model, phase, &before, status == STATUS_OK ? pass.token_count : 0, pass.seconds);
    TRY(status);
    for (uint32_t i = 0; i < count; i++) {
        offload_session *session = sessions[i];
        if (session->tokens && !repeating)
            memcpy(session->tokens + session->length, pass.tokens + (size_t)i * rows,
                   rows * sizeof *pass.tokens);
        session->length += rows;
        if (!repeating)
            report_routing(session, phase, pass.routes, sequences[i]);
    }
    return STATUS_OK;
}

/* Gives each of the sessions an equal part of the pass's tokens. The pass comes with its callbacks. */
static Status run_pass(offload_session *const *sessions, uint32_t count, offload_phase phase, Pass pass) {
    model_lock(sessions[0]->model);
    Status status = run_locked_pass(sessions, count, phase, pass);
    model_unlock(sessions[0]->model);
    return status;
}

void session_empty(offload_session *session) {
    session_release_pages(session);
    session->length = session->unknown_tokens = 0;
    session->has_logits = session->stale = false;
}

void session_lose_state(offload_session *session) {
    session_release_pages(session);
    session->stale = session->length > 0;
}

Status session_refresh(offload_session *session) {
    TRY(model_check_usable(session->model));
    if (!session->stale)
        return STATUS_OK;
    if (session->unknown_tokens > 0)
        return FAIL(STATUS_IO,
                    "the session's state was lost with the GPU, and a saved state holds no tokens; "
                    "restore it again, or give it its tokens with offload_session_set_tokens");
    uint32_t length = session->length;
    report_note("computing a conversation's %u tokens again on the CPU", length);
    Status status = STATUS_OK;
    session->length = 0;
    while (status == STATUS_OK && session->length < length)
        status =
            run_pass(&session, 1, OFFLOAD_PHASE_PREFILL,
                     (Pass){.observer = &session->watcher.observer,
                            .tokens = session->tokens + session->length,
                            .token_count = min_u64(session->model->plan.chunk, length - session->length)});
    session->length = length;
    if (status == STATUS_OK)
        session->stale = false;
    else
        session_release_pages(session);
    return status;
}

static Status run_chunk(offload_session *session, offload_phase phase, const int32_t *tokens,
                        Progress *progress) {
    TRY(session_refresh(session));
    progress->chunk = min_u64(session->model->plan.chunk, progress->total - progress->done);
    progress->logits_row = progress->done;
    bool last = progress->done + progress->chunk == progress->total;
    TRY(run_pass(&session, 1, phase,
                 (Pass){.observer = &session->watcher.observer,
                        .tokens = tokens + progress->done,
                        .token_count = (uint32_t)progress->chunk,
                        .logits = last || session->options.logits ? session->logits : NULL,
                        .logits_ready = session->options.logits ? logits_ready : NULL,
                        .step_done = phase == OFFLOAD_PHASE_PREFILL ? step_done : NULL,
                        .user = progress}));
    progress->done += progress->chunk;
    return STATUS_OK;
}

static Status check_tokens(const Network *network, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || (uint32_t)tokens[i] >= network->vocab_size)
            return FAIL(STATUS_INVALID, "the token id %d is outside the model's vocabulary, 0 to %u",
                        tokens[i], network->vocab_size - 1);
    return STATUS_OK;
}

static Status append(offload_session *session, offload_phase phase, const int32_t *tokens, size_t count) {
    offload_model *model = session->model;
    if (count == 0)
        return FAIL(STATUS_INVALID, "the prompt has no tokens");
    TRY(session_check_length(session, session->length + count));
    TRY(check_tokens(model->network, tokens, count));
    Progress progress = {.session = session, .total = count};
    while (progress.done < count) {
        Status status = run_chunk(session, phase, tokens, &progress);
        if (status == STATUS_OK)
            continue;
        session_release_spare_pages(session);
        TRY(model_recover(model, status, count - progress.done));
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

typedef struct {
    offload_session *const *sessions;
    size_t count;
    size_t logits_row, logits_delivered; /* as in Progress */
} Batch;

static bool any_cancels(void *user) {
    const Batch *batch = user;
    for (size_t i = 0; i < batch->count; i++)
        if (observer_check(&batch->sessions[i]->watcher.observer) != STATUS_OK)
            return true;
    return false;
}

/* They come through the last session's own logits. */
static void deliver_logits(void *user, const float *logits) {
    Batch *batch = user;
    size_t row = batch->logits_row++;
    offload_session *session = batch->sessions[row];
    memmove(session->logits, logits, session->model->network->vocab_size * sizeof *logits);
    if (row < batch->logits_delivered)
        return;
    batch->logits_delivered++;
    if (session->options.logits)
        session->options.logits(session->options.user, session->logits);
}

static Status check_batch(offload_session *const *sessions, size_t count) {
    const offload_model *model = sessions[0]->model;
    uint32_t most = min_u64(max_u64(model->options.sessions, model->plan.chunk), MAX_BATCH);
    if (count > most)
        return FAIL(STATUS_INVALID, "this model decodes at most %u sessions together, not %zu", most, count);
    for (size_t i = 0; i < count; i++)
        for (size_t earlier = 0; earlier < i; earlier++)
            if (sessions[i] == sessions[earlier] || sessions[i]->model != model)
                return FAIL(STATUS_INVALID, "a batch takes different sessions of one model");
    return STATUS_OK;
}

static Status run_batch(Batch *batch, const int32_t *tokens) {
    offload_session *const *sessions = batch->sessions;
    uint32_t count = (uint32_t)batch->count;
    TRY(check_batch(sessions, batch->count));
    TRY(check_tokens(sessions[0]->model->network, tokens, count));
    for (size_t i = 0; i < count; i++)
        TRY(session_refresh(sessions[i]));
    batch->logits_row = 0;
    return run_pass(sessions, count, OFFLOAD_PHASE_DECODE,
                    (Pass){.observer = &(Observer){.cancel = any_cancels, .user = batch},
                           .tokens = tokens,
                           .token_count = count,
                           .logits = sessions[count - 1]->logits,
                           .logits_ready = deliver_logits,
                           .user = batch});
}

static Status decode_batch(offload_session *const *sessions, const int32_t *tokens, size_t count) {
    if (count == 0)
        return FAIL(STATUS_INVALID, "the batch has no sessions");
    Batch batch = {.sessions = sessions, .count = count};
    Status status = run_batch(&batch, tokens);
    if (status != STATUS_OK) {
        TRY(model_recover(sessions[0]->model, status, count));
        TRY(run_batch(&batch, tokens));
    }
    for (size_t i = 0; i < count; i++)
        sessions[i]->has_logits = true;
    return STATUS_OK;
}

offload_status offload_session_decode_batch(offload_session *const *sessions, const int32_t *tokens,
                                            size_t count) {
    return public_status(decode_batch(sessions, tokens, count));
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
    TRY(check_tokens(session->model->network, tokens, count));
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
    if (session->stale)
        return true;
    for (uint32_t i = 0; length > 0 && length < session->length && i < network->stateful_count; i++)
        if (!network->stateful[i]->state->can_truncate(network->stateful[i], session->states[i],
                                                       (uint32_t)length))
            return false;
    return true;
}

size_t offload_session_can_keep(const offload_session *session, size_t length) {
    for (length = min_u64(length, session->length); !can_truncate(session, length);)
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
    session->has_logits &= length == session->length;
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
