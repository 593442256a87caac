#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cli/run.h"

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

static const char *parse_seed(const Flag *flag, const char *text, void *to) {
    (void)flag;
    char *end;
    errno = 0;
    *(Seed *)to = (Seed){strcmp(text, "-1") != 0, strtoull(text, &end, 10)};
    bool valid = !((Seed *)to)->given || (isdigit((unsigned char)*text) && !*end && errno == 0);
    return valid ? NULL : "a whole number, or -1 for a random seed";
}

static const char *parse_whole(const Flag *flag, const char *text, void *to) {
    uint32_t count = 0;
    const char *expected = flag_count(flag, text, &count);
    *(FlagNumber *)to = (FlagNumber){true, count};
    return expected;
}

static const char *parse_share(const Flag *flag, const char *text, void *to) {
    const FlagNumber *number = to;
    return flag_number(flag, text, to) || number->value < 0 || number->value > 1 ? "a number from 0 to 1"
                                                                                 : NULL;
}

static const char *parse_not_negative(const Flag *flag, const char *text, void *to) {
    return flag_number(flag, text, to) || ((FlagNumber *)to)->value < 0 ? "a number from 0 up" : NULL;
}

static const char *parse_above_zero(const Flag *flag, const char *text, void *to) {
    return flag_number(flag, text, to) || ((FlagNumber *)to)->value <= 0 ? "a number above 0" : NULL;
}

static const Flag prompt_flags[] = {
    {"-p, --prompt", "TEXT", flag_text, AT(prompt), "the prompt; without one, it is read from a pipe"},
    {"-f, --file", "FILE", flag_text, AT(prompt_file), "the prompt, exactly as the file has it"},
    {"--tokens", "1,2,3", flag_text, AT(token_list), "the prompt as token ids, fed as they are"},
    {"--raw", NULL, flag_switch, AT(raw), "continue the prompt, with no chat template"},
    {"--system", "TEXT", flag_text, AT(system), "a system message"},
    {"--chat-template-file", "FILE", flag_text, AT(template_file),
     "a Jinja template in place of the model's"},
    {"-n, --n-predict", "N", parse_limit, AT(limit),
     "tokens to generate (until the text or the context ends)"},
    {"-sys, --system-prompt", "TEXT", flag_text, AT(system), NULL},
    {"--predict", "N", parse_limit, AT(limit), NULL},
    {"--jinja, -st, --single-turn, --no-display-prompt, --no-warmup", NULL, flag_ignored, 0, NULL},
    {"-no-cnv, --no-conversation", NULL, flag_switch, AT(raw), NULL},
    {"--chat-template", .help = "use --chat-template-file"},
    {"-a, --alias", .help = "it names a model in a server, and offload-run needs only -m"},
    {0},
};

static const Flag sampling_flags[] = {
    {"--temp", "T", parse_not_negative, AT(temperature), "temperature; 0 takes the likeliest token (0.8)"},
    {"--top-k", "N", parse_whole, AT(top_k), "keep the N likeliest tokens; 0 keeps all (40)"},
    {"--top-p", "P", parse_share, AT(top_p), "keep the likeliest tokens that add up to P (0.95)"},
    {"--min-p", "P", parse_share, AT(min_p), "drop tokens below P times the likeliest (0.05)"},
    {"--repeat-penalty", "X", parse_above_zero, AT(repeat_penalty),
     "divides the logits of recent tokens (1)"},
    {"--presence-penalty", "X", flag_number, AT(presence_penalty), "is taken from them once (0)"},
    {"--frequency-penalty", "X", flag_number, AT(frequency_penalty), "is taken from them for each use (0)"},
    {"--repeat-last-n", "N", parse_whole, AT(penalty_window), "tokens that count as recent (64)"},
    {"-s, --seed", "N", parse_seed, AT(seed), "makes sampling repeatable (random)"},
    {"--ignore-eos", NULL, flag_switch, AT(ignore_end), "never choose a token that ends the text"},
    {"--temperature", "T", parse_not_negative, AT(temperature), NULL},
    {0},
};

static const Flag report_flags[] = {
    {"--plan", NULL, flag_switch, AT(plan), "print the memory plan and the expected speed; run nothing"},
    {"--tokenize", NULL, flag_switch, AT(tokenize), "print the prompt's token ids; needs only a vocabulary"},
    {"--stats-json", "FILE", flag_text, AT(stats_path), "speeds, hit rate and memory"},
    {"--trace-out", "FILE", flag_text, AT(trace_path), "the routing, for offload-bench hits"},
    {"--logits-out", "FILE", flag_text, AT(logits_path), "float32 logits, a row for each token fed in"},
    {"-h, --help", NULL, flag_switch, AT(help), "this text"},
    {"--version", NULL, flag_switch, AT(version), "the version"},
    {0},
};

static void print_help(const FlagTable *tables, size_t count) {
    puts("Usage: offload-run -m MODEL [-p TEXT | -f FILE | --tokens 1,2,3] [FLAG]...\n\n"
         "Generates text with a Mixture-of-Experts model whose experts stay on disk.\n"
         "The text goes to stdout and everything else to stderr.");
    flags_print_help(stdout, tables, count);
    puts("\nExamples:\n"
         "  offload-run -m hf:ibm-granite/granite-3.1-1b-a400m-instruct -p 'Why is the sky blue?'\n"
         "  offload-run -m Qwen3-30B-A3B-Q4_K_M.gguf -f question.txt --mem 4G\n"
         "  offload-run -m hf:Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M --plan");
}

static int check_combination(const RunFlags *flags) {
    if (!!flags->prompt + !!flags->prompt_file + !!flags->token_list > 1)
        return CONSOLE_USAGE("give only one of -p, -f and --tokens");
    if ((flags->system || flags->template_file) && (flags->raw || flags->token_list))
        return CONSOLE_USAGE("--system and --chat-template-file do not go with --raw or --tokens");
    if (flags->plan && flags->tokenize)
        return CONSOLE_USAGE("give only one of --plan and --tokenize");
    return engine_flags_finish(&flags->engine);
}

int run_parse_flags(int argc, char **argv, RunFlags *flags) {
    *flags = (RunFlags){.limit = -1};
    const FlagTable tables[] = {engine_flags_table(&flags->engine),
                                {"Prompt", prompt_flags, flags},
                                {"Sampling (a model's own defaults come first)", sampling_flags, flags},
                                {"Reports", report_flags, flags}};
    size_t count = sizeof tables / sizeof *tables;
    int status = flags_parse(argc, argv, tables, count, NULL);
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

static double given_or(FlagNumber number, double fallback) {
    return number.given ? number.value : fallback;
}

int run_sampling(const RunFlags *flags, const offload_model *model, offload_sampling *sampling) {
    *sampling = (offload_sampling){.size = sizeof *sampling};
    int status = console_check(offload_model_get_sampling(model, sampling));
    sampling->temperature = (float)given_or(flags->temperature, sampling->temperature);
    sampling->top_k = (uint32_t)given_or(flags->top_k, sampling->top_k);
    sampling->top_p = (float)given_or(flags->top_p, sampling->top_p);
    sampling->min_p = (float)given_or(flags->min_p, sampling->min_p);
    sampling->repeat_penalty = (float)given_or(flags->repeat_penalty, sampling->repeat_penalty);
    sampling->presence_penalty = (float)given_or(flags->presence_penalty, sampling->presence_penalty);
    sampling->frequency_penalty = (float)given_or(flags->frequency_penalty, sampling->frequency_penalty);
    sampling->penalty_window = (uint32_t)given_or(flags->penalty_window, sampling->penalty_window);
    sampling->ignore_end = flags->ignore_end;
    if (flags->seed.given)
        sampling->seed = flags->seed.value;
    return status;
}
