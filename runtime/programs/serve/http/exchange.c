#include "runtime/programs/serve/http/exchange.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <xxhash.h>

#include "runtime/programs/serve/api/messages.h"
#include "runtime/programs/serve/prefix_cache/history.h"

enum { TOOL_ORIGIN_BYTES = 1536 };

static bool check(Exchange *exchange, offload_status status) {
    if (status == OFFLOAD_NO_MEMORY)
        return problem_no_memory(&exchange->problem);
    return status == OFFLOAD_OK ||
           problem_set(&exchange->problem, PROBLEM_INVALID, "%s", offload_last_error());
}

static bool create_turn(Exchange *exchange) {
    const Service *service = exchange->service;
    Job *job = &exchange->job;
    char *text = json_dumps(exchange->request.turn, JSON_COMPACT);
    offload_turn_options options = {
        .size = sizeof options, .request = text, .chat_template = service->chat_template, .time = time(NULL)};
    bool made =
        check(exchange, text ? offload_turn_create(service->vocab, &options, &job->turn) : OFFLOAD_NO_MEMORY);
    free(text);
    if (made)
        job->prompt = offload_turn_prompt(job->turn, &job->prompt_count);
    return made;
}

static bool make_turn(Exchange *exchange) {
    const Service *service = exchange->service;
    Request *request = &exchange->request;
    size_t size = json_dumpb(request->turn, NULL, 0, JSON_COMPACT);
    if (size > service->rules.text_bytes) {
        request_refuse_text(request, size);
        exchange->problem = request->problem;
        return false;
    }
    const char *template = service->chat_template ? service->chat_template : "";
    exchange->remember = history_gets_new_message(request);
    exchange->conversation = history_recall(service->store, XXH3_64bits(template, strlen(template)), request);
    if (!create_turn(exchange))
        return false;
    /* Reasoning that the client dropped must not take the room of the reply, whose limit may be unknown. */
    size_t context = service->rules.context;
    size_t reply_room = request->max_tokens < context ? request->max_tokens : context / 2;
    if (exchange->job.prompt_count + reply_room <= context || !history_forget_reasoning(request))
        return true;
    offload_turn_destroy(exchange->job.turn);
    exchange->job.turn = NULL;
    return create_turn(exchange);
}

static bool make_plain_prompt(Exchange *exchange) {
    const json_t *prompt = exchange->request.prompt;
    Job *job = &exchange->job;
    if (json_is_string(prompt)) {
        unsigned flags = OFFLOAD_TOKENIZE_ADD_ENDS | OFFLOAD_TOKENIZE_PARSE_CONTROL;
        if (!check(exchange, offload_tokenize(exchange->service->vocab, json_string_value(prompt),
                                              json_string_length(prompt), flags, &exchange->own_prompt,
                                              &job->prompt_count)))
            return false;
    } else {
        job->prompt_count = json_array_size(prompt);
        if (!(exchange->own_prompt = malloc(job->prompt_count * sizeof(int32_t))))
            return problem_no_memory(&exchange->problem);
        for (size_t i = 0; i < job->prompt_count; i++)
            exchange->own_prompt[i] = (int32_t)json_integer_value(json_array_get(prompt, i));
    }
    job->prompt = exchange->own_prompt;
    return true;
}

static bool charge(Exchange *exchange) {
    const Job *job = &exchange->job;
    size_t bytes = offload_turn_memory(job->turn) +
                   (exchange->own_prompt ? job->prompt_count * sizeof(int32_t) : 0) +
                   json_object_size(exchange->request.tool_origins) * TOOL_ORIGIN_BYTES;
    if (bytes > allowance_total())
        return problem_set(
            &exchange->problem, PROBLEM_TOO_LARGE,
            "the prompt and its schemas take %zu KiB, and the limit for all requests is %zu KiB; "
            "raise --max-body",
            bytes >> 10, allowance_total() >> 10);
    if (!allowance_take(bytes))
        return problem_no_memory(&exchange->problem);
    exchange->charged = bytes;
    return true;
}

static void drop_prompt(Exchange *exchange) {
    offload_turn_destroy(exchange->job.turn);
    free(exchange->own_prompt);
    exchange->job.turn = NULL;
    exchange->job.prompt = exchange->own_prompt = NULL;
}

bool exchange_prepare(Exchange *exchange) {
    Service *service = exchange->service;
    Request *request = &exchange->request;
    pthread_mutex_lock(&service->preparing);
    bool ready = request_read(request, exchange->api->read, &service->rules, &exchange->body);
    exchange->problem = request->problem;
    ready = ready && make_turn(exchange) && (!request->prompt || make_plain_prompt(exchange));
    bool fits = exchange->job.prompt_count < service->rules.context;
    ready = ready && (!fits || charge(exchange));
    if (!ready || !fits)
        drop_prompt(exchange);
    json_decref(request->turn);
    json_decref(request->prompt);
    request->turn = request->prompt = NULL;
    pthread_mutex_unlock(&service->preparing);
    return ready;
}

static void end_with_problem(Exchange *exchange) {
    exchange->over = true;
    if (exchange->request.stream)
        reply_fail(&exchange->reply, &exchange->problem);
}

bool exchange_start(Exchange *exchange) {
    Service *service = exchange->service;
    Problem *problem = &exchange->problem;
    Job *job = &exchange->job;
    job->request = &exchange->request;
    if (job->prompt_count >= service->rules.context)
        problem_too_long(problem, job->prompt_count, service->rules.context - 1);
    if (job->prompt_count == 0)
        problem_set(problem, PROBLEM_INVALID, "the prompt has no tokens");
    exchange->submitted = problem->kind == PROBLEM_NONE && queue_submit(&service->queue, job, problem);
    if (!exchange->submitted &&
        !(problem->kind == PROBLEM_TOO_LONG && exchange->api->streams_overflow && exchange->request.stream))
        return false;
    exchange->reply = (Reply){exchange->api, &exchange->request, service->vocab, service->model,
                              .outcome.prompt_tokens = job->prompt_count};
    reply_begin(&exchange->reply);
    if (!exchange->submitted)
        end_with_problem(exchange);
    return true;
}

/* The note is written before the client can know that the reply is over, and so before its next request. */
static void end_with_reply(Exchange *exchange) {
    const Job *job = &exchange->job;
    exchange->reply.outcome = job->outcome;
    if (exchange->remember && !job->generated.failed)
        history_remember(exchange->service->store, exchange->conversation, &exchange->reply,
                         (const int32_t *)(void *)job->generated.data,
                         job->generated.length / sizeof(int32_t));
    reply_end(&exchange->reply);
    exchange->over = true;
}

void exchange_advance(Exchange *exchange, double seconds) {
    bool done = queue_receive(&exchange->service->queue, &exchange->job, seconds, &exchange->reply);
    if (done)
        exchange->problem = exchange->job.problem;
    if (done && exchange->problem.kind == PROBLEM_NONE && reply_is_sound(&exchange->reply))
        end_with_reply(exchange);
    if (!reply_is_sound(&exchange->reply))
        problem_no_memory(&exchange->problem);
    if (exchange->problem.kind != PROBLEM_NONE)
        end_with_problem(exchange);
}

void exchange_release(Exchange *exchange) {
    if (exchange->submitted)
        queue_withdraw(&exchange->service->queue, &exchange->job);
    drop_prompt(exchange);
    allowance_give_back(exchange->charged);
    reply_release(&exchange->reply);
    request_clear(&exchange->request);
    blob_free(&exchange->body);
}
