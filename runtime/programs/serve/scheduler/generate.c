#include "runtime/programs/serve/scheduler/generate.h"

#include <math.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/api/request_sampling.h"
#include "runtime/programs/serve/scheduler/prefix.h"

/* The least time between two reports of a prompt's progress. It is often enough for a progress bar. */
#define PROGRESS_SECONDS 0.25

static void log_end(const Conversation *conversation) {
    static const char *const finishes[] = {"finished", "stopped by a stop string", "stopped at its limit",
                                           "stopped by the end of the context"};
    const Job *job = conversation->job;
    const Outcome *outcome = &job->outcome;
    if (job->problem.kind != PROBLEM_NONE)
        console_say("request %lu: %s", job->number, job->problem.text);
    else if (outcome->generated_tokens == 0 && job->cancelled)
        console_say("request %lu: cancelled after %zu of %zu prompt tokens", job->number,
                    offload_session_length(conversation->session), job->prompt_count);
    else
        console_say("request %lu: %s; %zu prompt tokens in %s, then %zu tokens in %s", job->number,
                    job->cancelled ? "cancelled" : finishes[outcome->finish],
                    outcome->prompt_tokens - outcome->cached_tokens,
                    console_duration(outcome->prompt_seconds).text, outcome->generated_tokens,
                    console_duration(outcome->reply_seconds).text);
}

/* The trace is whole after each request, so it can be replayed while the server runs. */
static void flush_trace(const Output *trace) {
    if (trace && (fflush(trace->stream) != 0 || ferror(trace->stream)))
        console_say("%s: cannot write all of the trace; is the disk full?", trace->path);
}

void generate_end(Conversation *conversation) {
    Engine *engine = conversation->engine;
    Job *job = conversation->job;
    conversation->used = engine->idle_since = clock_seconds();
    log_end(conversation);
    flush_trace(engine->trace);
    engine->totals.finished++;
    if (job->problem.kind != PROBLEM_NONE)
        engine->totals.failed++;
    if (job->cancelled)
        engine->totals.cancelled++;
    offload_reply_destroy(conversation->reply);
    conversation->reply = NULL;
    offload_sampler_destroy(conversation->sampler);
    conversation->sampler = NULL;
    conversation->job = NULL;
    conversation->parked = false;
    conversation->unsaved = true;
    /* An evaluation scores thousands of prompts, which are not worth saving. If this fails, later prompts are
     * only slower. */
    if (conversation->scoring)
        engine_renew_session(conversation, false);
    metrics_publish(engine->metrics, engine->model, &engine->totals, true);
    queue_finish(engine->queue, job);
}

void generate_fail(Conversation *conversation) {
    problem_set(&conversation->job->problem, PROBLEM_FAILED, "%s", offload_last_error());
    generate_end(conversation);
}

static void deliver(Conversation *conversation, const ReplyPiece *piece) {
    if (!queue_deliver(conversation->engine->queue, conversation->job, piece))
        problem_no_memory(&conversation->job->problem);
}

static void deliver_outcome(Conversation *conversation, PieceKind kind) {
    const Outcome *outcome = &conversation->job->outcome;
    deliver(conversation,
            &(ReplyPiece){.kind = kind, .data = (const char *)outcome, .length = sizeof *outcome});
}

void generate_note_progress(Conversation *conversation, size_t processed) {
    Job *job = conversation->job;
    Outcome *outcome = &job->outcome;
    /* A job that was parked may compute some tokens a second time. */
    processed = min_u64(processed, job->prompt_count);
    if (processed <= outcome->processed_tokens)
        return;
    double now = clock_seconds();
    outcome->processed_tokens = processed;
    outcome->prompt_seconds = now - conversation->started;
    bool due = processed == job->prompt_count || now - conversation->progress_sent >= PROGRESS_SECONDS;
    if (job->request->return_progress && due) {
        conversation->progress_sent = now;
        deliver_outcome(conversation, PIECE_PROGRESS);
    }
}

/* Fills `top` with the `wanted` likeliest tokens, the likeliest first, and returns how many there are. */
static size_t find_likeliest(const float *logits, uint32_t count, TokenValue *top, size_t wanted) {
    size_t found = 0;
    for (uint32_t token = 0; token < count; token++) {
        if (found == wanted && logits[token] <= top[found - 1].value)
            continue;
        if (found < wanted)
            found++;
        size_t place = found - 1;
        for (; place > 0 && top[place - 1].value < logits[token]; place--)
            top[place] = top[place - 1];
        top[place] = (TokenValue){(int32_t)token, logits[token]};
    }
    return found;
}

/* Delivers a token's log probability and the likeliest tokens'. They are the model's own, before biases,
 * penalties and temperature. */
static void deliver_logprobs(Conversation *conversation, int32_t token, const float *logits) {
    uint32_t vocab_size = conversation->engine->info.vocab_size;
    size_t wanted = conversation->job->request->top_logprobs;
    TokenValue entries[1 + MAX_TOP_LOGPROBS] = {{token, logits[token]}};
    size_t found = find_likeliest(logits, vocab_size, entries + 1, wanted ? wanted : 1);
    size_t count = 1 + (wanted ? found : 0);
    double largest = entries[1].value;
    double sum = 0;
    for (uint32_t i = 0; i < vocab_size; i++)
        sum += expf(logits[i] - (float)largest);
    for (size_t i = 0; i < count; i++)
        entries[i].value = (float)(entries[i].value - largest - log(sum));
    deliver(conversation, &(ReplyPiece){.kind = PIECE_LOGPROBS,
                                        .data = (const char *)entries,
                                        .length = count * sizeof *entries});
}

void generate_score_prompt_token(Conversation *conversation, size_t position, const float *logits) {
    /* A chunk that was interrupted gives some logits twice. */
    if (position != conversation->scored || position >= conversation->prompt_count)
        return;
    deliver_logprobs(conversation, conversation->tokens[position], logits);
    conversation->scored++;
}

/* The session is empty here, since none of the prompt's tokens has been scored. */
static offload_status begin_scoring(Conversation *conversation) {
    TokenValue first = {.token = conversation->tokens[0]};
    deliver(conversation,
            &(ReplyPiece){.kind = PIECE_LOGPROBS, .data = (const char *)&first, .length = sizeof first});
    return engine_renew_session(conversation, true);
}

static void take_token(void *user, int32_t token, const float *logits) {
    Conversation *conversation = user;
    Job *job = conversation->job;
    Outcome *outcome = &job->outcome;
    double elapsed = clock_seconds() - conversation->started;
    if (outcome->generated_tokens == 0)
        outcome->prompt_seconds = elapsed;
    outcome->reply_seconds = elapsed - outcome->prompt_seconds;
    outcome->generated_tokens++;
    if (job->request->timings_per_token)
        deliver_outcome(conversation, PIECE_TIMINGS);
    conversation->engine->totals.generated_tokens++;
    conversation->count++;
    blob_add(&job->generated, &token, sizeof token);
    if (job->request->return_tokens)
        deliver(conversation,
                &(ReplyPiece){.kind = PIECE_TOKEN, .data = (const char *)&token, .length = sizeof token});
    /* An end token is no part of the text. After an echo it is listed all the same, because evaluation tools
     * ask for one token and drop the last entry to get the prompt's. */
    bool listed = job->request->echo || !offload_model_is_end(conversation->engine->model, token);
    if (job->request->logprobs && listed)
        deliver_logprobs(conversation, token, logits);
}

static void take_event(void *user, const offload_event *event) {
    static const PieceKind kinds[] = {[OFFLOAD_EVENT_TEXT] = PIECE_TEXT,
                                      [OFFLOAD_EVENT_REASONING] = PIECE_REASONING,
                                      [OFFLOAD_EVENT_TOOL_CALL] = PIECE_CALL,
                                      [OFFLOAD_EVENT_STOP] = PIECE_STOP_STRING};
    Conversation *conversation = user;
    Outcome *outcome = &conversation->job->outcome;
    if (event->kind != OFFLOAD_EVENT_END && !event->cuts_short)
        deliver(conversation, &(ReplyPiece){.kind = kinds[event->kind],
                                            .data = event->text,
                                            .length = event->length,
                                            .name = event->name});
    if (event->kind == OFFLOAD_EVENT_REASONING)
        outcome->reasoning_tokens = outcome->generated_tokens;
    if (event->kind == OFFLOAD_EVENT_STOP)
        outcome->finish = event->cuts_short ? FINISH_LENGTH : FINISH_STOP_STRING;
}

static offload_status create_reply(Conversation *conversation) {
    const Job *job = conversation->job;
    const Blob *biases = &job->request->biases;
    offload_reply_options options = {.size = sizeof options,
                                     .session = conversation->session,
                                     .sampler = conversation->sampler,
                                     .turn = job->turn,
                                     .tokens = conversation->tokens,
                                     .prompt_count = job->prompt_count,
                                     .max_tokens = conversation->limit,
                                     .biases = (const offload_logit_bias *)(void *)biases->data,
                                     .bias_count = biases->length / sizeof(offload_logit_bias),
                                     .on_token = take_token,
                                     .on_event = take_event,
                                     .user = conversation};
    return offload_reply_create(&options, &conversation->reply);
}

void generate_start(Conversation *conversation, Job *job) {
    Engine *engine = conversation->engine;
    /* The context may have shrunk since the prompt was accepted. Its prefill then says so. */
    size_t room = engine->info.context > job->prompt_count ? engine->info.context - job->prompt_count : 1;
    conversation->job = job;
    conversation->started = clock_seconds();
    conversation->limit = job->request->max_tokens < room ? job->request->max_tokens : room;
    bool scores = request_scores_prompt(job->request);
    conversation->scored = scores ? 1 : job->prompt_count;
    prefix_attach(conversation, job->prompt, job->prompt_count);
    conversation->prompt_count = job->prompt_count;
    size_t lasting = offload_turn_lasting_tokens(job->turn);
    conversation->lasting = lasting > 0 && lasting < job->prompt_count ? lasting : job->prompt_count - 1;
    size_t cached = offload_session_length(conversation->session);
    job->outcome =
        (Outcome){.prompt_tokens = job->prompt_count, .cached_tokens = cached, .processed_tokens = cached};
    conversation->progress_sent = clock_seconds();
    if (job->request->return_progress)
        deliver_outcome(conversation, PIECE_PROGRESS);
    engine->totals.prompt_tokens += job->outcome.prompt_tokens;
    engine->totals.cached_tokens += job->outcome.cached_tokens;
    offload_sampling sampling = request_choice_sampling(job->request, job->choice);
    if ((scores && begin_scoring(conversation) != OFFLOAD_OK) ||
        offload_sampler_create(engine->model, &sampling, &conversation->sampler) != OFFLOAD_OK ||
        create_reply(conversation) != OFFLOAD_OK) {
        generate_fail(conversation);
        return;
    }
    for (size_t i = 0; i < job->prompt_count; i++)
        offload_sampler_accept(conversation->sampler, job->prompt[i]);
}

void generate_end_if_over(Conversation *conversation) {
    Job *job = conversation->job;
    offload_reply_state state = offload_reply_get_state(conversation->reply);
    offload_status status = offload_reply_status(conversation->reply);
    /* The library takes a limit of 0 for none, so such a reply is never advanced, and ends with its prompt.
     */
    if (conversation->limit == 0 && offload_session_length(conversation->session) == job->prompt_count)
        state = OFFLOAD_REPLY_CUT;
    if (state == OFFLOAD_REPLY_CUT)
        job->outcome.finish =
            conversation->limit < job->request->max_tokens ? FINISH_CONTEXT_FULL : FINISH_LENGTH;
    if (status == OFFLOAD_INVALID)
        problem_set(&job->problem, PROBLEM_UNFIT, "%s", offload_last_error());
    if (status != OFFLOAD_OK)
        generate_fail(conversation);
    else if (state != OFFLOAD_REPLY_RUNNING || job->problem.kind != PROBLEM_NONE)
        generate_end(conversation);
}
