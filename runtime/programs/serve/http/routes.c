#include "runtime/programs/serve/http/routes.h"

#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/serve/api/request_sampling.h"

static void answer_health(Exchange *exchange, Blob *out) {
    blob_add_json(
        out, json_pack("{s:s,s:b}", "status", "ok", "asleep", metrics_is_asleep(exchange->service->metrics)));
}

static void answer_metrics(Exchange *exchange, Blob *out) {
    metrics_write_metrics(exchange->service->metrics, &exchange->service->queue, out);
}

static void answer_status(Exchange *exchange, Blob *out) {
    Service *service = exchange->service;
    metrics_write_status(service->metrics, &service->queue, out);
}

/* The entry has OpenAI's, Anthropic's and llama.cpp's members at once. */
static json_t *model_entry(Service *service, const ServedModel *model) {
    bool loaded = model == model_switch_current(&service->model_switch);
    json_t *entry =
        json_pack("{s:s,s:s,s:i,s:s,s:s,s:s,s:s,s:{s:s}}", "id", model->name, "object", "model", "created", 0,
                  "owned_by", "offload", "type", "model", "display_name", model->name, "created_at",
                  "1970-01-01T00:00:00Z", "status", "value", loaded ? "loaded" : "unloaded");
    /* Clients differ on the name under which they look for the context. */
    static const char *const context_names[] = {"context_length", "max_model_len", "max_input_tokens"};
    unsigned context = model->context;
    for (size_t i = 0; context > 0 && i < COUNT_OF(context_names); i++)
        json_object_set_new(entry, context_names[i], json_integer(context));
    return entry;
}

static void answer_model(Exchange *exchange, Blob *out) {
    const ServedModel *model =
        exchange_find_model(exchange, exchange->named_in_url, strlen(exchange->named_in_url));
    if (model)
        blob_add_json(out, model_entry(exchange->service, model));
}

static void answer_models(Exchange *exchange, Blob *out) {
    const Catalog *catalog = &exchange->service->catalog;
    blob_add_open_object(out, json_pack("{s:s,s:b,s:s,s:s}", "object", "list", "has_more", false, "first_id",
                                        catalog->models[0].name, "last_id",
                                        catalog->models[catalog->count - 1].name));
    blob_add_text(out, ",\"data\":[");
    for (size_t i = 0; i < catalog->count; i++) {
        if (i > 0)
            blob_add_text(out, ",");
        blob_add_json(out, model_entry(exchange->service, &catalog->models[i]));
    }
    blob_add_text(out, "]}");
}

/* A token that the model lacks is spelled as the empty string, as in llama.cpp. */
static json_t *spelling_of(const offload_vocab *vocab, int32_t token) {
    size_t length = 0;
    const char *bytes = token < 0 ? "" : offload_token_bytes(vocab, token, &length);
    return lossy_string(bytes, length);
}

static void answer_props(Exchange *exchange, Blob *out) {
    Service *service = exchange->service;
    const RequestRules *rules = &service->rules;
    const char *path = exchange->claim.model->path;
    const char *template =
        service->chat_template ? service->chat_template : offload_vocab_chat_template(service->vocab);
    json_t *defaults =
        sampling_settings(&rules->sampling, rules->max_tokens > 0 ? rules->max_tokens : INT32_MAX);
    json_object_set_new(defaults, "seed",
                        json_integer(rules->fixed_seed ? (json_int_t)rules->sampling.seed : -1));
    blob_add_open_object(out, json_pack("{s:{s:o,s:I}}", "default_generation_settings", "params", defaults,
                                        "n_ctx", (json_int_t)rules->context));
    blob_add_member(out, "total_slots", json_integer(service->parallel));
    blob_add_member(out, "model_alias", json_string(service->model));
    blob_add_member(out, "model_path", lossy_string(path, strlen(path)));
    if (template)
        blob_add_member(out, "chat_template", lossy_string(template, strlen(template)));
    blob_add_member(out, "bos_token", spelling_of(service->vocab, offload_vocab_bos(service->vocab)));
    blob_add_member(out, "eos_token", spelling_of(service->vocab, offload_vocab_eos(service->vocab)));
    blob_add_member(out, "modalities",
                    json_pack("{s:b,s:b,s:b}", "vision", false, "video", false, "audio", false));
    blob_add_member(out, "build_info", json_sprintf("offload %s", offload_version()));
    blob_add_member(out, "is_sleeping", json_boolean(metrics_is_asleep(service->metrics)));
    blob_add_text(out, "}");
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
    {"/props", .answer = answer_props, .needs_model = true},
    {"/health", .answer = answer_health, .keyless = true},
    {"/metrics", .answer = answer_metrics, .content_type = "text/plain; version=0.0.4; charset=utf-8"},
    {"/status", .answer = answer_status},
};

/* Clients differ on whether "/v1" belongs in the base URL, so it may come any number of times. */
const Route *route_find(const char *path, const char **rest) {
    *rest = NULL;
    while (strncmp(path, "/v1/", strlen("/v1/")) == 0)
        path += strlen("/v1");
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t fixed = strcspn(route->path, "*");
        if (route->path[fixed] == '*' && strncmp(path, route->path, fixed) == 0) {
            *rest = path + fixed;
            return route;
        }
        if (strcmp(path, route->path) == 0)
            return route;
    }
    for (const Route *route = page_routes; route->path; route++)
        if (strcmp(path, route->path) == 0)
            return route;
    return NULL;
}
