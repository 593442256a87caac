#include <jansson.h>
#include <math.h>
#include <stdio.h>

#include "bench/hits/hits.h"

const char *const RULE_NAMES[RULE_COUNT] = {"lfu", "lru", "lfu-plain", "belady"};

static double misses_per_token(const Sweep *sweep, ReplayPolicy rule, size_t size) {
    return (double)sweep->tallies[rule][size].misses / (double)sweep->decoded;
}

double sweep_hit_rate(const Sweep *sweep, ReplayPolicy rule, size_t size) {
    return 1 - misses_per_token(sweep, rule, size) / (sweep->header.layers * sweep->header.top_k);
}

double sweep_share(const Sweep *sweep, size_t size) {
    return (double)sweep->tallies[RULE_LRU][size].slots / (sweep->header.layers * sweep->header.experts);
}

/* NAN where LRU is as good as Belady. */
static double gap_closed(const Sweep *sweep, ReplayPolicy rule, size_t size) {
    double lru = misses_per_token(sweep, RULE_LRU, size), best = misses_per_token(sweep, RULE_BELADY, size);
    return lru > best ? (lru - misses_per_token(sweep, rule, size)) / (lru - best) : NAN;
}

/* NAN for Belady, which no runtime can run. */
static double microseconds_per_token(const Sweep *sweep, ReplayPolicy rule, size_t size) {
    return rule == RULE_BELADY ? NAN : sweep->tallies[rule][size].cpu_seconds * 1e6 / (double)sweep->tokens;
}

static void print_cell(int width, int decimals, double value, const char *unit) {
    char text[32] = "-";
    if (!isnan(value))
        snprintf(text, sizeof text, "%.*f%s", decimals, value, unit);
    printf("%*s", width, text);
}

void hits_print_table(const HitReport *report, const Sweep *sweep) {
    const TraceHeader *header = &sweep->header;
    printf("%s%s: %s, %u layers choosing %u of %u experts; %zu prompt and %zu decoded tokens\n",
           sweep == report->sweeps ? "" : "\n", sweep->name, header->model, header->layers, header->top_k,
           header->experts, sweep->tokens - sweep->decoded, sweep->decoded);
    puts("  slots   share  policy     hit rate  misses/token  gap closed  CPU/token");
    for (size_t size = 0; size < sweep->size_count; size++) {
        for (size_t i = 0; i < report->rule_count; i++) {
            ReplayPolicy rule = report->rules[i];
            if (i == 0)
                printf("%7u %6.1f%%", sweep->tallies[rule][size].slots, 100 * sweep_share(sweep, size));
            printf("%*s%-9s", i == 0 ? 2 : 17, "", RULE_NAMES[rule]);
            print_cell(10, 1, 100 * sweep_hit_rate(sweep, rule, size), "%");
            print_cell(14, 1, misses_per_token(sweep, rule, size), "");
            print_cell(12, 0, 100 * gap_closed(sweep, rule, size), "%");
            print_cell(11, 0, microseconds_per_token(sweep, rule, size), " us");
            putchar('\n');
        }
    }
    fflush(stdout);
}

static json_t *number_or_null(double value) {
    return isnan(value) ? json_null() : json_real(value);
}

/* JSON is UTF-8, but file and model names need not be. */
static json_t *lenient_string(const char *text) {
    json_t *string = json_string(text);
    if (string)
        return string;
    char ascii[4096];
    size_t length = 0;
    for (; text[length] && length < sizeof ascii; length++)
        ascii[length] = text[length] & 0x80 ? '?' : text[length];
    return json_stringn(ascii, length);
}

static json_t *describe(const Sweep *sweep, ReplayPolicy rule, size_t size) {
    const HitCounts *tally = &sweep->tallies[rule][size];
    // clang-format off
    return json_pack("{so so ss sI sf sf sf so sI sI sI so}",
                     "trace", lenient_string(sweep->path),
                     "model", lenient_string(sweep->header.model),
                     "policy", RULE_NAMES[rule],
                     "slots", (json_int_t)tally->slots,
                     "share", sweep_share(sweep, size),
                     "hit_rate", sweep_hit_rate(sweep, rule, size),
                     "misses_per_token", misses_per_token(sweep, rule, size),
                     "gap_closed", number_or_null(gap_closed(sweep, rule, size)),
                     "decoded_tokens", (json_int_t)sweep->decoded,
                     "misses", (json_int_t)tally->misses,
                     "prompt_misses", (json_int_t)tally->prompt_misses,
                     "cpu_us_per_token", number_or_null(microseconds_per_token(sweep, rule, size)));
    // clang-format on
}

Status hits_print_json(const HitReport *report) {
    json_t *list = json_array();
    bool whole = list != NULL;
    for (const Sweep *sweep = report->sweeps; sweep < report->sweeps + report->sweep_count; sweep++)
        for (size_t size = 0; size < sweep->size_count; size++)
            for (size_t i = 0; whole && i < report->rule_count; i++)
                whole = json_array_append_new(list, describe(sweep, report->rules[i], size)) == 0;
    if (whole) {
        json_dumpf(list, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
        putchar('\n');
    }
    json_decref(list);
    return whole ? STATUS_OK : FAIL_NO_MEMORY();
}
