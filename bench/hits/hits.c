/* The command line of `offload-bench hits`. */
#include "bench/hits/hits.h"
#include "runtime/programs/common/output_file.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/command_line.h"
#include "io/base/basics.h"

static const char usage[] =
    "Usage: offload-bench hits TRACE... [FLAG]...\n\n"
    "Replays routing traces (from offload-run --trace-out; plain or zstd) through the expert cache.";

typedef struct {
    double amount;
    bool percent;
} Size;

typedef struct {
    Size sizes[MOST_SIZES];
    size_t size_count;
    const char *slots, *policies, *svg, *caption;
    uint32_t chunk;
    bool json, help;
} HitsOptions;

#define DEFAULT_SLOTS "5%,10%,25%,50%"

static const Flag flags[] = {
    {"--slots", "N|P%[,...]", flag_text, offsetof(HitsOptions, slots),
     "cache sizes, in experts or as a share of all (" DEFAULT_SLOTS ")"},
    {"--policy", "NAME[,...]", flag_text, offsetof(HitsOptions, policies),
     "any of lfu, lru, lfu-plain and belady (all)"},
    {"-b, --chunk", "N", flag_positive, offsetof(HitsOptions, chunk),
     "replay prompts N tokens at a time, as prefill does (1)"},
    {"--json", NULL, flag_switch, offsetof(HitsOptions, json),
     "print a list of objects instead of the table"},
    {"--svg", "FILE", flag_text, offsetof(HitsOptions, svg), "also draw hit rate against cache size"},
    {"--caption", "TEXT", flag_text, offsetof(HitsOptions, caption),
     "a line of small print under the drawing"},
    {"-h, --help", NULL, flag_switch, offsetof(HitsOptions, help), "this text"},
    {0},
};

/* Returns the end of a plain decimal number above 0, or NULL. */
static const char *take_amount(const char *text, double *amount) {
    char *end;
    *amount = strtod(text, &end);
    return *amount > 0 && end == text + strspn(text, "0123456789.") ? end : NULL;
}

static Status parse_sizes(const char *list, HitsOptions *options) {
    for (const char *item = list;; item++) {
        item += strspn(item, " ");
        size_t length = strcspn(item, ",");
        Size size = {.percent = length > 0 && item[length - 1] == '%'};
        if (take_amount(item, &size.amount) != item + length - size.percent ||
            (size.percent ? size.amount > 100 : size.amount != floor(size.amount)))
            return FAIL(STATUS_INVALID,
                        "--slots: '%.*s' is neither a count such as 600 nor a share such as 10%%, "
                        "above 0 and up to 100%%",
                        (int)length, item);
        if (options->size_count == MOST_SIZES)
            return FAIL(STATUS_INVALID, "--slots takes at most %d sizes", MOST_SIZES);
        options->sizes[options->size_count++] = size;
        item += length;
        if (!*item)
            return STATUS_OK;
    }
}

static bool shows_rule(const HitReport *report, ReplayPolicy rule) {
    for (size_t i = 0; i < report->rule_count; i++)
        if (report->rules[i] == rule)
            return true;
    return false;
}

static Status parse_rules(const char *list, HitReport *report) {
    for (const char *item = list;; item++) {
        item += strspn(item, " ");
        size_t length = strcspn(item, ",");
        ReplayPolicy rule = 0;
        while (rule < RULE_COUNT &&
               (strncmp(RULE_NAMES[rule], item, length) != 0 || RULE_NAMES[rule][length]))
            rule++;
        if (rule == RULE_COUNT)
            return FAIL(STATUS_INVALID, "--policy: '%.*s' is not one of lfu, lru, lfu-plain and belady",
                        (int)length, item);
        if (!shows_rule(report, rule))
            report->rules[report->rule_count++] = rule;
        item += length;
        if (!*item)
            return STATUS_OK;
    }
}

static int compare_slots(const void *first, const void *second) {
    uint32_t a = *(const uint32_t *)first, b = *(const uint32_t *)second;
    return (a > b) - (a < b);
}

static Status choose_slots(const HitsOptions *options, Sweep *sweep) {
    const TraceHeader *header = &sweep->header;
    uint32_t all = header->layers * header->experts, slots[MOST_SIZES];
    for (size_t i = 0; i < options->size_count; i++) {
        Size size = options->sizes[i];
        /* The small addend keeps a product that is whole on paper from rounding down. */
        slots[i] = (uint32_t)fmin(size.percent ? size.amount * all / 100 + 1e-7 : size.amount, all);
        if (slots[i] < header->top_k && options->slots)
            return FAIL(STATUS_INVALID,
                        "--slots %g%s cannot hold the %u experts that a layer of %s uses at once; "
                        "give from %u to %u slots",
                        size.amount, size.percent ? "%" : "", header->top_k, sweep->path, header->top_k, all);
        slots[i] = max_u64(slots[i], header->top_k);
    }
    qsort(slots, options->size_count, sizeof *slots, compare_slots);
    for (size_t i = 0; i < options->size_count; i++) {
        if (i > 0 && slots[i] == slots[i - 1])
            continue;
        for (ReplayPolicy rule = 0; rule < RULE_COUNT; rule++)
            sweep->tallies[rule][sweep->size_count].slots = slots[i];
        sweep->size_count++;
    }
    return STATUS_OK;
}

static void name_sweep(Sweep *sweep) {
    static const char *const ENDINGS[] = {".zst", ".trace"};
    const char *slash = strrchr(sweep->path, '/');
    snprintf(sweep->name, sizeof sweep->name, "%s", slash ? slash + 1 : sweep->path);
    for (size_t i = 0; i < COUNT_OF(ENDINGS); i++) {
        char *dot = strrchr(sweep->name, '.');
        if (dot && dot != sweep->name && strcmp(dot, ENDINGS[i]) == 0)
            *dot = '\0';
    }
}

static Status replay_rules(const HitsOptions *options, const HitReport *report, const Recording *recording,
                           Sweep *sweep) {
    static const PolicyKind KINDS[] = {
        [RULE_LFU] = POLICY_LFU, [RULE_LRU] = POLICY_LRU, [RULE_LFU_PLAIN] = POLICY_LFU_PLAIN};
    for (ReplayPolicy rule = 0; rule < COUNT_OF(KINDS); rule++)
        if (rule == RULE_LRU || shows_rule(report, rule))
            TRY(replay_policy(recording, KINDS[rule], options->chunk, sweep->tallies[rule],
                              sweep->size_count));
    return replay_belady(recording, sweep->tallies[RULE_BELADY], sweep->size_count);
}

static int run_sweep(const HitsOptions *options, const HitReport *report, Sweep *sweep) {
    Recording recording;
    int result = recording_load(sweep->path, &recording) == STATUS_OK ? EXIT_DONE : EXIT_FAILED;
    sweep->header = recording.header;
    sweep->tokens = recording.tokens;
    sweep->decoded = recording.decoded;
    name_sweep(sweep);
    if (result == EXIT_DONE && choose_slots(options, sweep) != STATUS_OK)
        result = EXIT_USAGE;
    if (result == EXIT_DONE && replay_rules(options, report, &recording, sweep) != STATUS_OK)
        result = EXIT_FAILED;
    recording_free(&recording);
    return result;
}

static int write_svg(const HitsOptions *options, const HitReport *report) {
    Output output;
    fflush(stdout);
    int status = output_open(options->svg, &output);
    for (size_t i = 0; status == EXIT_DONE && i < report->sweep_count; i++)
        status = output_protect(&output, report->sweeps[i].path, "one of the traces");
    if (status == EXIT_DONE && (status = output_start(&output)) == EXIT_DONE)
        hits_draw_svg(report, options->caption, output.stream);
    return output_close(&output) == EXIT_DONE ? status : EXIT_FAILED;
}

static int run_sweeps(const HitsOptions *options, HitReport *report, const char **paths) {
    for (size_t i = 0; i < report->sweep_count; i++) {
        report->sweeps[i].path = paths[i];
        int result = run_sweep(options, report, &report->sweeps[i]);
        if (result != EXIT_DONE) {
            console_say("%s", error_message());
            return result;
        }
        if (!options->json)
            hits_print_table(report, &report->sweeps[i]);
    }
    if (options->json && hits_print_json(report) != STATUS_OK)
        return CONSOLE_FAIL("%s", error_message());
    return options->svg ? write_svg(options, report) : EXIT_DONE;
}

static int run(HitsOptions *options, const char **paths) {
    HitReport report = {0};
    if (parse_sizes(options->slots ? options->slots : DEFAULT_SLOTS, options) != STATUS_OK ||
        parse_rules(options->policies, &report) != STATUS_OK)
        return CONSOLE_USAGE("%s", error_message());
    while (paths[report.sweep_count])
        report.sweep_count++;
    if (report.sweep_count == 0)
        return CONSOLE_USAGE("name at least one trace; --help says more");
    report.sweeps = calloc(report.sweep_count, sizeof *report.sweeps);
    int status = report.sweeps ? run_sweeps(options, &report, paths) : CONSOLE_FAIL("out of memory");
    free(report.sweeps);
    return status;
}

int bench_hits(int argc, char **argv) {
    HitsOptions options = {.policies = "lfu,lru,lfu-plain,belady", .chunk = 1};
    /* The command's own name leaves room for the NULL that ends them. */
    Operands paths = {calloc((size_t)argc, sizeof *paths.list), (size_t)argc - 1};
    int status = paths.list
                     ? parse_command(argc, argv, (Command){usage, flags, &options, &options.help, paths})
                     : CONSOLE_FAIL("out of memory");
    if (status == EXIT_DONE && !options.help)
        status = run(&options, paths.list);
    free(paths.list);
    return status;
}
