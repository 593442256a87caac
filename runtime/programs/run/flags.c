/* The command line of offload-run. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/llama_flags.h"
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

static const char *parse_stop_string(const Flag *flag, const char *text, void *to) {
    (void)flag;
    return *text && flag_append(to, MAX_STOP_STRINGS, text) ? NULL : "at most 16 texts that are not empty";
}

static const char *parse_bias(const Flag *flag, const char *text, void *to) {
    (void)flag;
    /* This stands in for -inf. It is finite, so that the sampler still works if every token has it. */
    const float never = -1e30f;
    const char *expected = "a token's id and a bias, such as 15043+1.5 or 15043-inf";
    RunFlags *flags = to;
    char *sign;
    long long token = strtoll(text, &sign, 10);
    if (!isdigit((unsigned char)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-'))
        return expected;
    char *end;
    float bias = strtof(sign, &end);
    if (*end || isnan(bias) || bias == INFINITY)
        return expected;
    if (flags->bias_count == MAX_BIAS_FLAGS)
        return "at most 256 tokens";
    flags->biases[flags->bias_count++] =
        (offload_logit_bias){.token = (int32_t)token, .value = fmaxf(bias, never)};
    return NULL;
}

static const Flag prompt_flags[] = {
    {"-p, --prompt", "TEXT", flag_text, AT(prompt),
     "the prompt; without one, it is read from a pipe, or a chat starts on a terminal"},
    {"-f, --file", "FILE", flag_text, AT(prompt_file), "read the prompt from a file, with its final newline"},
    {"--tokens", "1,2,3", flag_text, AT(token_list),
     "give the prompt as token ids, to which nothing is added"},
    {"--raw", NULL, flag_switch, AT(raw), "continue the prompt as plain text, with no chat template"},
    {"--system", "TEXT", flag_text, AT(system), "a system message"},
    {"--system-file", "FILE", flag_text, AT(system_file), "read the system message from a file"},
    {"-i, --interactive", NULL, flag_switch, AT(interactive),
     "on a terminal, go on to chat after answering the prompt"},
    {"--chat-template-file", "FILE", flag_text, AT(template_file),
     "use this Jinja chat template in place of the model's"},
    {"-j, --json-schema", "SCHEMA", flag_text, AT(schema),
     "answer in JSON that fits this schema; {} allows any value"},
    {"-jf, --json-schema-file", "FILE", flag_text, AT(schema_file), "read that schema from a file"},
    {"--grammar", "GBNF", flag_text, AT(grammar), "answer in text that this grammar matches"},
    {"--grammar-file", "FILE", flag_text, AT(grammar_file), "read that grammar from a file"},
    {"-n, --n-predict", "N", parse_limit, AT(limit),
     "the most tokens to generate (default: until the reply or the context ends)"},
    {"-r, --reverse-prompt", "TEXT", parse_stop_string, AT(stop_strings),
     "end the reply where this text appears, and leave it out; may be repeated"},
    {"-l, --logit-bias", "ID+BIAS", parse_bias, 0,
     "add to a token's logit, as in 15043+1.5, or 15043-inf to ban it; may be repeated"},
    /* These are llama.cpp's spellings, which the help leaves out. */
    {"-sys, --system-prompt", "TEXT", flag_text, AT(system), NULL},
    {"-sysf, --system-prompt-file", "FILE", flag_text, AT(system_file), NULL},
    {"-no-cnv, --no-conversation", NULL, flag_switch, AT(raw), NULL},
    {"-cnv, --conversation", NULL, flag_switch, AT(interactive), NULL},
    {0},
};

static const Flag report_flags[] = {
    {"--tokenize", NULL, flag_switch, AT(tokenize), "print the prompt's token ids; needs only a vocabulary"},
    {"--self-test", NULL, flag_switch, AT(self_test),
     "check and time the GPU, for a bug report; needs no model"},
    {"--self-test-seconds", "N", flag_positive, AT(self_test_seconds),
     "the most seconds that the self-test spends on timing (default: 40)"},
    {"--json", NULL, flag_switch, AT(json), "print the self-test's report as JSON"},
    {"-cl, --cache-list", NULL, flag_switch, AT(cache_list), "list the downloaded models and their sizes"},
    {"--cache-remove", "NAME", flag_text, AT(cache_remove), "delete the download that the list calls NAME"},
    {"--stats-json", "FILE", flag_text, AT(stats_path),
     "write the speeds, the cache's hit rate and the memory used, as JSON"},
    {"--trace-out", "FILE", flag_text, AT(trace_path),
     "record which experts each token used, for offload-bench hits"},
    {"--trace-details", NULL, flag_switch, AT(trace_details),
     "add the routers' scores and prefetching's guesses to the trace"},
    {"--logits-out", "FILE", flag_text, AT(logits_path),
     "write the logits as float32, a row for each token fed in"},
    {"-h, --help", NULL, flag_switch, AT(help), "print this help"},
    {"--version", NULL, flag_switch, AT(version), "print the version"},
    {0},
};

static void print_help(const FlagTable *tables, size_t count) {
    puts("Usage: offload-run -m MODEL [-p TEXT | -f FILE | --tokens 1,2,3] [FLAG]...\n\n"
         "Generates text with a Mixture-of-Experts model whose experts stay on disk.\n"
         "The answer goes to stdout; thinking and everything else go to stderr.\n"
         "The flags of llama-cli work too, and so do its LLAMA_ARG_ variables.");
    flags_print_help(stdout, tables, count);
    puts("\nExamples:\n"
         "  offload-run -m hf:ibm-granite/granite-3.1-1b-a400m-instruct -p 'Why is the sky blue?'\n"
         "  offload-run -m Qwen3-30B-A3B-Q4_K_M.gguf -f question.txt --mem 4G\n"
         "  offload-run -m hf:Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M --plan");
}

/* Returns how many of the flags' values are not NULL. */
static size_t count_given(const char *const *values, size_t count) {
    size_t given = 0;
    for (size_t i = 0; i < count; i++)
        if (values[i])
            given++;
    return given;
}

static int check_self_test(const RunFlags *flags) {
    if (flags->engine.model[0] != '\0' || flags->prompt || flags->prompt_file || flags->token_list ||
        flags->plan.wanted || flags->tokenize)
        return CONSOLE_USAGE(
            "--self-test takes no model, prompt, --plan or --tokenize; a model's own test runs as it loads");
    return EXIT_DONE;
}

static int check_downloads(const RunFlags *flags) {
    bool both = flags->cache_list && flags->cache_remove;
    if (both || flags->engine.model[0] != '\0' || flags->self_test)
        return CONSOLE_USAGE("give --cache-list or --cache-remove alone, with no model");
    return EXIT_DONE;
}

static int check_combination(const RunFlags *flags) {
    if (plan_flags_finish(&flags->plan) != EXIT_DONE)
        return EXIT_USAGE;
    if (flags->cache_list || flags->cache_remove)
        return check_downloads(flags);
    if (flags->self_test)
        return check_self_test(flags);
    if (flags->json || flags->self_test_seconds)
        return CONSOLE_USAGE(
            "--json and --self-test-seconds go with --self-test; for an answer in JSON, use -j");
    const char *prompts[] = {flags->prompt, flags->prompt_file, flags->token_list};
    if (count_given(prompts, COUNT_OF(prompts)) > 1)
        return CONSOLE_USAGE("give only one of -p, -f and --tokens");
    if (flags->system && flags->system_file)
        return CONSOLE_USAGE("give only one of --system and --system-file");
    if (flags->interactive && (flags->raw || flags->token_list))
        return CONSOLE_USAGE("-i starts a chat, so it does not go with --raw or --tokens");
    if ((flags->system || flags->system_file || flags->template_file) && (flags->raw || flags->token_list))
        return CONSOLE_USAGE("--system and --chat-template-file do not go with --raw or --tokens");
    if (json_object_size(flags->request) && (flags->raw || flags->token_list))
        return CONSOLE_USAGE(
            "--chat-template-kwargs and the --reasoning flags do not go with --raw or --tokens");
    const char *formats[] = {flags->schema, flags->schema_file, flags->grammar, flags->grammar_file};
    if (count_given(formats, COUNT_OF(formats)) > 1)
        return CONSOLE_USAGE(
            "give only one of --json-schema, --json-schema-file, --grammar and --grammar-file");
    if (flags->trace_details && !flags->trace_path)
        return CONSOLE_USAGE("--trace-details goes with --trace-out");
    if (flags->plan.wanted && flags->tokenize)
        return CONSOLE_USAGE("give only one of --plan and --tokenize");
    return engine_flags_finish(&flags->engine);
}

int run_parse_flags(int argc, char **argv, RunFlags *flags) {
    *flags = (RunFlags){.limit = -1, .request = json_object()};
    if (!flags->request)
        return CONSOLE_FAIL("out of memory");
    const FlagTable tables[] = {engine_flags_table(&flags->engine),     {"Prompt", prompt_flags, flags},
                                sampling_flags_table(&flags->sampling), thinking_flags_table(flags->request),
                                plan_flags_table(&flags->plan),         {"Reports", report_flags, flags}};
    size_t count = COUNT_OF(tables);
    int status = llama_flags_parse(argc, argv, tables, count, LLAMA_CLI);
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
