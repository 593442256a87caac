/* The command line of `offload-bench hits`. */
#include "bench/hits/hits.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/command_line.h"
#include "io/base/basics.h"
#include "runtime/programs/common/output_file.h"

static const char usage[] =
    "Usage: offload-bench hits TRACE... [FLAG]...\n\n"
    "Shows how often the expert cache would hit, at each size and under each eviction policy.\n"
    "A trace comes from --trace-out, and may be compressed with zstd. No model is needed.\n\n"
    "The policies are " POLICY_NAMES ".\n"
    "A path such as ./mine.so loads your own. NAME:layer gives each layer a cache of its own.";

#define DEFAULT_SLOTS "5%,10%,25%,50%"
#define DEFAULT_POLICIES "lfu,lru,lfu-plain,belady"
/* In GB/s. It stands for an ordinary NVMe disk. */
#define DEFAULT_DISK_SPEED 2

typedef struct {
    const char *slots, *vram, *policies, *svg, *caption;
    uint64_t expert_bytes;
    FlagNumber prefer_cached, disk_speed, resident_speed;
    uint32_t chunk;
    ChartKind chart;
    bool prefetch, per_layer, json, help;
} HitsOptions;

#define AT(member) offsetof(HitsOptions, member)

static const Flag flags[] = {
    {"--slots", "SIZE[,...]", flag_text, AT(slots), "cache sizes, as in 600, 10% or 2G (" DEFAULT_SLOTS ")"},
    {"--vram", "SIZE", flag_text, AT(vram), "add a tier of this size above each of them"},
    {"--policy", "NAME[,...]", flag_text, AT(policies), "the policies to compare (" DEFAULT_POLICIES ")"},
    {"-b, --chunk", "N", flag_positive, AT(chunk), "replay prompts N tokens at a time, as prefill does (1)"},
    {"--prefetch", NULL, flag_switch, AT(prefetch), "also simulate reading the trace's guesses ahead"},
    {"--prefer-cached", "X", flag_number, AT(prefer_cached),
     "also simulate routing that prefers cached experts, from 0 to 1"},
    {"--expert-size", "SIZE", flag_size, AT(expert_bytes), "the bytes of one expert (as the trace says)"},
    {"--disk-speed", "GB/S", flag_number, AT(disk_speed), "for the forecast (2)"},
    {"--resident-speed", "TOK/S", flag_number, AT(resident_speed),
     "for the forecast: the speed with every expert in memory (no limit)"},
    {"--per-layer", NULL, flag_switch, AT(per_layer), "also give each layer's hit rate"},
    {"--json", NULL, flag_switch, AT(json), "print a list of objects instead of the table"},
    {"--svg", "FILE", flag_text, AT(svg), "also draw a chart"},
    {"--chart", "sizes|layers|time|popularity", flag_choice, AT(chart), "what the chart shows (sizes)"},
    {"--caption", "TEXT", flag_text, AT(caption), "a line of small print under the chart"},
    {"-h, --help", NULL, flag_switch, AT(help), "this text"},
    {0},
};

/* A size as the user gave it. It becomes a number of slots once the trace's shape is known. */
typedef struct {
    const char *flag;
    char text[32];
    enum { IN_SLOTS, IN_PERCENT, IN_BYTES } unit;
    double amount;
} CacheSize;

typedef struct {
    HitsOptions options;
    CacheSize sizes[MOST_SIZES];
    size_t size_count;
    CacheSize vram;
    NamedPolicy policies[MOST_POLICIES + 1]; /* the last is for an lru that was not asked for */
    size_t policy_count;
    HitReport report;
} HitsRun;

static bool parse_amount(CacheSize *size) {
    char *end;
    size->amount = strtod(size->text, &end);
    if (!(size->amount > 0) || end != size->text + strspn(size->text, "0123456789."))
        return false;
    if (*end == '\0') {
        size->unit = IN_SLOTS;
        return size->amount == floor(size->amount);
    }
    if (strcmp(end, "%") == 0) {
        size->unit = IN_PERCENT;
        return size->amount <= 100;
    }
    uint64_t bytes;
    if (flag_size(NULL, size->text, &bytes) != NULL)
        return false;
    size->unit = IN_BYTES;
    size->amount = (double)bytes;
    return true;
}

static Status parse_size(const char *flag, const char *text, size_t length, CacheSize *size) {
    size->flag = flag;
    snprintf(size->text, sizeof size->text, "%.*s", (int)length, text);
    if (length < sizeof size->text && parse_amount(size))
        return STATUS_OK;
    return FAIL(
        STATUS_INVALID,
        "%s: '%.*s' is neither a count such as 600, a size such as 2G, nor a share above 0 and up to 100%%",
        flag, (int)length, text);
}

static Status add_size(HitsRun *run, const char *text, size_t length) {
    if (run->size_count == MOST_SIZES)
        return FAIL(STATUS_INVALID, "--slots takes at most %d sizes", MOST_SIZES);
    TRY(parse_size("--slots", text, length, &run->sizes[run->size_count]));
    run->size_count++;
    return STATUS_OK;
}

/* Returns the plain variant of the policy with this name, or NULL. */
static const PolicyVariant *find_variant(const HitReport *report, const char *name, size_t length) {
    for (size_t i = 0; i < report->variant_count; i++) {
        const char *label = report->variants[i].label;
        if (strncmp(label, name, length) == 0 && label[length] == '\0')
            return &report->variants[i];
    }
    return NULL;
}

static void add_variant(HitReport *report, const NamedPolicy *policy, bool prefetch, double prefer_cached) {
    PolicyVariant variant = {.policy = policy, .prefetch = prefetch, .prefer_cached = prefer_cached};
    snprintf(variant.label, sizeof variant.label, "%s%s%s", policy->name, prefetch ? "+prefetch" : "",
             prefer_cached > 0 ? "+prefer" : "");
    report->variants[report->variant_count++] = variant;
}

static Status add_plain_policy(HitsRun *run, const char *name, size_t length) {
    NamedPolicy *policy = &run->policies[run->policy_count];
    run->policy_count++;
    TRY(named_policy_find(name, length, policy));
    add_variant(&run->report, policy, false, 0);
    return STATUS_OK;
}

static Status add_policy(HitsRun *run, const char *name, size_t length) {
    HitReport *report = &run->report;
    if (find_variant(report, name, length))
        return STATUS_OK;
    if (run->policy_count == MOST_POLICIES)
        return FAIL(STATUS_INVALID, "--policy takes at most %d policies", MOST_POLICIES);
    TRY(add_plain_policy(run, name, length));
    /* Belady's rule needs a future that is fixed, and is the bound for caches that read only on demand. */
    const NamedPolicy *policy = &run->policies[run->policy_count - 1];
    if ((report->prefetch || report->prefer_cached) && policy->method != EVICT_BY_FUTURE)
        add_variant(report, policy, report->prefetch, run->options.prefer_cached.value);
    return STATUS_OK;
}

/* Calls `add` for each item of a list that is joined by commas. */
static Status parse_list(HitsRun *run, const char *list, Status (*add)(HitsRun *, const char *, size_t)) {
    for (;;) {
        list += strspn(list, " ");
        size_t length = strcspn(list, ",");
        TRY(add(run, list, length));
        if (list[length] == '\0')
            return STATUS_OK;
        list += length + 1;
    }
}

/* Turns the options into sizes and variants. A mistake in them is STATUS_INVALID. */
static Status prepare(HitsRun *run) {
    const HitsOptions *options = &run->options;
    if (options->prefer_cached.value < 0 || options->prefer_cached.value > 1)
        return FAIL(STATUS_INVALID, "--prefer-cached takes a number from 0 to 1");
    if (options->disk_speed.value <= 0 ||
        (options->resident_speed.given && options->resident_speed.value <= 0))
        return FAIL(STATUS_INVALID, "--disk-speed and --resident-speed take a number above 0");
    if (options->chart != CHART_SIZES && !options->svg)
        return FAIL(STATUS_INVALID, "--chart goes with --svg FILE");
    HitReport *report = &run->report;
    report->prefetch = options->prefetch;
    report->prefer_cached = options->prefer_cached.value > 0;
    report->per_layer = options->per_layer;
    report->chunk = options->chunk;
    report->disk_bytes_per_second = options->disk_speed.value * 1e9;
    report->compute_seconds = options->resident_speed.given ? 1 / options->resident_speed.value : 0;

    TRY(parse_list(run, options->slots ? options->slots : DEFAULT_SLOTS, add_size));
    if (options->vram)
        TRY(parse_size("--vram", options->vram, strlen(options->vram), &run->vram));
    TRY(parse_list(run, options->policies, add_policy));
    report->shown_count = report->variant_count;
    report->belady = find_variant(report, "belady", strlen("belady"));
    if (!report->belady)
        return STATUS_OK;
    if (!find_variant(report, "lru", strlen("lru")))
        TRY(add_plain_policy(run, "lru", strlen("lru")));
    report->lru = find_variant(report, "lru", strlen("lru"));
    return STATUS_OK;
}

/* Converts a size to slots, of which there are never more than experts. With `strict`, a size that cannot
 * hold one layer's experts is refused. Otherwise it is raised until it can. */
static Status count_slots(const Sweep *sweep, const CacheSize *size, bool strict, uint32_t *slots) {
    const TraceHeader *header = &sweep->header;
    uint32_t all = header->layers * header->experts;
    double amount = size->amount;
    if (size->unit == IN_PERCENT) {
        /* The small addend keeps a product that is whole on paper from rounding down. */
        amount = amount * all / 100 + 1e-7;
    } else if (size->unit == IN_BYTES) {
        if (!sweep->expert_bytes)
            return FAIL(STATUS_INVALID,
                        "%s %s: %s does not say how large its experts are; give --expert-size", size->flag,
                        size->text, sweep->path);
        uint64_t one_of_each_layer = 0;
        for (uint32_t layer = 0; layer < header->layers; layer++)
            one_of_each_layer += sweep->expert_bytes[layer];
        amount = amount * header->layers / (double)one_of_each_layer;
    }
    *slots = (uint32_t)fmin(amount, all);
    if (*slots < header->top_k && strict)
        return FAIL(
            STATUS_INVALID,
            "%s %s cannot hold the %u experts that a layer of %s uses at once; give from %u to %u slots",
            size->flag, size->text, header->top_k, sweep->path, header->top_k, all);
    *slots = max_u64(*slots, header->top_k);
    return STATUS_OK;
}

static int compare_slots(const void *first, const void *second) {
    /* Counts of slots are far below 2^31, so their difference cannot overflow. */
    return (int)*(const uint32_t *)first - (int)*(const uint32_t *)second;
}

/* Gives the sweep empty counts for every variant, at each distinct size in ascending order. */
static Status create_counts(const HitsRun *run, Sweep *sweep) {
    uint32_t vram_slots = 0;
    if (run->options.vram)
        TRY(count_slots(sweep, &run->vram, true, &vram_slots));
    uint32_t slots[MOST_SIZES];
    for (size_t i = 0; i < run->size_count; i++)
        TRY(count_slots(sweep, &run->sizes[i], run->options.slots != NULL, &slots[i]));
    qsort(slots, run->size_count, sizeof *slots, compare_slots);
    sweep->size_count = 1;
    for (size_t i = 1; i < run->size_count; i++)
        if (slots[i] != slots[sweep->size_count - 1])
            slots[sweep->size_count++] = slots[i];

    size_t layers = sweep->header.layers;
    size_t count = run->report.variant_count * sweep->size_count;
    assert(count > 0);
    sweep->counts = calloc(count, sizeof *sweep->counts);
    sweep->layer_counts = calloc(count * layers, sizeof *sweep->layer_counts);
    sweep->popularity = calloc(layers * sweep->header.experts, sizeof *sweep->popularity);
    if (!sweep->counts || !sweep->layer_counts || !sweep->popularity)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < count; i++)
        sweep->counts[i] = (HitCounts){.slots = slots[i % sweep->size_count],
                                       .vram_slots = vram_slots,
                                       .layers = sweep->layer_counts + i * layers,
                                       .period_tokens = 1};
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

static Status find_expert_bytes(const HitsOptions *options, const TraceReader *reader, Sweep *sweep) {
    if (options->expert_bytes == 0 && trace_expert_bytes(reader, 0) == 0) {
        if (options->disk_speed.given || options->resident_speed.given)
            return FAIL(STATUS_INVALID,
                        "a forecast needs the experts' size, which %s lacks; give --expert-size",
                        sweep->path);
        return STATUS_OK;
    }
    sweep->expert_bytes = calloc(sweep->header.layers, sizeof *sweep->expert_bytes);
    if (!sweep->expert_bytes)
        return FAIL_NO_MEMORY();
    for (uint32_t layer = 0; layer < sweep->header.layers; layer++)
        sweep->expert_bytes[layer] =
            options->expert_bytes ? options->expert_bytes : trace_expert_bytes(reader, layer);
    return STATUS_OK;
}

/* Says why options could not be applied, and returns the exit status. */
static int refuse(Status status) {
    return status == STATUS_INVALID ? CONSOLE_USAGE("%s", error_message())
                                    : CONSOLE_FAIL("%s", error_message());
}

static int run_sweep(const HitsRun *run, Sweep *sweep) {
    TraceReader *reader;
    if (trace_open(sweep->path, &reader) != STATUS_OK)
        return CONSOLE_FAIL("%s", error_message());
    sweep->header = *trace_header(reader);
    name_sweep(sweep);
    Status status = find_expert_bytes(&run->options, reader, sweep);
    if (status == STATUS_OK)
        status = create_counts(run, sweep);
    int result = EXIT_DONE;
    if (status != STATUS_OK)
        result = refuse(status);
    else if (hits_replay(&run->report, reader, sweep) != STATUS_OK)
        result = CONSOLE_FAIL("%s", error_message());
    trace_close(reader);
    return result;
}

static int write_svg(const HitsOptions *options, const HitReport *report) {
    Output output;
    fflush(stdout);
    int status = output_open(options->svg, &output);
    for (size_t i = 0; status == EXIT_DONE && i < report->sweep_count; i++)
        status = output_protect(&output, report->sweeps[i].path, "one of the traces");
    if (status == EXIT_DONE)
        status = output_start(&output);
    if (status == EXIT_DONE &&
        hits_draw_svg(report, options->chart, options->caption, output.stream) != STATUS_OK)
        status = CONSOLE_FAIL("%s", error_message());
    return output_close(&output) == EXIT_DONE ? status : EXIT_FAILED;
}

static int run_sweeps(HitsRun *run, const char **paths) {
    const HitsOptions *options = &run->options;
    HitReport *report = &run->report;
    Status status = prepare(run);
    if (status != STATUS_OK)
        return refuse(status);
    size_t count = 0;
    while (paths[count])
        count++;
    if (count == 0)
        return CONSOLE_USAGE("name at least one trace; --help says more");
    report->sweeps = calloc(count, sizeof *report->sweeps);
    if (!report->sweeps)
        return CONSOLE_FAIL("out of memory");
    report->sweep_count = count;
    if (report->prefer_cached)
        console_say(
            "--prefer-cached is a simulation on recorded scores: it leaves out how other experts would "
            "change later layers, the text and its quality");

    for (size_t i = 0; i < count; i++) {
        report->sweeps[i].path = paths[i];
        int result = run_sweep(run, &report->sweeps[i]);
        if (result != EXIT_DONE)
            return result;
        if (!options->json)
            hits_print_table(report, &report->sweeps[i]);
    }
    if (options->json && hits_print_json(report) != STATUS_OK)
        return CONSOLE_FAIL("%s", error_message());
    return options->svg ? write_svg(options, report) : EXIT_DONE;
}

static void release(HitsRun *run) {
    for (size_t i = 0; i < run->report.sweep_count; i++) {
        Sweep *sweep = &run->report.sweeps[i];
        free(sweep->expert_bytes);
        free(sweep->popularity);
        free(sweep->counts);
        free(sweep->layer_counts);
    }
    free(run->report.sweeps);
    for (size_t i = 0; i < run->policy_count; i++)
        named_policy_release(&run->policies[i]);
}

int bench_hits(int argc, char **argv) {
    HitsRun run = {
        .options = {.policies = DEFAULT_POLICIES, .chunk = 1, .disk_speed.value = DEFAULT_DISK_SPEED}};
    /* argc counts the command's own name, which leaves room for the NULL that ends the paths. */
    const char **paths = calloc((size_t)argc, sizeof *paths);
    if (!paths)
        return CONSOLE_FAIL("out of memory");
    Command command = {.usage = usage,
                       .flags = flags,
                       .values = &run.options,
                       .help = &run.options.help,
                       .operands = {paths, (size_t)argc - 1}};
    int status = parse_command(argc, argv, command);
    if (status == EXIT_DONE && !run.options.help)
        status = run_sweeps(&run, paths);
    release(&run);
    free(paths);
    return status;
}
