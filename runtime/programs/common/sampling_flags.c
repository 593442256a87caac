#include "runtime/programs/common/sampling_flags.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/console.h"

#define AT(member) offsetof(SamplingFlags, member)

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

FlagTable sampling_flags_table(SamplingFlags *flags) {
    *flags = (SamplingFlags){0};
    return (FlagTable){"Sampling (a model's own defaults come first)", sampling_flags, flags};
}

static double given_or(FlagNumber number, double fallback) {
    return number.given ? number.value : fallback;
}

int sampling_flags_apply(const SamplingFlags *flags, const offload_model *model, offload_sampling *sampling) {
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
