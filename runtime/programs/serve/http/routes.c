#include "runtime/programs/serve/http/routes.h"

#include <string.h>

#include "io/base/basics.h"

static void answer_health(Exchange *exchange, Blob *out) {
    blob_add_json(
        out, json_pack("{s:s,s:b}", "status", "ok", "asleep", metrics_is_asleep(exchange->service->metrics)));
}

static void answer_metrics(Exchange *exchange, Blob *out) {
    metrics_write_metrics(exchange->service->metrics, &exchange->service->queue, out);
}

static void answer_status(Exchange *exchange, Blob *out) {
    Service *service = exchange->service;
    metrics_write_status(service->metrics, &service->queue, service->model, out);
}

/* In OpenAI's form and Anthropic's at once, with the context under the names that clients look for. */
static json_t *model_entry(const Service *service) {
    json_int_t context = service->rules.context;
    return json_pack("{s:s,s:s,s:i,s:s,s:s,s:s,s:s,s:I,s:I,s:I}", "id", service->model, "object", "model",
                     "created", 0, "owned_by", "offload", "type", "model", "display_name", service->model,
                     "created_at", "1970-01-01T00:00:00Z", "context_length", context, "max_model_len",
                     context, "max_input_tokens", context);
}

static void answer_model(Exchange *exchange, Blob *out) {
    blob_add_json(out, model_entry(exchange->service));
}

static void answer_models(Exchange *exchange, Blob *out) {
    const Service *service = exchange->service;
    blob_add_json(out, json_pack("{s:s,s:[o],s:b,s:s,s:s}", "object", "list", "data", model_entry(service),
                                 "has_more", false, "first_id", service->model, "last_id", service->model));
}

static void answer_count(Exchange *exchange, Blob *out) {
    if (exchange_prepare(exchange))
        blob_add_json(out, json_pack("{s:I}", "input_tokens", (json_int_t)exchange->job.prompt_count));
}

static void answer_tokenize(Exchange *exchange, Blob *out) {
    (void)out;
    exchange_answer_tokenizing(exchange, tokenizing_encode);
}

static void answer_detokenize(Exchange *exchange, Blob *out) {
    (void)out;
    exchange_answer_tokenizing(exchange, tokenizing_decode);
}

static void answer_template(Exchange *exchange, Blob *out) {
    Service *service = exchange->service;
    const Job *job = &exchange->job;
    exchange->as_sent = true;
    if (!exchange_prepare(exchange) ||
        !problem_check_prompt(&exchange->problem, job->prompt_count, service->rules.context))
        return;
    pthread_mutex_lock(&service->preparing);
    blob_add_json(out, json_pack("{s:o}", "prompt",
                                 tokenizing_prompt_string(service->vocab, job->prompt, job->prompt_count)));
    pthread_mutex_unlock(&service->preparing);
}

static const Route routes[] = {
    {"/chat/completions", .api = &chat_api},
    {"/completions", .api = &completions_api},
    {"/responses", .api = &responses_api},
    {"/messages", .api = &messages_api},
    {"/messages/count_tokens", .api = &messages_api, .answer = answer_count},
    {"/completion", .api = &llama_cpp_api},
    {"/tokenize", .api = &llama_cpp_api, .answer = answer_tokenize},
    {"/detokenize", .api = &llama_cpp_api, .answer = answer_detokenize},
    {"/apply-template", .api = &chat_api, .answer = answer_template},
    {"/models", .answer = answer_models},
    {"/models/*", .answer = answer_model},
    {"/health", .answer = answer_health, .keyless = true},
    {"/metrics", .answer = answer_metrics, .content_type = "text/plain; version=0.0.4; charset=utf-8"},
    {"/status", .answer = answer_status},
};

/* Clients differ on whether "/v1" belongs in the base URL, so it may come any number of times. */
const Route *route_find(const char *path) {
    while (strncmp(path, "/v1/", strlen("/v1/")) == 0)
        path += strlen("/v1");
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t fixed = strcspn(route->path, "*");
        if (strncmp(path, route->path, fixed) == 0 && (route->path[fixed] || !path[fixed]))
            return route;
    }
    for (const Route *route = page_routes; route->path; route++)
        if (strcmp(path, route->path) == 0)
            return route;
    return NULL;
}
