/* Adds tokens to sessions: it turns prefill, decode and verify calls into passes, and repeats a pass on the
 * CPU if the GPU has failed. */
#include <string.h>

#include "runtime/forward/executor.h"
#include "runtime/moe/spot_check.h"
#include "runtime/prefill_order.h"
#include "runtime/recorded_tokens.h"
#include "runtime/session.h"

_Static_assert((int)MAX_BATCH == (int)OFFLOAD_MAX_BATCH, "the public limit must equal the internal one");
_Static_assert((int)MAX_BATCH <= (int)MAX_TEXTS, "the policy has room for a batch");

static offload_phase phase_of(PassKind kind) {
    return kind == PASS_PREFILL ? OFFLOAD_PHASE_PREFILL : OFFLOAD_PHASE_DECODE;
}

typedef struct {
    const SessionTokens *parts;
    uint32_t count;
} PassSessions;

static bool any_session_cancels(void *user) {
    const PassSessions *sessions = user;
    for (uint32_t i = 0; i < sessions->count; i++)
        if (observer_check(&sessions->parts[i].session->watcher.observer) != STATUS_OK)
            return true;
    return false;
}

static void clear_routing_details(const offload_session *session) {
    offload_routing_detail *details = session->options.routing_details;
    if (details)
        memset(details, 0, session->model->network->moe.layers * sizeof *details);
}

/* Remembers the tokens that the pass has kept for a session, and reports their routes to its callback. */
static void record_rows(offload_session *session, const Pass *pass, uint32_t index) {
    const Sequence *sequence = &pass->request.sequences[index];
    CacheShape shape = session->model->network->moe;
    uint32_t rows = pass->kept_rows[index];
    if (session->tokens)
        memcpy(session->tokens + sequence->position, pass->request.tokens + sequence->first_row,
               rows * sizeof *session->tokens);
    if (!session->options.routing || shape.layers == 0)
        return;
    if (!pass->request.routing_details)
        clear_routing_details(session);
    for (size_t row = 0; row < rows; row++)
        session->options.routing(session->options.user, phase_of(pass->request.kind),
                                 pass->routes + (sequence->first_row + row) * shape.layers * shape.top_k);
}

/* Does the work of run_pass, while the model's lock is held. */
static Status run_locked_pass(const SessionTokens *parts, uint32_t count, PassRequest request) {
    offload_model *model = parts[0].session->model;
    /* Computing a stale session again leaves its logits as they are, and counts in no statistics. */
    bool repeating = parts[0].session->stale;
    Sequence sequences[MAX_BATCH];
    for (uint32_t i = 0; i < count; i++) {
        SessionTokens part = parts[i];
        sequences[i] = (Sequence){.first_row = request.rows,
                                  .rows = part.count,
                                  .position = part.session->length,
                                  .text = part.session->text,
                                  .states = part.session->states,
                                  .logits = part.session->logits};
        request.rows += part.count;
    }
    request.sequences = sequences;
    request.sequence_count = count;
    /* Only a lone decoded token has its runners-up ranked. It is never a draft, so it is always kept. */
    if (request.kind != PASS_PREFILL && request.kind != PASS_DRAFT && request.rows == 1) {
        request.routing_details = parts[0].session->options.routing_details;
        clear_routing_details(parts[0].session);
    }
    PassSessions sessions = {.parts = parts, .count = count};
    request.observer = &(Observer){.cancel = any_session_cancels, .user = &sessions};

    CounterSnapshot before = model_snapshot_counters(model);
    double read_before = read_queue_busy_seconds(model->queue);
    PassResources resources = model_pass_resources(model);
    Pass pass;
    executor_prepare(&pass, &resources, &request);
    for (uint32_t i = 0; i < count; i++)
        TRY(session_reserve(parts[i].session, (size_t)parts[i].session->length + parts[i].count));
    for (uint32_t i = 0; i < count && !repeating; i++)
        parts[i].session->has_logits = false;
    if (model->spot_check)
        spot_check_count_tokens(model->spot_check, request.rows);

    pass.request.recorded = recorded_tokens_choose(model, &request);
    Status status = executor_run(&pass);
    if (pass.request.recorded && (status == STATUS_OK || pass.recording_lost))
        recorded_tokens_learn(model, pass.recording_lost);
    if (pass.recording_lost) {
        executor_prepare(&pass, &resources, &request);
        status = executor_run(&pass);
    }
    model->gpu_fault = pass.gpu_fault;
    if (request.kind == PASS_DRAFT) {
        model_record(model, OFFLOAD_PHASE_DECODE, &before, 0, pass.seconds);
        return status;
    }
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count && status == STATUS_OK; i++) {
        parts[i].session->length += pass.kept_rows[i];
        kept += pass.kept_rows[i];
    }
    if (repeating)
        return status;
    if (request.kind == PASS_PREFILL && status == STATUS_OK)
        prefill_order_record(model, kept, read_queue_busy_seconds(model->queue) - read_before,
                             clock_seconds() - before.seconds - pass.seconds[WORK_WAITING]);
    model_record(model, phase_of(request.kind), &before, kept, pass.seconds);
    for (uint32_t i = 0; i < count && status == STATUS_OK; i++)
        record_rows(parts[i].session, &pass, i);
    return status;
}

/* Runs one pass for several sessions, and lengthens them if it succeeds. The caller sets the request's kind,
 * tokens and outputs; the rest is filled in here. */
static Status run_pass(const SessionTokens *parts, uint32_t count, PassRequest request) {
    model_lock(parts[0].session->model);
    Status status = run_locked_pass(parts, count, request);
    model_unlock(parts[0].session->model);
    return status;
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
    while (status == STATUS_OK && session->length < length) {
        SessionTokens chunk = {.session = session,
                               .tokens = session->tokens + session->length,
                               .count = min_u64(session->model->plan.chunk, length - session->length)};
        status = run_pass(&chunk, 1, (PassRequest){.kind = PASS_PREFILL, .tokens = chunk.tokens});
    }
    session->length = length;
    if (status == STATUS_OK)
        session->stale = false;
    else
        session_release_pages(session);
    return status;
}

/* ---- Prompts ---- */

typedef struct {
    offload_session *session;
    size_t done, chunk, total; /* tokens */
    size_t logits_delivered;   /* a chunk that the CPU repeats must not deliver any twice */
} Prefill;

static void show_progress(void *user, uint32_t done, uint32_t steps) {
    const Prefill *prefill = user;
    observer_progress(&prefill->session->watcher.observer, STAGE_PREFILL,
                      prefill->done + prefill->chunk * done / steps, prefill->total);
}

static bool deliver_prompt_logits(void *user, uint32_t sequence, uint32_t row) {
    (void)sequence;
    Prefill *prefill = user;
    const offload_session_options *options = &prefill->session->options;
    if (options->logits && prefill->done + row == prefill->logits_delivered) {
        prefill->logits_delivered++;
        options->logits(options->user, prefill->session->logits);
    }
    return true;
}

static Status prefill_chunk(Prefill *prefill, const int32_t *tokens) {
    offload_session *session = prefill->session;
    TRY(session_refresh(session));
    PrefillPass next = prefill_order_choose(session->model, session->length, prefill->total - prefill->done);
    prefill->chunk = next.rows;
    PassOutputs outputs = {
        .logits_ready = deliver_prompt_logits, .step_done = show_progress, .user = prefill};
    if (session->options.logits)
        outputs.logits = LOGITS_OF_ALL_ROWS;
    else if (prefill->done + prefill->chunk == prefill->total)
        outputs.logits = LOGITS_OF_LAST_ROWS;
    SessionTokens chunk = {
        .session = session, .tokens = tokens + prefill->done, .count = (uint32_t)prefill->chunk};
    TRY(run_pass(&chunk, 1,
                 (PassRequest){.kind = PASS_PREFILL,
                               .tokens = chunk.tokens,
                               .piece_rows = next.piece_rows,
                               .outputs = outputs}));
    prefill->done += prefill->chunk;
    return STATUS_OK;
}

static Status prefill_tokens(offload_session *session, const int32_t *tokens, size_t count) {
    if (count == 0)
        return FAIL(STATUS_INVALID, "the prompt has no tokens");
    TRY(session_check_length(session, session->length + count));
    TRY(session_check_tokens(session, tokens, count));
    Prefill prefill = {.session = session, .total = count};
    while (prefill.done < count) {
        Status status = prefill_chunk(&prefill, tokens);
        if (status == STATUS_OK)
            continue;
        session_release_spare_pages(session);
        TRY(model_recover(session->model, status, count - prefill.done));
    }
    session->has_logits = true;
    return STATUS_OK;
}

offload_status offload_session_prefill(offload_session *session, const int32_t *tokens, size_t count) {
    return public_status(prefill_tokens(session, tokens, count));
}

size_t offload_session_next_pass(const offload_session *session, size_t count) {
    return prefill_order_choose(session->model, session->length, count).rows;
}

/* ---- Replies ---- */

typedef struct {
    const SessionTokens *parts;
    uint32_t count;
    RowJudge *judge;
    void *user;
    /* A pass that the CPU repeats must not deliver any logits twice, and must keep the same rows. */
    uint32_t rows_delivered[MAX_BATCH];
    bool cut[MAX_BATCH]; /* the judge has rejected the row after the delivered ones */
} Advance;

/* Returns whether the next row is kept. A row that was delivered before the pass was repeated gets the same
 * answer as then. */
static bool deliver_reply_logits(void *user, uint32_t index, uint32_t row) {
    Advance *advance = user;
    const offload_session *session = advance->parts[index].session;
    if (row == advance->rows_delivered[index]) {
        advance->rows_delivered[index]++;
        if (session->options.logits)
            session->options.logits(session->options.user, session->logits);
        advance->cut[index] = advance->judge && !advance->judge(advance->user, index, row);
    }
    return !advance->cut[index] || row + 1 < advance->rows_delivered[index];
}

static Status check_batch(PassKind kind, const SessionTokens *parts, uint32_t count) {
    const offload_model *model = parts[0].session->model;
    uint32_t rows = 0;
    for (uint32_t i = 0; i < count; i++) {
        for (uint32_t earlier = 0; earlier < i; earlier++)
            if (parts[i].session == parts[earlier].session || parts[i].session->model != model)
                return FAIL(STATUS_INVALID, "a batch takes different sessions of one model");
        TRY(session_check_length(parts[i].session, (size_t)parts[i].session->length + parts[i].count));
        TRY(session_check_tokens(parts[i].session, parts[i].tokens, parts[i].count));
        rows += parts[i].count;
    }
    uint32_t most = min_u64(max_u64(model->options.sessions, model->plan.chunk), MAX_BATCH);
    if (kind == PASS_DECODE && rows > most)
        return FAIL(STATUS_INVALID, "this model decodes at most %u sessions together, not %u", most, rows);
    if (kind == PASS_VERIFY && rows > model->scratch_plan.most_verify_rows)
        return FAIL(STATUS_INVALID, "this model verifies at most %u tokens together, not %u",
                    model->scratch_plan.most_verify_rows, rows);
    return STATUS_OK;
}

_Static_assert((int)MAX_VERIFY_ROWS <= (int)MAX_BATCH, "one list holds the tokens of either kind of pass");

/* Makes the sessions ready for a pass, and lists all their tokens. */
static Status list_tokens(const SessionTokens *parts, uint32_t count, int32_t tokens[MAX_BATCH]) {
    for (const SessionTokens *part = parts; part < parts + count; part++) {
        TRY(session_refresh(part->session));
        tokens = mempcpy(tokens, part->tokens, part->count * sizeof *tokens);
    }
    return STATUS_OK;
}

static Status try_advance(PassKind kind, Advance *advance) {
    TRY(check_batch(kind, advance->parts, advance->count));
    int32_t tokens[MAX_BATCH];
    TRY(list_tokens(advance->parts, advance->count, tokens));
    PassOutputs outputs = {
        .logits = LOGITS_OF_ALL_ROWS, .logits_ready = deliver_reply_logits, .user = advance};
    Status status = run_pass(advance->parts, advance->count,
                             (PassRequest){.kind = kind, .tokens = tokens, .outputs = outputs});
    for (uint32_t i = 0; i < advance->count && status != STATUS_OK; i++)
        session_release_spare_pages(advance->parts[i].session);
    return status;
}

Status sessions_advance(PassKind kind, const SessionTokens *parts, uint32_t count, RowJudge *judge,
                        void *user) {
    Advance advance = {.parts = parts, .count = count, .judge = judge, .user = user};
    Status status = try_advance(kind, &advance);
    if (status != STATUS_OK) {
        size_t added = 0;
        for (uint32_t i = 0; i < count; i++)
            added += parts[i].count;
        TRY(model_recover(parts[0].session->model, status, added));
        TRY(try_advance(kind, &advance));
    }
    for (uint32_t i = 0; i < count; i++)
        parts[i].session->has_logits = true;
    return STATUS_OK;
}

Status sessions_predict(const SessionTokens *parts, uint32_t count) {
    int32_t tokens[MAX_BATCH];
    TRY(list_tokens(parts, count, tokens));
    PassRequest request = {.kind = PASS_DRAFT, .tokens = tokens, .outputs.logits = LOGITS_OF_LAST_ROWS};
    return run_pass(parts, count, request);
}

static Status decode_batch(offload_session *const *sessions, const int32_t *tokens, size_t count) {
    if (count == 0)
        return FAIL(STATUS_INVALID, "the batch has no sessions");
    if (count > MAX_BATCH)
        return FAIL(STATUS_INVALID, "a model decodes at most %d sessions together, not %zu", MAX_BATCH,
                    count);
    SessionTokens parts[MAX_BATCH];
    for (size_t i = 0; i < count; i++)
        parts[i] = (SessionTokens){.session = sessions[i], .tokens = &tokens[i], .count = 1};
    return sessions_advance(PASS_DECODE, parts, (uint32_t)count, NULL, NULL);
}

offload_status offload_session_decode(offload_session *session, int32_t token) {
    return public_status(decode_batch(&session, &token, 1));
}

offload_status offload_session_decode_batch(offload_session *const *sessions, const int32_t *tokens,
                                            size_t count) {
    return public_status(decode_batch(sessions, tokens, count));
}
