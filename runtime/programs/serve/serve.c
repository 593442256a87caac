/* offload-serve: the main thread runs the model, and libmicrohttpd's threads talk to clients. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "io/base/report.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/text_file.h"
#include "runtime/programs/common/trace_output.h"
#include "runtime/programs/serve/http/http.h"
#include "runtime/programs/serve/scheduler/engine.h"
#include "runtime/programs/serve/serve_flags.h"

/* Connections beyond those of queued requests, for refusals, health checks and idle clients. */
enum { SPARE_CONNECTIONS = 48 };
/* Text may take this fraction of --max-body, since tokenizing needs many times its size. Images take the
 * rest. */
enum { BODY_BYTES_PER_TEXT_BYTE = 8 };
/* Preparing a request takes up to this many times --max-body, while its body is parsed or its text is
 * tokenized. */
enum { PREPARING_BODIES = 5 };
/* The library allocates these at the first constrained request: an index of a vocabulary of up to 262,144
 * tokens, and the state of each sampler. */
enum { TOKEN_INDEX_BYTES = 8 << 20, CONSTRAINT_BYTES = 2560 << 10 };
/* These cover the rest: what the server holds whatever its flags, and the least that a queued request holds.
 */
enum { FIXED_BYTES = 3 << 20, QUEUED_REQUEST_BYTES = 32 << 10 };
/* Allocations from this size up are mapped, so that freeing them returns the memory to the system. */
enum { MAPPED_FROM_BYTES = 64 << 10 };

typedef struct {
    const ServeFlags *flags;
    HttpServer http;
    Service service;
    Engine engine;
    offload_vocab *own_vocab; /* with --sleep-idle-seconds, a copy that stays while the model is unloaded */
    char *chat_template;
    Output trace;
} Server;

static size_t allowance_bytes(const ServeFlags *flags) {
    return flags->max_body * 3 / 2 +
           (size_t)(flags->queue + flags->engine.options.sessions) * QUEUED_REQUEST_BYTES;
}

static unsigned connection_limit(const ServeFlags *flags) {
    return flags->engine.options.sessions + flags->queue + SPARE_CONNECTIONS;
}

/* Returns the most that the server allocates once the model is open. It is set aside in the budget. */
static uint64_t server_bytes(const ServeFlags *flags) {
    const offload_model_options *options = &flags->engine.options;
    uint64_t context = options->context ? options->context : OFFLOAD_MAX_DEFAULT_CONTEXT;
    return allowance_bytes(flags) + PREPARING_BODIES * flags->max_body +
           (uint64_t)connection_limit(flags) * CONNECTION_BYTES +
           options->sessions * (context * sizeof(int32_t) + CONSTRAINT_BYTES) + TOKEN_INDEX_BYTES +
           FIXED_BYTES;
}

static int list_models(const ServeFlags *flags, Catalog *catalog) {
    if (flags->engine.model[0] != '\0' && catalog_add(catalog, flags->alias, flags->engine.model))
        return EXIT_FAILED;
    for (const char *const *pair = flags->added_models; *pair; pair++)
        if (catalog_add_pair(catalog, *pair))
            return EXIT_FAILED;
    if (flags->models_folder && catalog_add_folder(catalog, flags->models_folder))
        return EXIT_FAILED;
    if (flags->trace_path && catalog->count > 1)
        return CONSOLE_FAIL("a trace describes one model, so --trace-out cannot be used with several");
    return EXIT_DONE;
}

/* Prepares all that does not depend on a model. */
static int open_service(Server *server) {
    const ServeFlags *flags = server->flags;
    Service *service = &server->service;
    size_t length;
    if (list_models(flags, &service->catalog) ||
        (flags->template_file && text_file_read(flags->template_file, &server->chat_template, &length)) ||
        output_open(flags->trace_path, &server->trace) ||
        output_protect(&server->trace, flags->template_file, "the chat template's file"))
        return EXIT_FAILED;
    /* Without --state-dir the server can do without a store, and is then only slower. */
    service->store = store_open(flags->state_folder, flags->state_bytes);
    if (!service->store && flags->state_folder)
        return EXIT_FAILED;
    service->metrics = metrics_create();
    if (!service->metrics)
        return CONSOLE_FAIL("out of memory");
    service->chat_template = server->chat_template;
    service->parallel = flags->engine.options.sessions;
    service->max_body = flags->max_body;
    queue_init(&service->queue, flags->engine.options.sessions + flags->queue);
    model_switch_init(&service->model_switch, &service->queue);
    allowance_set(allowance_bytes(flags));
    server->engine = (Engine){.sleep_seconds = flags->sleep_seconds.value,
                              .queue = &service->queue,
                              .model_switch = &service->model_switch,
                              .store = service->store,
                              .metrics = service->metrics,
                              .trace = flags->trace_path ? &server->trace : NULL,
                              .saves_idle = flags->state_folder != NULL};
    return EXIT_DONE;
}

/* A template that cannot work is better known now than from the first client. */
static int check_template(const Server *server) {
    if (!server->chat_template && !offload_vocab_has_chat_template(server->engine.vocab)) {
        console_say("the model has no chat template, so only /v1/completions works; give one with "
                    "--chat-template-file");
        return EXIT_DONE;
    }
    offload_turn_options options = {.size = sizeof options,
                                    .request =
                                        "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}]}",
                                    .chat_template = server->chat_template};
    offload_turn *turn;
    int status = console_check(offload_turn_create(server->engine.vocab, &options, &turn));
    offload_turn_destroy(turn);
    return server->chat_template ? status : EXIT_DONE;
}

/* Makes the engine's model the one that requests are read for. */
static int describe_model(Server *server, ServedModel *model) {
    const ServeFlags *flags = server->flags;
    Engine *engine = &server->engine;
    Service *service = &server->service;
    service->rules = (RequestRules){.tree_bytes = flags->max_body,
                                    .text_bytes = flags->max_body / BODY_BYTES_PER_TEXT_BYTE,
                                    .context = engine->info.context,
                                    .vocab_size = engine->info.vocab_size,
                                    .vocab = engine->vocab,
                                    .fixed_seed = flags->sampling.seed.given,
                                    .turn = flags->turn,
                                    .max_tokens = flags->max_tokens};
    service->vocab = engine->vocab;
    service->model = model->name;
    model->context = engine->info.context;
    store_set_model(engine->store, &engine->info);
    if (!metrics_set_model(engine->metrics, model->name, &engine->info))
        return CONSOLE_FAIL("out of memory");
    metrics_publish(engine->metrics, engine->model, &engine->totals, true);
    return sampling_flags_apply(&flags->sampling, engine->model, &service->rules.sampling) ||
           check_template(server);
}

/* Returns NULL, or why it failed. That has been said in the log too. */
static const char *open_model(Server *server, ServedModel *model) {
    const ServeFlags *flags = server->flags;
    Engine *engine = &server->engine;
    engine->model_path = model->path;
    engine->options = flags->engine.options;
    engine->options.caller_bytes = server_bytes(flags);
    /* --mirror names copies of the first model. */
    if (model != server->service.catalog.models)
        engine->options.mirrors = NULL;
    if (engine->sleep_seconds > 0 && console_check(offload_vocab_open(model->path, &server->own_vocab)))
        return offload_last_error();
    if (engine_open(engine))
        return offload_last_error();
    engine->vocab = server->own_vocab ? server->own_vocab : offload_model_vocab(engine->model);
    if (!engine->vocab) {
        console_say("%s: the model has no vocabulary, which a server needs", model->path);
        return "it has no vocabulary";
    }
    return describe_model(server, model) ? "see the server's log" : NULL;
}

static void unload_model(Server *server) {
    engine_unload(&server->engine);
    offload_vocab_close(server->own_vocab);
    server->own_vocab = NULL;
}

/* Replaces the loaded model, if there is one. The old one goes first, so that the budget holds. */
static int load_model(Server *server, ServedModel *model) {
    const offload_model_info *info = &server->engine.info;
    unload_model(server);
    Problem problem = {0};
    const char *failure = open_model(server, model);
    if (failure) {
        problem_set(&problem, PROBLEM_UNAVAILABLE, "the model '%s' cannot be loaded: %s", model->name,
                    failure);
        unload_model(server);
    } else {
        console_say("%s: %u tokens of context and %u expert slots in %s, of which %s is for requests",
                    model->name, info->context, info->cache_slots, size_text(info->memory_bytes).text,
                    size_text(server_bytes(server->flags)).text);
    }
    model_switch_end(&server->service.model_switch, model, &problem);
    return failure ? EXIT_FAILED : EXIT_DONE;
}

/* Of several models, only that of -m is loaded before a client asks for it. */
static int load_first_model(Server *server) {
    const Catalog *catalog = &server->service.catalog;
    if (catalog->count > 1)
        console_say("%zu models are offered, of which one is loaded at a time", catalog->count);
    if (catalog->count > 1 && server->flags->engine.model[0] == '\0')
        return EXIT_DONE;
    return load_model(server, catalog->models);
}

static int begin_trace(Server *server) {
    const Engine *engine = &server->engine;
    if (!engine->trace)
        return EXIT_DONE;
    if (offload_model_has_file(engine->model, fileno(engine->trace->stream)))
        return CONSOLE_FAIL("%s: this is a model file, and will not be overwritten", engine->trace->path);
    if (output_start(engine->trace))
        return EXIT_FAILED;
    trace_output_begin(engine->trace, engine->model, &engine->info);
    return EXIT_DONE;
}

static void run(Server *server) {
    console_say("listening on %s", server->http.url);
    for (ServedModel *next = engine_run(&server->engine); next; next = engine_run(&server->engine)) {
        double start = clock_seconds();
        if (load_model(server, next) == EXIT_DONE)
            console_say("switched to %s in %s", next->name, console_duration(clock_seconds() - start).text);
    }
}

static int serve(const ServeFlags *flags) {
    Server server = {.flags = flags, .service.preparing = PTHREAD_MUTEX_INITIALIZER};
    server.http =
        (HttpServer){.access = flags->access,
                     .connections = {.lock = PTHREAD_MUTEX_INITIALIZER, .most = connection_limit(flags)},
                     .service = &server.service,
                     .listener = -1};
    console_catch_interrupts();
    int status = http_listen(&server.http, flags->host, flags->port) || open_service(&server) ||
                 load_first_model(&server) || begin_trace(&server) || http_start(&server.http);
    if (status == EXIT_DONE)
        run(&server);
    http_stop(&server.http);
    engine_close(&server.engine, flags->state_folder != NULL);
    metrics_destroy(server.service.metrics);
    store_close(server.service.store);
    offload_vocab_close(server.own_vocab);
    catalog_free(&server.service.catalog);
    free(server.chat_template);
    if (output_close(&server.trace))
        return EXIT_FAILED;
    /* A signal is how a server is meant to end, also when it cuts the loading short. */
    return console_interrupted(NULL) ? EXIT_DONE : status;
}

/* The plan leaves the server the same memory for requests that serving would. */
static int print_plan(const ServeFlags *flags) {
    offload_model_options options = flags->engine.options;
    options.caller_bytes = server_bytes(flags);
    return plan_run(&flags->plan, flags->engine.model, &options, flags->plan_json_path);
}

int main(int argc, char **argv) {
    /* Otherwise each thread has a heap of its own, and each keeps what its largest request took. */
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, MAPPED_FROM_BYTES);
    console_start("offload-serve");
    ServeFlags flags;
    int status = serve_parse_flags(argc, argv, &flags);
    if (status == EXIT_DONE && !flags.help && !flags.version)
        status = flags.plan.wanted ? print_plan(&flags) : serve(&flags);
    json_decref(flags.turn);
    return console_finish(status);
}
