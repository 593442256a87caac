#include "runtime/programs/serve/scheduler/engine.h"

#include <malloc.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/trace_output.h"
#include "runtime/programs/serve/scheduler/generate.h"
#include "runtime/programs/serve/scheduler/prefix.h"
#include "runtime/programs/serve/scheduler/room.h"
#include "runtime/programs/serve/scheduler/saving.h"

/* The longest that an idle engine takes to notice a signal. */
#define SIGNAL_POLL_SECONDS 0.2

static bool is_cancelled(void *user) {
    const Conversation *conversation = user;
    return (conversation->job && conversation->job->cancelled) || console_interrupted(NULL);
}

static void show_progress(void *user, offload_stage stage, uint64_t done, uint64_t total) {
    (void)stage;
    Conversation *conversation = user;
    if (!conversation->in_prefill)
        return;
    Engine *engine = conversation->engine;
    size_t cached = conversation->job->outcome.cached_tokens;
    size_t length = offload_session_length(conversation->session);
    size_t reached = done < total ? length + done : length;
    generate_note_progress(conversation, reached);
    if (reached > cached && conversation->count > cached)
        console_progress(NULL, OFFLOAD_STAGE_PREFILL, reached - cached, conversation->count - cached);
    metrics_publish(engine->metrics, engine->model, &engine->totals, false);
}

static void score_logits(void *user, const float *logits) {
    Conversation *conversation = user;
    if (!conversation->in_prefill)
        return;
    conversation->logits_length++;
    generate_score_prompt_token(conversation, conversation->logits_length, logits);
}

static void record_routing(void *user, offload_phase phase, const uint16_t *experts) {
    const Conversation *conversation = user;
    trace_output_add(conversation->engine->trace, &conversation->engine->info, phase, experts);
}

offload_status engine_renew_session(Conversation *conversation, bool scoring) {
    offload_session_options options = {.size = sizeof options,
                                       .progress = show_progress,
                                       .cancel = is_cancelled,
                                       .logits = scoring ? score_logits : NULL,
                                       .routing = conversation->engine->trace ? record_routing : NULL,
                                       .user = conversation};
    offload_session *session;
    offload_status status = offload_session_create(conversation->engine->model, &options, &session);
    if (status != OFFLOAD_OK)
        return status;
    saving_stop(conversation);
    offload_session_destroy(conversation->session);
    conversation->session = session;
    conversation->scoring = scoring;
    return OFFLOAD_OK;
}

static int open_conversation(Engine *engine, Conversation *conversation) {
    *conversation = (Conversation){.engine = engine,
                                   .tokens = malloc(engine->info.context * sizeof *conversation->tokens)};
    if (!conversation->tokens)
        return CONSOLE_FAIL("out of memory");
    return console_check(engine_renew_session(conversation, false));
}

int engine_open(Engine *engine) {
    engine->info = (offload_model_info){.size = sizeof engine->info};
    int status = console_check(offload_model_open(engine->model_path, &engine->options, &engine->model)) ||
                 console_check(offload_model_get_info(engine->model, &engine->info));
    while (status == EXIT_DONE && engine->conversation_count < engine->options.sessions) {
        status = open_conversation(engine, &engine->conversations[engine->conversation_count]);
        engine->conversation_count++;
    }
    if (status != EXIT_DONE) {
        engine_close(engine, false);
        return status;
    }
    /* Clients have been told the context, so it must be the same after a sleep. */
    engine->options.context = engine->info.context;
    engine->idle_since = clock_seconds();
    return EXIT_DONE;
}

void engine_close(Engine *engine, bool save) {
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (save)
            saving_save_now(conversation);
        saving_stop(conversation);
        offload_session_destroy(conversation->session);
        free(conversation->tokens);
    }
    engine->conversation_count = 0;
    offload_model_close(engine->model);
    engine->model = NULL;
}

void engine_unload(Engine *engine) {
    metrics_publish(engine->metrics, engine->model, &engine->totals, true);
    engine_close(engine, true);
    malloc_trim(0);
    metrics_publish(engine->metrics, NULL, &engine->totals, true);
}

/* Loads the model again after a sleep. Requests were tokenized for it, so it must be the very same model. */
static void wake(Engine *engine) {
    console_say("waking");
    uint64_t state_id = engine->info.state_id;
    Problem problem = {0};
    if (engine_open(engine) != EXIT_DONE)
        problem_set(&problem, PROBLEM_UNAVAILABLE, "the model cannot be loaded again: %s",
                    offload_last_error());
    else if (engine->info.state_id != state_id)
        problem_set(&problem, PROBLEM_UNAVAILABLE, "the model's files have changed; restart the server");
    if (problem.kind != PROBLEM_NONE) {
        engine_close(engine, false);
        engine->info.state_id = state_id;
        queue_fail_waiting(engine->queue, &problem, false);
    }
    metrics_publish(engine->metrics, engine->model, &engine->totals, true);
}

static bool any_running(Engine *engine) {
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (is_running(conversation))
            return true;
    }
    return false;
}

static size_t work_left(const Conversation *conversation) {
    return conversation->count - offload_session_length(conversation->session);
}

/* A pass that is cancelled may leave a session without the last few tokens of its reply. */
static bool is_decoding(const Conversation *conversation) {
    return is_running(conversation) && conversation->count > conversation->prompt_count &&
           offload_session_length(conversation->session) >= conversation->prompt_count &&
           work_left(conversation) <= OFFLOAD_MAX_BATCH;
}

/* Returns whether a waiting job can start now. While others run, it waits for the saves that it needs, since
 * those go in steps. If none runs, it starts and makes them at once. */
static bool job_fits(void *engine, const Job *job) {
    if (!any_running(engine))
        return true;
    if (!room_admits(engine, job->prompt_count, job))
        return false;
    Conversation *target = prefix_choose_conversation(engine, job->prompt, job->prompt_count);
    return !prefix_must_wait(target, job) && !room_must_wait(target, job->prompt_count, job);
}

static bool can_resume(const Conversation *conversation) {
    Engine *engine = conversation->engine;
    if (!any_running(engine))
        return true;
    return conversation->parked_at < engine->totals.finished &&
           room_admits(engine, conversation->count, conversation->job) &&
           !room_must_wait(conversation, conversation->count, conversation->job);
}

/* Ends cancelled jobs, resumes parked ones and starts waiting ones. Returns whether any job is running. */
static bool admit(Engine *engine) {
    size_t idle = 0;
    bool parked = false;
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (conversation->job && conversation->job->cancelled)
            generate_end(conversation);
    }
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (conversation->job && conversation->parked && can_resume(conversation)) {
            conversation->parked = false;
            prefix_attach(conversation, conversation->tokens, conversation->count);
        }
        if (conversation->parked)
            parked = true;
        if (!conversation->job)
            idle++;
    }
    /* New jobs would take the room that a parked one is waiting for. */
    for (; !parked && idle > 0; idle--) {
        Job *job = queue_take(engine->queue, job_fits, engine);
        if (!job)
            break;
        generate_start(prefix_choose_conversation(engine, job->prompt, job->prompt_count), job);
    }
    return any_running(engine);
}

/* Ends the jobs that are over after a pass, or fails them all if it failed. After a cancel, or a full context
 * in which room could be made, the next step tries again. */
static void finish_pass(Engine *engine, Conversation *const *conversations, size_t count,
                        offload_status status) {
    bool can_go_on = status == OFFLOAD_OK || status == OFFLOAD_CANCELLED ||
                     (status == OFFLOAD_CONTEXT_FULL && room_free_some(engine));
    for (size_t i = 0; i < count; i++)
        if (can_go_on)
            generate_end_if_over(conversations[i]);
        else
            generate_fail(conversations[i]);
}

static void prefill_chunk(Conversation *conversation, bool alone) {
    size_t length = offload_session_length(conversation->session);
    size_t stop = prefix_next_stop(conversation, alone);
    conversation->logits_length = length;
    conversation->in_prefill = true;
    offload_status status =
        offload_session_prefill(conversation->session, conversation->tokens + length, stop - length);
    conversation->in_prefill = false;
    generate_note_progress(conversation, offload_session_length(conversation->session));
    if (status != OFFLOAD_OK || stop == conversation->count)
        console_end_progress();
    if (status == OFFLOAD_OK)
        prefix_passed(conversation);
    if (status == OFFLOAD_OK && work_left(conversation) == 0 && conversation->limit > 0)
        status = offload_reply_advance(&conversation->reply, 1);
    finish_pass(conversation->engine, &conversation, 1, status);
}

static offload_status decode_together(Engine *engine, Conversation *const *conversations, size_t count) {
    offload_reply *replies[OFFLOAD_MAX_BATCH];
    for (size_t i = 0; i < count; i++)
        replies[i] = conversations[i]->reply;
    offload_status status = offload_reply_advance(replies, count);
    if (status == OFFLOAD_OK)
        engine->totals.batches++;
    return status;
}

static void decode_batch(Engine *engine, Conversation *const *conversations, size_t count) {
    offload_status status = decode_together(engine, conversations, count);
    if (count == 1 || status == OFFLOAD_OK || status == OFFLOAD_CANCELLED || status == OFFLOAD_CONTEXT_FULL) {
        finish_pass(engine, conversations, count, status);
        return;
    }
    /* The fault may be one sequence's alone, such as a logit that is not finite. */
    for (size_t i = 0; i < count; i++)
        if (is_decoding(conversations[i]))
            finish_pass(engine, &conversations[i], 1, decode_together(engine, &conversations[i], 1));
}

/* Runs one pass: a chunk of a prompt, or a token for every reply. The two kinds get equal time, and of the
 * prompts the shortest goes first. */
static void step(Engine *engine) {
    Conversation *decoding[OFFLOAD_MAX_BATCH];
    Conversation *prefilling = NULL;
    size_t count = 0;
    room_look_ahead(engine);
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (saving_pauses_job(conversation))
            continue;
        if (is_decoding(conversation))
            decoding[count++] = conversation;
        else if (is_running(conversation) && (!prefilling || work_left(conversation) < work_left(prefilling)))
            prefilling = conversation;
    }
    /* With no reply to keep flowing, a pending save goes before a chunk, which may take many seconds. */
    if (count == 0 && saving_any_pending(engine))
        return;
    double start = clock_seconds();
    if (prefilling && (count == 0 || engine->decode_credit <= 0)) {
        prefill_chunk(prefilling, count == 0);
        engine->decode_credit = count > 0 ? clock_seconds() - start : 0;
    } else {
        decode_batch(engine, decoding, count);
        engine->decode_credit -= clock_seconds() - start;
    }
    /* A GPU that fails leaves the model on the CPU, perhaps with a smaller chunk and context. */
    if (engine->info.gpu_layers > 0)
        offload_model_get_info(engine->model, &engine->info);
    metrics_publish(engine->metrics, engine->model, &engine->totals, false);
}

static void wait_idle(Engine *engine) {
    if (queue_await(engine->queue, SIGNAL_POLL_SECONDS)) {
        if (!engine->model)
            wake(engine);
    } else if (engine->model && engine->sleep_seconds > 0 &&
               clock_seconds() - engine->idle_since >= engine->sleep_seconds) {
        engine_unload(engine);
        console_say("asleep until the next request");
    } else if (engine->model) {
        /* The expert cache may be filling from the usage profile meanwhile. */
        metrics_publish(engine->metrics, engine->model, &engine->totals, false);
    }
}

static void fail_all_requests(Engine *engine) {
    Problem problem = {0};
    problem_shutting_down(&problem);
    model_switch_close(engine->model_switch);
    queue_fail_waiting(engine->queue, &problem, true);
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (conversation->job) {
            conversation->job->problem = problem;
            generate_end(conversation);
        }
    }
}

ServedModel *engine_run(Engine *engine) {
    while (!console_interrupted(NULL)) {
        ServedModel *next = model_switch_begin(engine->model_switch);
        if (next)
            return next;
        bool working = engine->model && admit(engine);
        if (working)
            step(engine);
        if (!saving_take_turn(engine) && !working)
            wait_idle(engine);
    }
    fail_all_requests(engine);
    return NULL;
}
