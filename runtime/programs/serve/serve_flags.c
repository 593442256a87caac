#include "runtime/programs/serve/serve_flags.h"

#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"

#define AT(member) offsetof(ServeFlags, member)

enum { LEAST_BODY = 64 << 10, DEFAULT_BODY = 8 << 20, LARGEST_BODY = 1 << 30, BODY_BYTES_PER_TOKEN = 128 };
enum { LONGEST_QUEUE = 1024 };

static bool is_count_within(const Flag *flag, const char *text, uint32_t *to, uint32_t least, uint32_t most) {
    return !flag_count(flag, text, to) && *to >= least && *to <= most;
}

static const char *parse_port(const Flag *flag, const char *text, void *to) {
    return is_count_within(flag, text, to, 0, UINT16_MAX) ? NULL : "a whole number from 0 to 65535";
}

static const char *parse_parallel(const Flag *flag, const char *text, void *to) {
    return is_count_within(flag, text, to, 1, OFFLOAD_MAX_BATCH) ? NULL : "a whole number from 1 to 64";
}

static const char *parse_queue(const Flag *flag, const char *text, void *to) {
    return is_count_within(flag, text, to, 0, LONGEST_QUEUE) ? NULL : "a whole number from 0 to 1024";
}

static const char *parse_limit(const Flag *flag, const char *text, void *to) {
    *(uint32_t *)to = 0;
    return strcmp(text, "-1") == 0 || is_count_within(flag, text, to, 1, INT32_MAX)
               ? NULL
               : "a whole number from 1 up, or -1 for no limit";
}

static const char *parse_body_size(const Flag *flag, const char *text, void *to) {
    const uint64_t *size = to;
    return flag_size(flag, text, to) || *size < LEAST_BODY || *size > LARGEST_BODY ? "a size from 64K to 1G"
                                                                                   : NULL;
}

static const char *parse_key(const Flag *flag, const char *text, void *to) {
    return *text ? flag_text(flag, text, to) : "a key that is not empty";
}

static const char *parse_allowed(const Flag *flag, const char *text, void *to) {
    (void)flag;
    return flag_append(to, MAX_ALLOWED, text) ? NULL : "at most 16 names";
}

static const Flag network_flags[] = {
    {"--host", "ADDRESS", flag_text, AT(host), "where to listen (127.0.0.1)"},
    {"--port", "N", parse_port, AT(port), "0 takes any that is free (8080)"},
    {"--api-key", "KEY", parse_key, AT(access.key),
     "that clients must send ($OFFLOAD_API_KEY, $LLAMA_API_KEY, or none)"},
    {"--allow-origin", "ORIGIN", parse_allowed, AT(access.origins),
     "a site whose pages may call the server, or *; may be repeated"},
    {"--allow-host", "NAME", parse_allowed, AT(access.hosts),
     "a further Host to accept on loopback; may be repeated"},
    {"--max-body", "SIZE", parse_body_size, AT(max_body),
     "of a request; also sizes the memory for requests (8M)"},
    {"--api-key-file", .help = "set OFFLOAD_API_KEY"},
    {0},
};

static const Flag serving_flags[] = {
    {"-np, --parallel", "N", parse_parallel, AT(engine.options.sessions),
     "requests answered together; they share -c (1)"},
    {"--queue", "N", parse_queue, AT(queue), "requests that may wait; more get 429 (32)"},
    {"-n, --n-predict", "N", parse_limit, AT(max_tokens),
     "the most tokens in a reply (what the context leaves)"},
    {"--state-dir", "DIR", flag_text, AT(state_folder),
     "keeps conversations across restarts (they end with the server)"},
    {"--state-size", "SIZE", flag_size, AT(state_bytes), "the most that they take on disk (16G)"},
    {"--sleep-idle-seconds", "S", flag_number, AT(sleep_seconds),
     "unload the model when idle for so long (never)"},
    {"-a, --alias", "NAME", flag_text, AT(alias), "the model's name for clients (from its path)"},
    {"--chat-template-file", "FILE", flag_text, AT(template_file),
     "a Jinja template in place of the model's"},
    {"-h, --help", NULL, flag_switch, AT(help), "this text"},
    {"--version", NULL, flag_switch, AT(version), "the version"},
    {"--jinja, --metrics, --no-warmup, -cb, --cont-batching, -kvu, --kv-unified", NULL, flag_ignored, 0,
     NULL},
    {"--slot-save-path", .help = "use --state-dir"},
    {"--chat-template", .help = "use --chat-template-file"},
    {"--reasoning-format", .help = "reasoning always comes apart from the text; leave the flag out"},
    {0},
};

static void print_help(const FlagTable *tables, size_t count) {
    puts("Usage: offload-serve -m MODEL [--host 127.0.0.1] [--port 8080] [FLAG]...\n\n"
         "Serves a model through OpenAI's and Anthropic's APIs, with a chat page at /.");
    flags_print_help(stdout, tables, count);
    puts("\nExamples:\n"
         "  offload-serve -m hf:ibm-granite/granite-3.1-1b-a400m-instruct\n"
         "  offload-serve -m Qwen3-30B-A3B-Q4_K_M.gguf --mem 8G --parallel 2 --state-dir "
         "~/.local/state/offload");
}

int serve_parse_flags(int argc, char **argv, ServeFlags *flags) {
    const char *key = getenv("OFFLOAD_API_KEY");
    if (!key || !*key)
        key = getenv("LLAMA_API_KEY");
    *flags = (ServeFlags){.turn = json_object(),
                          .access.key = key && *key ? key : NULL,
                          .host = "127.0.0.1",
                          .port = 8080,
                          .queue = 32,
                          .state_bytes = UINT64_C(16) << 30};
    if (!flags->turn)
        return CONSOLE_FAIL("out of memory");
    const FlagTable tables[] = {engine_flags_table(&flags->engine),
                                {"Network", network_flags, flags},
                                {"Serving", serving_flags, flags},
                                thinking_flags_table(flags->turn),
                                sampling_flags_table(&flags->sampling)};
    size_t count = COUNT_OF(tables);
    flags->engine.options.sessions = 1;
    int status = flags_parse(argc, argv, tables, count, NO_OPERANDS);
    if (status != EXIT_DONE)
        return status;
    uint64_t for_context = (uint64_t)flags->engine.options.context * BODY_BYTES_PER_TOKEN;
    if (flags->max_body == 0)
        flags->max_body = for_context < DEFAULT_BODY   ? DEFAULT_BODY
                          : for_context < LARGEST_BODY ? for_context
                                                       : LARGEST_BODY;
    if (flags->help)
        print_help(tables, count);
    else if (flags->version)
        printf("offload-serve %s\n", offload_version());
    else
        status = engine_flags_finish(&flags->engine);
    return status;
}
