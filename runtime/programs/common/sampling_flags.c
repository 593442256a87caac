#include "runtime/programs/common/sampling_flags.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/console.h"

#define AT(member) offsetof(SamplingFlags, member)

static const char *parse_seed(const Flag *flag, const char *text, void *to) {
    (void)flag;
    Seed *seed = to;
    if (strcmp(text, "-1") == 0) {
        *seed = (Seed){0};
        return NULL;
    }
    char *end;
    errno = 0;
    *seed = (Seed){.given = true, .value = strtoull(text, &end, 10)};
    bool valid = isdigit((unsigned char)*text) && !*end && errno == 0;
    return valid ? NULL : "a whole number, or -1 for a random seed";
}

static const char *parse_whole(const Flag *flag, const char *text, void *to) {
    uint32_t count = 0;
    const char *expected = flag_count(flag, text, &count);
    *(FlagNumber *)to = (FlagNumber){true, count};
    return expected;
}

/* Model cards often write -1 for no limit, and llama.cpp takes that. */
static const char *parse_top_k(const Flag *flag, const char *text, void *to) {
    return parse_whole(flag, strcmp(text, "-1") == 0 ? "0" : text, to);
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
    {"--temp", "T", parse_not_negative, AT(temperature),
     "the temperature; 0 always takes the likeliest token (default: 0.8)"},
    {"--top-k", "N", parse_top_k, AT(top_k), "keep the N likeliest tokens; 0 keeps all (default: 40)"},
    {"--top-p", "P", parse_share, AT(top_p),
     "keep the likeliest tokens whose probabilities add up to P (default: 0.95)"},
    {"--min-p", "P", parse_share, AT(min_p),
     "drop tokens that are less than P times as likely as the best (default: 0.05)"},
    {"--repeat-penalty", "X", parse_above_zero, AT(repeat_penalty),
     "make recent tokens less likely by this factor (default: 1, which is off)"},
    {"--presence-penalty", "X", flag_number, AT(presence_penalty),
     "subtract X from the logit of each recent token (default: 0)"},
    {"--frequency-penalty", "X", flag_number, AT(frequency_penalty),
     "subtract X for each time that a token was used recently (default: 0)"},
    {"--repeat-last-n", "N", parse_whole, AT(penalty_window),
     "how many tokens count as recent (default: 64)"},
    {"-s, --seed", "N", parse_seed, AT(seed), "a seed, which makes sampling repeatable (default: random)"},
    {"--ignore-eos", NULL, flag_switch, AT(ignore_end), "never choose a token that ends the text"},
    {0},
};

FlagTable sampling_flags_table(SamplingFlags *flags) {
    *flags = (SamplingFlags){0};
    return (FlagTable){"Sampling (the defaults apply where the model's files give none)", sampling_flags,
                       flags};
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
