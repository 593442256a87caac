/* offload-serve: the main thread runs the model, and libmicrohttpd's threads talk to clients. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/report.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/text_file.h"
#include "runtime/programs/serve/http/http.h"
#include "runtime/programs/serve/scheduler/engine.h"
#include "runtime/programs/serve/serve_flags.h"

/* Beyond those of jobs: for refusals, health checks and idle clients. */
enum { SPARE_CONNECTIONS = 48 };
enum { BODY_BYTES_PER_TEXT_BYTE = 8 };
/* Preparing a request takes the most while its body is parsed, or else while its text is tokenized. */
enum { PREPARING_BODIES = 5 };
/* The library allocates these at the first constrained request: for a vocabulary of 262,144, and a sampler.
 */
enum { TOKEN_INDEX_BYTES = 8 << 20, CONSTRAINT_BYTES = 2560 << 10 };
enum { FIXED_BYTES = 3 << 20, MAPPED_FROM_BYTES = 64 << 10 };

typedef struct {
    const ServeFlags *flags;
    HttpServer http;
    Service service;
    Engine engine;
    offload_vocab *own_vocab; /* one that outlasts the model's sleep */
    char *chat_template;
    json_t *name;
} Server;

static size_t allowance_bytes(const ServeFlags *flags) {
    return flags->max_body * 3 / 2 + (size_t)(flags->queue + flags->engine.options.sessions) * (32 << 10);
}

static unsigned connection_limit(const ServeFlags *flags) {
    return flags->engine.options.sessions + flags->queue + SPARE_CONNECTIONS;
}

/* All that the server allocates once the model is open. */
static uint64_t server_bytes(const ServeFlags *flags) {
    const offload_model_options *options = &flags->engine.options;
    uint64_t context = options->context ? options->context : OFFLOAD_MAX_DEFAULT_CONTEXT;
    return allowance_bytes(flags) + PREPARING_BODIES * flags->max_body +
           (uint64_t)connection_limit(flags) * CONNECTION_BYTES +
           options->sessions * (context * sizeof(int32_t) + CONSTRAINT_BYTES) + TOKEN_INDEX_BYTES +
           FIXED_BYTES;
}

static json_t *model_name(const ServeFlags *flags) {
    if (flags->alias)
        return lossy_string(flags->alias, strlen(flags->alias));
    const char *path = flags->engine.model, *end = path + strlen(path);
    while (end > path + 1 && end[-1] == '/')
        end--;
    const char *start = end;
    while (start > path && start[-1] != '/')
        start--;
    if (end - start > 5 && memcmp(end - 5, ".gguf", 5) == 0)
        end -= 5;
    return lossy_string(start, (size_t)(end - start));
}

static int open_files(Server *server) {
    const ServeFlags *flags = server->flags;
    size_t length;
    if (flags->template_file && text_file_read(flags->template_file, &server->chat_template, &length))
        return EXIT_FAILED;
    if (!(server->service.store = store_open(flags->state_folder, flags->state_bytes)) && flags->state_folder)
        return EXIT_FAILED;
    return (server->name = model_name(flags)) ? EXIT_DONE : CONSOLE_FAIL("out of memory");
}

static int open_model(Server *server) {
    const ServeFlags *flags = server->flags;
    Engine *engine = &server->engine;
    *engine = (Engine){flags->engine.model, flags->engine.options, flags->sleep_seconds.value,
                       &server->service.queue, .store = server->service.store};
    engine->saves_idle = flags->state_folder;
    engine->options.caller_bytes = server_bytes(flags);
    if ((engine->sleep_seconds > 0 &&
         console_check(offload_vocab_open(engine->model_name, &server->own_vocab))) ||
        engine_open(engine))
        return EXIT_FAILED;
    if (!(engine->vocab = server->own_vocab ? server->own_vocab : offload_model_vocab(engine->model)))
        return CONSOLE_FAIL("%s: the model has no vocabulary, which a server needs", engine->model_name);
    if (!(engine->metrics = metrics_create(&engine->info)))
        return CONSOLE_FAIL("out of memory");
    store_set_model(engine->store, &engine->info);
    metrics_publish(engine->metrics, engine->model, &engine->totals, true);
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

static int open_service(Server *server) {
    const ServeFlags *flags = server->flags;
    const Engine *engine = &server->engine;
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
    service->chat_template = server->chat_template;
    service->model = json_string_value(server->name);
    service->metrics = engine->metrics;
    queue_init(&service->queue, flags->engine.options.sessions + flags->queue);
    allowance_set(allowance_bytes(flags));
    return sampling_flags_apply(&flags->sampling, engine->model, &service->rules.sampling) ||
           check_template(server);
}

static int serve(const ServeFlags *flags) {
    Server server = {flags, .service.preparing = PTHREAD_MUTEX_INITIALIZER};
    server.http = (HttpServer){flags->access,
                               flags->max_body,
                               {PTHREAD_MUTEX_INITIALIZER, .most = connection_limit(flags)},
                               &server.service,
                               .listener = -1};
    const offload_model_info *info = &server.engine.info;
    console_catch_interrupts();
    int status = http_listen(&server.http, flags->host, flags->port) || open_files(&server) ||
                 open_model(&server) || open_service(&server) || http_start(&server.http);
    if (status == EXIT_DONE) {
        console_say("%s: %u tokens of context and %u expert slots in %s, of which %s is for requests",
                    server.service.model, info->context, info->cache_slots,
                    size_text(info->memory_bytes).text, size_text(server_bytes(flags)).text);
        console_say("listening on %s", server.http.url);
        engine_run(&server.engine);
    }
    http_stop(&server.http);
    engine_close(&server.engine, flags->state_folder);
    metrics_destroy(server.engine.metrics);
    store_close(server.service.store);
    offload_vocab_close(server.own_vocab);
    free(server.chat_template);
    json_decref(server.name);
    /* A signal is how a server is meant to end, also when it cuts the loading short. */
    return console_interrupted(NULL) ? EXIT_DONE : status;
}

int main(int argc, char **argv) {
    /* Otherwise each thread has a heap of its own, and each keeps what its largest request took. */
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, MAPPED_FROM_BYTES);
    console_start("offload-serve");
    ServeFlags flags;
    int status = serve_parse_flags(argc, argv, &flags);
    if (status == EXIT_DONE && !flags.help && !flags.version)
        status = serve(&flags);
    json_decref(flags.turn);
    return console_finish(status);
}
