#include "runtime/programs/serve/http/exchange.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <xxhash.h>

#include "runtime/programs/serve/api/body.h"
#include "runtime/programs/serve/api/messages.h"
#include "runtime/programs/serve/prefix_cache/history.h"

/* A generous estimate of the JSON tree that one entry of a request's tool_origins holds. */
enum { TOOL_ORIGIN_BYTES = 1536 };

ServedModel *exchange_find_model(Exchange *exchange, const char *name, size_t length) {
    const Catalog *catalog = &exchange->service->catalog;
    if (catalog->count == 1)
        return catalog->models;
    ServedModel *model = catalog_find(catalog, name, length);
    if (model)
        return model;
    /* The message has a fixed size, so a long list of names is cut. */
    char names[sizeof exchange->problem.text * 2 / 3] = "";
    size_t listed = 0;
    for (size_t used = 0; listed < catalog->count; listed++) {
        const char *next = catalog->models[listed].name;
        if (used + strlen(", ") + strlen(next) >= sizeof names)
            break;
        used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", listed > 0 ? ", " : "", next);
    }
    problem_set(&exchange->problem, PROBLEM_NO_SUCH_MODEL, "there is no model '%.80s'; the models are %s%s",
                name, names, listed < catalog->count ? " and more, which /v1/models lists" : "");
    return NULL;
}

/* The body is parsed here for its "model", and again once that is loaded. Keeping the tree meanwhile would
 * take memory that is not in the budget. */
static ServedModel *model_of_body(Exchange *exchange) {
    Service *service = exchange->service;
    if (service->catalog.count == 1)
        return service->catalog.models;
    pthread_mutex_lock(&service->preparing);
    json_t *body =
        body_parse(exchange->body.data, exchange->body.length, service->max_body, &exchange->problem);
    const json_t *name = json_object_get(body, "model");
    ServedModel *model = NULL;
    if (json_string_length(name) > 0)
        model = exchange_find_model(exchange, json_string_value(name), json_string_length(name));
    else if (name && !json_is_null(name) && !json_is_string(name))
        problem_set(&exchange->problem, PROBLEM_INVALID, "'model' must be a string");
    else if (body)
        model = service->catalog.models;
    json_decref(body);
    pthread_mutex_unlock(&service->preparing);
    return model;
}

/* A client that only asks about the server should not cause a switch, unless it names a model. */
static ServedModel *model_of_url(Exchange *exchange) {
    Service *service = exchange->service;
    if (exchange->named_in_url)
        return exchange_find_model(exchange, exchange->named_in_url, strlen(exchange->named_in_url));
    ServedModel *latest = model_switch_latest(&service->model_switch);
    return latest ? latest : service->catalog.models;
}

bool exchange_claim_model(Exchange *exchange, bool has_body) {
    ServedModel *model = has_body ? model_of_body(exchange) : model_of_url(exchange);
    if (model)
        model_switch_claim(&exchange->service->model_switch, &exchange->claim, model);
    return model != NULL;
}

bool exchange_await_model(Exchange *exchange, double seconds) {
    ClaimState state = model_switch_await(&exchange->service->model_switch, &exchange->claim, seconds);
    if (state == CLAIM_FAILED)
        exchange->problem = exchange->claim.problem;
    return state != CLAIM_WAITING;
}

/* Call it with the `preparing` lock. */
static bool create_turn(Exchange *exchange, const char *text) {
    const Service *service = exchange->service;
    Job *job = &exchange->job;
    offload_turn_options options = {.size = sizeof options,
                                    .request = text,
                                    .chat_template = service->chat_template,
                                    .time = exchange->time};
    offload_turn_destroy(job->turn);
    if (!problem_check(&exchange->problem, offload_turn_create(service->vocab, &options, &job->turn)))
        return false;
    job->prompt = offload_turn_prompt(job->turn, &job->prompt_count);
    return true;
}

static bool has_several_choices(const Request *request) {
    return request->prompt_count > 1 || request->choices_per_prompt > 1;
}

static bool create_first_turn(Exchange *exchange) {
    char *text = json_dumps(exchange->request.turn, JSON_COMPACT);
    exchange->turn_text.length = 0;
    if (text && has_several_choices(&exchange->request))
        blob_add_text(&exchange->turn_text, text);
    bool made = text && !exchange->turn_text.failed ? create_turn(exchange, text)
                                                    : problem_no_memory(&exchange->problem);
    free(text);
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
    exchange->time = time(NULL);
    if (exchange->as_sent)
        return create_first_turn(exchange);
    const char *template = service->chat_template ? service->chat_template : "";
    exchange->remember = history_gets_new_message(request);
    exchange->conversation = history_recall(service->store, XXH3_64bits(template, strlen(template)), request);
    if (!create_first_turn(exchange))
        return false;
    /* Reasoning that the client dropped must not take the room of the reply, whose limit may be unknown. */
    size_t context = service->rules.context;
    size_t reply_room = request->max_tokens < context ? request->max_tokens : context / 2;
    if (exchange->job.prompt_count + reply_room <= context || !history_forget_reasoning(request))
        return true;
    return create_first_turn(exchange);
}

static bool has_plain_prompts(const Exchange *exchange) {
    return exchange->prompts.ends.length > 0;
}

static PlainPrompt plain_prompt(const Exchange *exchange, uint32_t choice) {
    return prompt_list_get(&exchange->prompts, choice / exchange->request.choices_per_prompt);
}

/* Gives the job the choice's prompt, unless its turn has done so. */
static void choose_prompt(Exchange *exchange, uint32_t choice) {
    if (!has_plain_prompts(exchange))
        return;
    PlainPrompt prompt = plain_prompt(exchange, choice);
    exchange->job.prompt = prompt.tokens;
    exchange->job.prompt_count = prompt.count;
}

static bool charge(Exchange *exchange) {
    size_t bytes = offload_turn_memory(exchange->job.turn) +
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
    exchange->job.turn = NULL;
    exchange->job.prompt = NULL;
    prompt_list_free(&exchange->prompts);
    blob_free(&exchange->turn_text);
}

bool exchange_prepare(Exchange *exchange) {
    Service *service = exchange->service;
    Request *request = &exchange->request;
    pthread_mutex_lock(&service->preparing);
    bool ready = request_read(request, exchange->api->read, &service->rules, &exchange->body);
    exchange->problem = request->problem;
    ready = ready && make_turn(exchange) && prompt_list_fill(&exchange->prompts, request, &exchange->problem);
    if (ready)
        choose_prompt(exchange, 0);
    /* A prompt that is too long is still counted, but is not kept. */
    bool fits = exchange->job.prompt_count < service->rules.context;
    ready = ready && (!fits || charge(exchange));
    if (!ready || !fits)
        drop_prompt(exchange);
    json_decref(request->turn);
    json_decref(request->prompts);
    request->turn = request->prompts = NULL;
    pthread_mutex_unlock(&service->preparing);
    return ready;
}

void exchange_answer_tokenizing(Exchange *exchange, TokenizingRoute *route) {
    Service *service = exchange->service;
    Request *request = &exchange->request;
    request->rules = &service->rules;
    exchange->reply.request = request;
    pthread_mutex_lock(&service->preparing);
    request->body =
        body_parse(exchange->body.data, exchange->body.length, service->rules.tree_bytes, &request->problem);
    blob_free(&exchange->body);
    if (request->body)
        route(request, &exchange->reply);
    json_decref(request->body);
    request->body = NULL;
    pthread_mutex_unlock(&service->preparing);
    exchange->problem = request->problem;
}

static void end_with_problem(Exchange *exchange) {
    exchange->over = true;
    if (exchange->request.stream)
        reply_fail(&exchange->reply, &exchange->problem);
}

static void echo_if_asked(Exchange *exchange) {
    if (!exchange->request.echo)
        return;
    PlainPrompt prompt = plain_prompt(exchange, exchange->reply.choice);
    reply_echo(&exchange->reply, prompt.text, prompt.length);
}

bool exchange_start(Exchange *exchange) {
    Service *service = exchange->service;
    Problem *problem = &exchange->problem;
    Job *job = &exchange->job;
    job->request = &exchange->request;
    job->more_choices = has_several_choices(&exchange->request);
    exchange->submitted = problem->kind == PROBLEM_NONE &&
                          problem_check_prompt(problem, job->prompt_count, service->rules.context) &&
                          queue_submit(&service->queue, job, problem);
    bool streams_problem =
        problem->kind == PROBLEM_TOO_LONG && exchange->api->streams_overflow && exchange->request.stream;
    if (!exchange->submitted && !streams_problem)
        return false;
    exchange->reply = (Reply){.api = exchange->api,
                              .request = &exchange->request,
                              .vocab = service->vocab,
                              .model = service->model,
                              .prompt = job->prompt,
                              .outcome.prompt_tokens = job->prompt_count};
    reply_begin(&exchange->reply);
    if (exchange->submitted)
        echo_if_asked(exchange);
    else
        end_with_problem(exchange);
    return true;
}

/* A turn reads one reply, so each choice needs a new one. It takes the place of the last in the allowance. */
static void start_next_choice(Exchange *exchange) {
    Service *service = exchange->service;
    Job *job = &exchange->job;
    Reply *reply = &exchange->reply;
    pthread_mutex_lock(&service->preparing);
    bool made = create_turn(exchange, exchange->turn_text.data);
    pthread_mutex_unlock(&service->preparing);
    if (!made)
        return;
    choose_prompt(exchange, reply->choice + 1);
    reply_next_choice(reply, job->prompt, job->prompt_count);
    echo_if_asked(exchange);
    queue_submit_next(&service->queue, job, !reply_is_last_choice(reply), &exchange->problem);
}

/* The note is written before the client can know that the reply is over, and so before its next request. */
static void end_choice(Exchange *exchange) {
    const Job *job = &exchange->job;
    Reply *reply = &exchange->reply;
    reply->outcome = job->outcome;
    if (exchange->remember && !job->generated.failed)
        history_remember(exchange->service->store, exchange->conversation, reply,
                         blob_tokens(&job->generated), blob_token_count(&job->generated));
    reply_end(reply);
    if (reply_is_last_choice(reply))
        exchange->over = true;
    else if (reply_is_sound(reply))
        start_next_choice(exchange);
}

void exchange_advance(Exchange *exchange, double seconds) {
    bool done = queue_receive(&exchange->service->queue, &exchange->job, seconds, &exchange->reply);
    if (done)
        exchange->problem = exchange->job.problem;
    if (done && exchange->problem.kind == PROBLEM_NONE && reply_is_sound(&exchange->reply))
        end_choice(exchange);
    if (!reply_is_sound(&exchange->reply))
        problem_no_memory(&exchange->problem);
    if (exchange->problem.kind != PROBLEM_NONE)
        end_with_problem(exchange);
    if (exchange->over)
        exchange_leave_model(exchange);
}

void exchange_leave_model(Exchange *exchange) {
    if (exchange->submitted)
        queue_withdraw(&exchange->service->queue, &exchange->job);
    exchange->submitted = false;
    drop_prompt(exchange);
    allowance_give_back(exchange->charged);
    exchange->charged = 0;
    model_switch_release(&exchange->service->model_switch, &exchange->claim);
}

void exchange_release(Exchange *exchange) {
    exchange_leave_model(exchange);
    reply_release(&exchange->reply);
    request_clear(&exchange->request);
    blob_free(&exchange->body);
}
