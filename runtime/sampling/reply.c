/* The one generation loop. A pass gives each reply the tokens that its session lacks, usually one, and
 * perhaps a draft after them. Each row's logits are then sampled from just as plain decoding would, and the
 * draft is kept for as long as the samples agree with it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/sampling/copy_draft.h"
#include "runtime/sampling/head_draft.h"
#include "runtime/sampling/sampler.h"
#include "runtime/session.h"

struct offload_reply {
    offload_reply_options options;
    size_t count; /* tokens so far, including the prompt's */
    size_t limit; /* the count at which it is cut; SIZE_MAX if only the context limits it */
    CopySource source;
    offload_reply_state state;
    offload_status failure;
    char failure_message[512];
};

static Status start(offload_reply *reply, const offload_reply_options *given) {
    offload_reply_options *options = &reply->options;
    TRY(struct_import(options, sizeof *options, given, "offload_reply_options"));
    if (!options->session || !options->sampler || !options->tokens || options->prompt_count == 0)
        return FAIL(STATUS_INVALID, "a reply needs a session, a sampler and the tokens of its prompt");
    for (size_t i = 0; i < options->bias_count; i++)
        TRY(session_check_tokens(options->session, &options->biases[i].token, 1));
    /* The last token is never fed to the session, so a reply can go one beyond the context. */
    size_t room = subtract(options->session->model->plan.context, options->prompt_count) + 1;
    bool limited = options->max_tokens > 0 && options->max_tokens <= room;
    reply->count = options->prompt_count;
    reply->limit = limited ? reply->count + options->max_tokens : SIZE_MAX;
    reply->source = copy_source_find(options->tokens, reply->count);
    return (Status)offload_sampler_constrain(options->sampler, options->turn,
                                             (uint32_t)(limited ? options->max_tokens : room));
}

offload_status offload_reply_create(const offload_reply_options *options, offload_reply **reply) {
    *reply = calloc(1, sizeof **reply);
    Status status = *reply ? start(*reply, options) : FAIL_NO_MEMORY();
    if (status != STATUS_OK) {
        offload_reply_destroy(*reply);
        *reply = NULL;
    }
    return public_status(status);
}

void offload_reply_destroy(offload_reply *reply) {
    free(reply);
}

offload_reply_state offload_reply_get_state(const offload_reply *reply) {
    return reply->state;
}

offload_status offload_reply_status(const offload_reply *reply) {
    if (reply->state != OFFLOAD_REPLY_FAILED)
        return OFFLOAD_OK;
    return public_status(FAIL((Status)reply->failure, "%s", reply->failure_message));
}

/* Delivers the turn's events after a push or a flush. If `status` says that the call failed, the reply fails.
 */
static void deliver_events(offload_reply *reply, offload_status status) {
    if (status != OFFLOAD_OK) {
        reply->state = OFFLOAD_REPLY_FAILED;
        reply->failure = status;
        snprintf(reply->failure_message, sizeof reply->failure_message, "%s", offload_last_error());
        return;
    }
    offload_event event = {.size = sizeof event};
    while (offload_turn_next_event(reply->options.turn, &event)) {
        if (event.kind == OFFLOAD_EVENT_END)
            reply->state = OFFLOAD_REPLY_ENDED;
        if (event.kind == OFFLOAD_EVENT_STOP)
            reply->state = OFFLOAD_REPLY_STOP_STRING;
        if (reply->options.on_event)
            reply->options.on_event(reply->options.user, &event);
    }
}

void offload_reply_cut(offload_reply *reply) {
    if (reply->state != OFFLOAD_REPLY_RUNNING)
        return;
    reply->state = OFFLOAD_REPLY_CUT;
    if (reply->options.turn)
        deliver_events(reply, offload_turn_flush(reply->options.turn));
}

/* Samples the next token from the session's logits, and adds it to the reply. */
static int32_t add_token(offload_reply *reply) {
    const offload_reply_options *options = &reply->options;
    offload_model *model = options->session->model;
    const float *logits = options->session->logits;
    int32_t token = sampler_sample_biased(options->sampler, logits, options->biases, options->bias_count);
    options->tokens[reply->count++] = token;
    draft_governor_record_copy(&model->draft_governor, reply->source.length,
                               options->tokens[reply->source.next] == token);
    reply->source = copy_source_follow(reply->source, options->tokens, reply->count);

    if (options->on_token)
        options->on_token(options->user, token, logits);
    if (options->turn)
        deliver_events(reply, offload_turn_push(options->turn, token));
    else if (offload_model_is_end(model, token))
        reply->state = OFFLOAD_REPLY_ENDED;
    if (reply->count == reply->limit)
        offload_reply_cut(reply);
    return token;
}

/* ---- One pass ---- */

typedef struct {
    offload_reply *replies[MAX_BATCH];
    SessionTokens parts[MAX_BATCH];
    DraftChoice drafts[MAX_BATCH]; /* each is the end of its part */
    uint32_t count;
    int32_t tokens[MAX_BATCH];        /* of all the parts, one after another */
    HeadDraft predictions[MAX_BATCH]; /* the drafts that the MTP head has yet to fill in */
    uint32_t prediction_count;
    uint32_t rows, drafted, accepted;
} ReplyPass;

static size_t tokens_not_fed(const offload_reply *reply) {
    return subtract(reply->count, reply->options.session->length);
}

/* Samples from a row's logits, and returns whether the sample confirms the next drafted token. Rows that only
 * catch the session up with tokens that the reply already has are kept without sampling. */
static bool judge_row(void *user, uint32_t index, uint32_t row) {
    ReplyPass *pass = user;
    offload_reply *reply = pass->replies[index];
    const SessionTokens *part = &pass->parts[index];
    if (part->session->length + row + 1 < reply->count)
        return true;
    int32_t token = add_token(reply);
    if (row + 1 == part->count)
        return false;
    bool agrees = token == part->tokens[row + 1];
    DraftChoice draft = pass->drafts[index];
    uint32_t place = row + 1 - (part->count - draft.length);
    draft_governor_record_verdict(&part->session->model->draft_governor, draft.source, place, agrees);
    if (agrees)
        pass->accepted++;
    return agrees && reply->state == OFFLOAD_REPLY_RUNNING;
}

/* Returns how long a draft may be. It must fit in the context, and stop before the last token that the limit
 * allows, since that one is never fed. */
static uint32_t room_for_draft(const offload_reply *reply) {
    size_t end = min_u64(reply->options.session->model->plan.context, reply->limit - 1);
    return min_u64(subtract(end, reply->count), MAX_VERIFY_ROWS);
}

/* Chooses a draft of at most `most` tokens, and writes it to `tokens`, unless the MTP head is to do that. */
static DraftChoice choose_draft(ReplyPass *pass, const offload_reply *reply, uint32_t most, int32_t *tokens,
                                PassEstimate *estimate) {
    offload_session *session = reply->options.session;
    const offload_model *model = session->model;
    DraftOffer offer = {.match_length = reply->source.length};
    if (reply->source.length > 0)
        offer.most[DRAFT_COPIED] = most;
    offer.most[DRAFT_FORCED] = sampler_forced_tokens(reply->options.sampler, tokens, most);
    /* The head goes on from the session's last token, and its passes must fit the scratch of a chunk. */
    if (head_can_draft(model) && tokens_not_fed(reply) == 1)
        offer.most[DRAFT_PREDICTED] =
            min_u64(min_u64(most, MOST_PREDICTED_TOKENS), subtract(model->plan.chunk, pass->rows));

    DraftChoice draft = draft_governor_choose(&model->draft_governor, &offer, estimate);
    if (draft.source == DRAFT_COPIED)
        copy_source_draft(reply->source, reply->options.tokens, reply->count, tokens, draft.length);
    if (draft.source == DRAFT_PREDICTED)
        pass->predictions[pass->prediction_count++] =
            (HeadDraft){.session = session, .tokens = tokens - 1, .length = draft.length};
    return draft;
}

/* Chooses each reply's tokens for the pass. Every reply gets one row. The spare rows of a verify pass go
 * first to any further tokens that a session lacks, as after a failed pass, and then to drafts. */
static void fill_pass(ReplyPass *pass, const offload_model *model, bool drafts) {
    uint32_t spare_rows = subtract(model->scratch_plan.most_verify_rows, pass->count);
    PassEstimate estimate = {.rows = pass->count, .expected_tokens = pass->count};
    for (uint32_t i = 0; i < pass->count; i++) {
        const offload_reply *reply = pass->replies[i];
        offload_session *session = reply->options.session;
        int32_t *tokens = pass->tokens + pass->rows;
        uint32_t known = min_u64(tokens_not_fed(reply), 1 + spare_rows);
        memcpy(tokens, reply->options.tokens + session->length, known * sizeof *tokens);
        spare_rows -= known - 1;

        uint32_t most = drafts ? min_u64(spare_rows, room_for_draft(reply)) : 0;
        if (most > 0)
            pass->drafts[i] = choose_draft(pass, reply, most, tokens + known, &estimate);
        uint32_t length = pass->drafts[i].length;
        spare_rows -= length;
        pass->parts[i] = (SessionTokens){.session = session, .tokens = tokens, .count = known + length};
        pass->rows += known + length;
        pass->drafted += length;
    }
}

static Status run_pass(ReplyPass *pass, bool drafts) {
    offload_model *model = pass->replies[0]->options.session->model;
    fill_pass(pass, model, drafts);
    TRY(head_draft(model, pass->predictions, pass->prediction_count));
    double start = clock_seconds();
    PassKind kind = pass->rows > pass->count ? PASS_VERIFY : PASS_DECODE;
    TRY(sessions_advance(kind, pass->parts, pass->count, judge_row, pass));
    draft_governor_record_pass(&model->draft_governor, pass->rows, clock_seconds() - start);
    model->stats[OFFLOAD_PHASE_DECODE].drafted_tokens += pass->drafted;
    model->stats[OFFLOAD_PHASE_DECODE].accepted_tokens += pass->accepted;
    /* Rejected tokens may have taken pages that are no longer needed. */
    if (pass->drafted > pass->accepted)
        for (uint32_t i = 0; i < pass->count; i++)
            session_release_spare_pages(pass->parts[i].session);
    return STATUS_OK;
}

/* Lists the running replies that need a pass. A reply whose session already has all its tokens needs none,
 * and gets its next token here. */
static Status gather(offload_reply *const *replies, size_t count, ReplyPass *pass) {
    *pass = (ReplyPass){0};
    for (size_t i = 0; i < count; i++) {
        offload_reply *reply = replies[i];
        const offload_session *session = reply->options.session;
        if (reply->state != OFFLOAD_REPLY_RUNNING)
            continue;
        if (tokens_not_fed(reply) > 0 && session->length >= reply->options.prompt_count)
            pass->replies[pass->count++] = reply;
        else if (session->length == reply->count && session->has_logits)
            add_token(reply);
        else
            return FAIL(STATUS_INVALID,
                        "a reply's session must hold its prompt, and have the logits that follow");
    }
    return STATUS_OK;
}

static Status advance(offload_reply *const *replies, size_t count) {
    if (count > MAX_BATCH)
        return FAIL(STATUS_INVALID, "at most %d replies advance together, not %zu", MAX_BATCH, count);
    ReplyPass pass;
    TRY(gather(replies, count, &pass));
    if (pass.count == 0)
        return STATUS_OK;
    Status status = run_pass(&pass, !pass.replies[0]->options.session->model->options.no_draft);
    if (status == STATUS_OK || status == STATUS_CANCELLED || pass.drafted == 0)
        return status;
    /* The draft may be to blame: its tokens need pages, and might lead to a value that is not finite. */
    TRY(gather(replies, count, &pass));
    return pass.count > 0 ? run_pass(&pass, false) : STATUS_OK;
}

offload_status offload_reply_advance(offload_reply *const *replies, size_t count) {
    return public_status(advance(replies, count));
}
