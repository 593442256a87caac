/* offload-bench kernels: each kernel's speed at each CPU level, beside what the machine can do. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bench/command_line.h"
#include "bench/kernels_timing.h"
#include "io/base/basics.h"
#include "io/base/machine.h"

static const char usage[] =
    "Usage: offload-bench kernels [FLAG]...\n\n"
    "Checks each CPU kernel against the reference, then times it on data that comes from RAM.";

/* The timed data fills this much, which is several times a last-level cache, so that it comes from RAM. */
#define RING_BYTES (256 * MIB)

typedef struct {
    CpuLevel level;     /* CPU_LEVEL_COUNT for all */
    const char *kernel; /* NULL for all */
    uint32_t rows, columns, threads, milliseconds;
    uint32_t tokens, context; /* 0 for several */
    bool decoded, json, help;
} KernelOptions;

static const char *flag_level(const Flag *flag, const char *name, void *to) {
    return cpu_level_from_name(name, to) ? NULL : flag->value;
}

static const Flag flags[] = {
    {"--cpu-level", "reference|avx2|avx512|neon", flag_level, offsetof(KernelOptions, level),
     "the instruction set (each vector level that runs here)"},
    {"--kernel", "NAME", flag_text, offsetof(KernelOptions, kernel),
     "a weight type such as Q4_K, or attention (all)"},
    {"--rows", "N", flag_positive, offsetof(KernelOptions, rows), "rows of the weight matrix (2048)"},
    {"--columns", "N", flag_positive, offsetof(KernelOptions, columns),
     "columns of the weight matrix (2048)"},
    {"--tokens", "N", flag_positive, offsetof(KernelOptions, tokens), "tokens in a call (1, 32 and 512)"},
    {"--decoded", NULL, flag_switch, offsetof(KernelOptions, decoded),
     "time the kernels for decoded and drafted tokens; by default, --tokens chooses the kernels"},
    {"-c, --context", "N", flag_positive, offsetof(KernelOptions, context),
     "the context length for attention (512 and 8192)"},
    {"-t, --threads", "N", flag_positive, offsetof(KernelOptions, threads), "threads (the physical cores)"},
    {"--milliseconds", "N", flag_positive, offsetof(KernelOptions, milliseconds),
     "time to spend on each figure; the fastest call counts (100)"},
    {"--json", NULL, flag_switch, offsetof(KernelOptions, json), "print JSON"},
    {"-h, --help", NULL, flag_switch, offsetof(KernelOptions, help), "this text"},
    {0},
};

static bool is_wanted(const KernelOptions *options, const char *kernel) {
    return !options->kernel || strcmp(options->kernel, kernel) == 0;
}

static int check_options(const KernelOptions *options) {
    const struct {
        const char *flag;
        uint32_t value, most;
    } counts[] = {{"--rows", options->rows, 1 << 20},       {"--columns", options->columns, 1 << 16},
                  {"--tokens", options->tokens, 1 << 13},   {"--context", options->context, 1 << 14},
                  {"--threads", options->threads, 1 << 10}, {"--milliseconds", options->milliseconds, 60000}};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (counts[i].value > counts[i].most)
            return CONSOLE_USAGE("%s is at most %u", counts[i].flag, counts[i].most);
    WeightType type;
    if (!is_wanted(options, "attention") && !type_from_name(options->kernel, &type))
        return CONSOLE_USAGE("there is no kernel '%s'", options->kernel);
    for (type = 0; type < TYPE_COUNT; type++) {
        const TypeTraits *traits = type_traits(type);
        if (is_wanted(options, traits->name) && options->columns % traits->block_values)
            return CONSOLE_USAGE("%s needs --columns to be a multiple of %u", traits->name,
                                 traits->block_values);
    }
    return EXIT_DONE;
}

/* One level's figures. They are printed as they come, or gathered for JSON. */
typedef struct {
    const KernelOptions *options;
    const TimingSetup *setup;
    MachineLimits limits;
    json_t *results;
} KernelReport;

static Status report_rates(const KernelReport *report, const char *kernel, const char *shape, uint32_t tokens,
                           Rates rates, double operations_limit) {
    if (report->options->json) {
        json_t *result =
            json_pack("{ss ss ss sI sI sf sf sf sf}", "cpu_level", cpu_level_name(report->setup->level),
                      "kernel", kernel, "shape", shape, "tokens", (json_int_t)tokens, "threads",
                      (json_int_t)report->setup->threads, "bytes_s", rates.bytes_per_second, "operations_s",
                      rates.operations_per_second, "bytes_s_limit", report->limits.ram_bytes_per_second,
                      "operations_s_limit", operations_limit);
        return json_array_append_new(report->results, result) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
    }
    printf("  %-10s %-13s %6u %7.1f %8.1f", kernel, shape, tokens, rates.bytes_per_second / 1e9,
           rates.operations_per_second / 1e9);
    if (operations_limit > 0)
        printf(" %6.0f%% %9.0f%%", 100 * rates.bytes_per_second / report->limits.ram_bytes_per_second,
               100 * rates.operations_per_second / operations_limit);
    putchar('\n');
    return STATUS_OK;
}

static Status report_products(const KernelReport *report, uint32_t tokens) {
    const KernelOptions *options = report->options;
    char shape[32];
    snprintf(shape, sizeof shape, "%ux%u", options->rows, options->columns);
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        const TypeTraits *traits = type_traits(type);
        if (!is_wanted(options, traits->name))
            continue;
        Rates rates;
        TRY(time_product(report->setup, type, options->rows, options->columns, tokens, &rates));
        TRY(report_rates(report, traits->name, shape, tokens, rates,
                         traits->block_values == 1 ? report->limits.float_operations_per_second
                                                   : report->limits.integer_operations_per_second));
    }
    return STATUS_OK;
}

static Status report_attention(const KernelReport *report, uint32_t context, uint32_t tokens) {
    if (!is_wanted(report->options, "attention"))
        return STATUS_OK;
    char shape[32];
    snprintf(shape, sizeof shape, "context %u", context);
    tokens = min_u64(tokens, context);
    Rates rates;
    TRY(time_attention(report->setup, KV_F16, context, tokens, &rates));
    return report_rates(report, "attention", shape, tokens, rates,
                        report->limits.float_operations_per_second);
}

static Status report_level(const KernelOptions *options, const TimingSetup *setup, json_t *results) {
    static const uint32_t TOKENS[] = {1, 32, 512};
    static const uint32_t CONTEXTS[] = {512, 8192};
    KernelReport report = {.options = options, .setup = setup, .results = results};
    TRY(time_limits(setup, &report.limits));
    if (!options->json) {
        printf("%s, -t %u", cpu_level_name(setup->level), setup->threads);
        if (report.limits.ram_bytes_per_second > 0)
            printf(": RAM %.1f GB/s, float %.0f GOP/s, integer %.0f GOP/s",
                   report.limits.ram_bytes_per_second / 1e9, report.limits.float_operations_per_second / 1e9,
                   report.limits.integer_operations_per_second / 1e9);
        printf("\n  %-10s %-13s %6s %7s %8s %7s %10s\n", "kernel", "shape", "tokens", "GB/s", "GOP/s",
               "of RAM", "of compute");
    }
    for (size_t i = 0; i < (options->tokens ? 1 : COUNT_OF(TOKENS)); i++) {
        uint32_t tokens = options->tokens ? options->tokens : TOKENS[i];
        TRY(report_products(&report, tokens));
        for (size_t j = 0; j < (options->context ? 1 : COUNT_OF(CONTEXTS)); j++)
            TRY(report_attention(&report, options->context ? options->context : CONTEXTS[j], tokens));
    }
    return STATUS_OK;
}

/* Unless a level is named, the slow reference level is timed only where there is no other. */
static bool is_timed(const KernelOptions *options, CpuLevel level) {
    if (options->level != CPU_LEVEL_COUNT)
        return level == options->level;
    return cpu_level_available(level) && (level != CPU_REFERENCE || cpu_level_best() == CPU_REFERENCE);
}

static Status run(const KernelOptions *options) {
    if (options->level != CPU_LEVEL_COUNT && !cpu_level_available(options->level))
        return FAIL(STATUS_UNSUPPORTED, "this processor cannot run the CPU level %s: its best is %s",
                    cpu_level_name(options->level), cpu_level_name(cpu_level_best()));
    TimingSetup setup = {.threads = options->threads,
                         .row_kind = options->decoded ? ROWS_DECODED : ROWS_OF_ANY_KIND,
                         .seconds = options->milliseconds / 1e3,
                         .ring = aligned_alloc(2 * MIB, RING_BYTES),
                         .ring_bytes = RING_BYTES};
    json_t *results = json_array();
    Status status = setup.ring && results ? STATUS_OK : FAIL_NO_MEMORY();
    if (status == STATUS_OK) {
        madvise(setup.ring, RING_BYTES, MADV_HUGEPAGE);
        memset(setup.ring, 1, RING_BYTES);
    }
    for (; status == STATUS_OK && setup.level < CPU_LEVEL_COUNT; setup.level++)
        if (is_timed(options, setup.level))
            status = report_level(options, &setup, results);
    if (status == STATUS_OK && options->json) {
        json_dumpf(results, stdout, JSON_INDENT(1) | JSON_REAL_PRECISION(4));
        putchar('\n');
    }
    json_decref(results);
    free(setup.ring);
    return status;
}

int bench_kernels(int argc, char **argv) {
    KernelOptions options = {.level = CPU_LEVEL_COUNT,
                             .rows = 2048,
                             .columns = 2048,
                             .threads = machine_default_threads(),
                             .milliseconds = 100};
    Command command = {.usage = usage, .flags = flags, .values = &options, .help = &options.help};
    int status = parse_command(argc, argv, command);
    if (status != EXIT_DONE || options.help)
        return status;
    status = check_options(&options);
    if (status != EXIT_DONE)
        return status;
    return run(&options) == STATUS_OK ? EXIT_DONE : CONSOLE_FAIL("%s", error_message());
}
