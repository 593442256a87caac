#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/thinking_flags.h"
#include "runtime/programs/run/run.h"

#define AT(member) offsetof(RunFlags, member)

/* As in llama.cpp, -1 and -2 mean no limit. */
static const char *parse_limit(const Flag *flag, const char *text, void *to) {
    uint32_t count;
    bool none = strcmp(text, "-1") == 0 || strcmp(text, "-2") == 0;
    if (!none && flag_count(flag, text, &count))
        return "a whole number, or -1 for no limit";
    *(int64_t *)to = none ? -1 : (int64_t)count;
    return NULL;
}

static const Flag prompt_flags[] = {
    {"-p, --prompt", "TEXT", flag_text, AT(prompt),
     "the prompt; without one, read a pipe or chat on a terminal"},
    {"-f, --file", "FILE", flag_text, AT(prompt_file), "the prompt, exactly as the file has it"},
    {"--tokens", "1,2,3", flag_text, AT(token_list), "the prompt as token ids, fed as they are"},
    {"--raw", NULL, flag_switch, AT(raw), "continue the prompt, with no chat template"},
    {"--system", "TEXT", flag_text, AT(system), "a system message"},
    {"--chat-template-file", "FILE", flag_text, AT(template_file),
     "a Jinja template in place of the model's"},
    {"-j, --json-schema", "SCHEMA", flag_text, AT(schema),
     "answer in JSON that fits it; {} allows any value"},
    {"-jf, --json-schema-file", "FILE", flag_text, AT(schema_file), "the same, from a file"},
    {"--grammar", "GBNF", flag_text, AT(grammar), "answer in text that this grammar matches"},
    {"--grammar-file", "FILE", flag_text, AT(grammar_file), "the same, from a file"},
    {"-n, --n-predict", "N", parse_limit, AT(limit),
     "tokens to generate (until the text or the context ends)"},
    {"-sys, --system-prompt", "TEXT", flag_text, AT(system), NULL},
    {"--predict", "N", parse_limit, AT(limit), NULL},
    {"--jinja, -st, --single-turn, --no-display-prompt, --no-warmup", NULL, flag_ignored, 0, NULL},
    {"-no-cnv, --no-conversation", NULL, flag_switch, AT(raw), NULL},
    {"-i, --interactive, -cnv, --conversation", .help = "give no prompt, on a terminal"},
    {"--chat-template", .help = "use --chat-template-file"},
    {"-a, --alias", .help = "it names a model in a server, and offload-run needs only -m"},
    {0},
};

static const Flag report_flags[] = {
    {"--plan", NULL, flag_switch, AT(plan), "print the memory plan and the expected speed; run nothing"},
    {"--tokenize", NULL, flag_switch, AT(tokenize), "print the prompt's token ids; needs only a vocabulary"},
    {"--self-test", NULL, flag_switch, AT(self_test),
     "check and time the GPU, for a bug report; needs no model"},
    {"--self-test-seconds", "N", flag_positive, AT(self_test_seconds),
     "time its kernels for at most this long (40)"},
    {"--json", NULL, flag_switch, AT(json), "print the self-test's report as JSON"},
    {"--stats-json", "FILE", flag_text, AT(stats_path), "speeds, hit rate and memory"},
    {"--trace-out", "FILE", flag_text, AT(trace_path), "the routing, for offload-bench hits"},
    {"--trace-details", NULL, flag_switch, AT(trace_details),
     "add the routers' scores and prefetching's guesses to the trace"},
    {"--logits-out", "FILE", flag_text, AT(logits_path), "float32 logits, a row for each token fed in"},
    {"-h, --help", NULL, flag_switch, AT(help), "this text"},
    {"--version", NULL, flag_switch, AT(version), "the version"},
    {0},
};

static void print_help(const FlagTable *tables, size_t count) {
    puts("Usage: offload-run -m MODEL [-p TEXT | -f FILE | --tokens 1,2,3] [FLAG]...\n\n"
         "Generates text with a Mixture-of-Experts model whose experts stay on disk.\n"
         "The answer goes to stdout; thinking and everything else go to stderr.");
    flags_print_help(stdout, tables, count);
    puts("\nExamples:\n"
         "  offload-run -m hf:ibm-granite/granite-3.1-1b-a400m-instruct -p 'Why is the sky blue?'\n"
         "  offload-run -m Qwen3-30B-A3B-Q4_K_M.gguf -f question.txt --mem 4G\n"
         "  offload-run -m hf:Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M --plan");
}

static int check_self_test(const RunFlags *flags) {
    if (flags->engine.model[0] != '\0' || flags->prompt || flags->prompt_file || flags->token_list ||
        flags->plan || flags->tokenize)
        return CONSOLE_USAGE(
            "--self-test takes no model, prompt, --plan or --tokenize; a model's own test runs as it loads");
    return EXIT_DONE;
}

static int check_combination(const RunFlags *flags) {
    if (flags->self_test)
        return check_self_test(flags);
    if (flags->json || flags->self_test_seconds)
        return CONSOLE_USAGE(
            "--json and --self-test-seconds go with --self-test; for an answer in JSON, use -j");
    if (!!flags->prompt + !!flags->prompt_file + !!flags->token_list > 1)
        return CONSOLE_USAGE("give only one of -p, -f and --tokens");
    if ((flags->system || flags->template_file) && (flags->raw || flags->token_list))
        return CONSOLE_USAGE("--system and --chat-template-file do not go with --raw or --tokens");
    if (json_object_size(flags->request) && (flags->raw || flags->token_list))
        return CONSOLE_USAGE(
            "--chat-template-kwargs and the --reasoning flags do not go with --raw or --tokens");
    if (!!flags->schema + !!flags->schema_file + !!flags->grammar + !!flags->grammar_file > 1)
        return CONSOLE_USAGE(
            "give only one of --json-schema, --json-schema-file, --grammar and --grammar-file");
    if (flags->trace_details && !flags->trace_path)
        return CONSOLE_USAGE("--trace-details goes with --trace-out");
    if (flags->plan && flags->tokenize)
        return CONSOLE_USAGE("give only one of --plan and --tokenize");
    return engine_flags_finish(&flags->engine);
}

int run_parse_flags(int argc, char **argv, RunFlags *flags) {
    *flags = (RunFlags){.limit = -1, .request = json_object()};
    if (!flags->request)
        return CONSOLE_FAIL("out of memory");
    const FlagTable tables[] = {engine_flags_table(&flags->engine),
                                {"Prompt", prompt_flags, flags},
                                sampling_flags_table(&flags->sampling),
                                thinking_flags_table(flags->request),
                                {"Reports", report_flags, flags}};
    size_t count = COUNT_OF(tables);
    int status = flags_parse(argc, argv, tables, count, NO_OPERANDS);
    if (status != EXIT_DONE)
        return status;
    if (flags->help)
        print_help(tables, count);
    else if (flags->version)
        printf("offload-run %s\n", offload_version());
    else
        status = check_combination(flags);
    return status;
}
