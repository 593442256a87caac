#include "runtime/programs/serve/serve_flags.h"

#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/llama_flags.h"
#include "runtime/programs/common/text_file.h"

#define AT(member) offsetof(ServeFlags, member)

/* Without --max-body, the limit grows with -c, so that a request can fill the context. */
enum { LEAST_BODY = 64 << 10, DEFAULT_BODY = 8 << 20, LARGEST_BODY = 1 << 30, BODY_BYTES_PER_TOKEN = 128 };
enum { LONGEST_QUEUE = 1024 };

static bool is_count_within(const Flag *flag, const char *text, uint32_t *to, uint32_t least, uint32_t most) {
    return !flag_count(flag, text, to) && *to >= least && *to <= most;
}

static const char *parse_port(const Flag *flag, const char *text, void *to) {
    return is_count_within(flag, text, to, 0, UINT16_MAX) ? NULL : "a whole number from 0 to 65535";
}

/* As in llama.cpp, -1 asks for the default. */
static const char *parse_parallel(const Flag *flag, const char *text, void *to) {
    if (strcmp(text, "-1") == 0)
        text = "1";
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

/* Reads llama.cpp's format, which has a key on each line and comments after '#'. */
static const char *parse_key_file(const Flag *flag, const char *path, void *to) {
    (void)flag;
    ServeFlags *flags = to;
    char *text;
    size_t length;
    size_t keys = 0;
    bool usable = text_file_read(path, &text, &length) == EXIT_DONE;
    for (char *rest = text; usable && rest;) {
        const char *line = strsep(&rest, "\r\n");
        if (*line == '\0' || *line == '#')
            continue;
        keys++;
        usable = strlen(line) < sizeof flags->key_from_file;
        snprintf(flags->key_from_file, sizeof flags->key_from_file, "%s", line);
    }
    free(text);
    flags->access.key = flags->key_from_file;
    return usable && keys == 1 ? NULL : "a file with exactly one key, of under 1024 bytes";
}

static const char *parse_allowed(const Flag *flag, const char *text, void *to) {
    (void)flag;
    return flag_append(to, MAX_ALLOWED, text) ? NULL : "at most 16 names";
}

static const char *parse_added_model(const Flag *flag, const char *text, void *to) {
    (void)flag;
    const char *equals = strchr(text, '=');
    if (!equals || equals == text || equals[1] == '\0')
        return "NAME=MODEL";
    return flag_append(to, MAX_ADDED_MODELS, text) ? NULL : "at most 64 models";
}

static const Flag network_flags[] = {
    {"--host", "ADDRESS", flag_text, AT(host),
     "the address to listen on; 0.0.0.0 opens the server to the network (default: 127.0.0.1)"},
    {"--port", "N", parse_port, AT(port), "the port; 0 takes any that is free (default: 8080)"},
    {"--api-key", "KEY", parse_key, AT(access.key),
     "a key that clients must send (default: $OFFLOAD_API_KEY, $LLAMA_API_KEY, or none)"},
    {"--api-key-file", "FILE", parse_key_file, 0, "read that key from a file"},
    {"--allow-origin", "ORIGIN", parse_allowed, AT(access.origins),
     "let this web site's pages call the server (CORS), or * for all; may be repeated"},
    {"--allow-host", "NAME", parse_allowed, AT(access.hosts),
     "on 127.0.0.1, also accept this name in the Host header, as behind a proxy; may be repeated"},
    {"--max-body", "SIZE", parse_body_size, AT(max_body),
     "the largest request; a larger limit sets more memory aside (default: 8M, or more with a large -c)"},
    {0},
};

static const Flag serving_flags[] = {
    {"-np, --parallel", "N", parse_parallel, AT(engine.options.sessions),
     "how many requests are answered at once; they share the context (default: 1)"},
    {"--queue", "N", parse_queue, AT(queue),
     "how many requests may wait; further ones get status 429 (default: 32)"},
    {"-n, --n-predict", "N", parse_limit, AT(max_tokens),
     "the most tokens in a reply (default: what the context leaves)"},
    {"--state-dir", "DIR", flag_text, AT(state_folder),
     "keep conversations' KV caches in this folder, so that they survive a restart"},
    {"--state-size", "SIZE", flag_size, AT(state_bytes),
     "the most disk space for saved conversations (default: 16G)"},
    {"--sleep-idle-seconds", "S", flag_number, AT(sleep_seconds),
     "unload the model after S seconds without a request (default: never)"},
    {"-a, --alias", "NAME", flag_text, AT(alias),
     "the model's name for clients (default: taken from its path)"},
    {"--models-dir", "DIR", flag_text, AT(models_folder),
     "offer every model in this folder; a request chooses one by its name"},
    {"--add-model", "NAME=MODEL", parse_added_model, AT(added_models),
     "offer a further model under this name; may be repeated"},
    {"--trace-out", "FILE", flag_text, AT(trace_path),
     "record which experts each token uses, for offload-bench hits"},
    {"--chat-template-file", "FILE", flag_text, AT(template_file),
     "use this Jinja chat template in place of the model's"},
    {"--stats-json", "FILE", flag_text, AT(plan_json_path), "with --plan, write the plan as JSON"},
    {"-h, --help", NULL, flag_switch, AT(help), "print this help"},
    {"--version", NULL, flag_switch, AT(version), "print the version"},
    {0},
};

static void print_help(const FlagTable *tables, size_t count) {
    puts("Usage: offload-serve -m MODEL [--host 127.0.0.1] [--port 8080] [FLAG]...\n\n"
         "Serves a model through OpenAI's and Anthropic's APIs, with a chat page at /.\n"
         "The flags of llama-server work too, and so do its LLAMA_ARG_ variables.");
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
    const FlagTable tables[] = {engine_flags_table(&flags->engine), {"Network", network_flags, flags},
                                {"Serving", serving_flags, flags},  plan_flags_table(&flags->plan),
                                thinking_flags_table(flags->turn),  sampling_flags_table(&flags->sampling)};
    size_t count = COUNT_OF(tables);
    flags->engine.options.sessions = 1;
    int status = llama_flags_parse(argc, argv, tables, count, LLAMA_SERVER);
    if (status != EXIT_DONE)
        return status;
    uint64_t for_context = (uint64_t)flags->engine.options.context * BODY_BYTES_PER_TOKEN;
    if (flags->max_body == 0)
        flags->max_body = min_u64(max_u64(for_context, DEFAULT_BODY), LARGEST_BODY);
    if (flags->help)
        print_help(tables, count);
    else if (flags->version)
        printf("offload-serve %s\n", offload_version());
    else if (flags->plan_json_path && !flags->plan.wanted)
        status = CONSOLE_USAGE("--stats-json goes with --plan; a running server has /metrics");
    else if (plan_flags_finish(&flags->plan) != EXIT_DONE)
        status = EXIT_USAGE;
    else if (flags->plan.wanted || flags->engine.model[0] != '\0' ||
             (!flags->models_folder && !flags->added_models[0]))
        status = engine_flags_finish(&flags->engine);
    return status;
}
