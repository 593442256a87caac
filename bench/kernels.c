/* offload-bench kernels: each kernel's speed at each CPU level, beside what the machine can do. */
#include <getopt.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bench/commands.h"
#include "bench/kernels_timing.h"
#include "io/basics.h"
#include "io/machine.h"

static const char USAGE[] =
    "Usage: offload-bench kernels [OPTION]...\n"
    "Checks each CPU kernel against the reference, then times it on data that comes from RAM.\n"
    "\n"
    "  --cpu-level NAME    reference, avx2, avx512 or neon (default: each vector level that runs here)\n"
    "  --kernel NAME       a weight type such as Q4_K, or attention (default: all)\n"
    "  --rows N            of the weights (default 2048)\n"
    "  --columns N         of the weights (default 2048)\n"
    "  --tokens N          (default: 1, 32 and 512)\n"
    "  -c, --context N     for attention (default: 512 and 8192)\n"
    "  -t, --threads N     (default: the physical cores)\n"
    "  --milliseconds N    to spend on each figure; the fastest call counts (default 100)\n"
    "  --json\n";

/* Several times a last-level cache. */
#define RING_BYTES (256 * MIB)

typedef struct {
    CpuLevel level;     /* CPU_LEVEL_COUNT for all */
    const char *kernel; /* NULL for all */
    uint32_t rows, columns, tokens, context, threads, milliseconds;
    bool json, help;
} Options;

static Status parse_count(const char *flag, const char *text, unsigned long most, uint32_t *count) {
    char *end;
    unsigned long value = strtoul(text, &end, 10);
    if (*end || value < 1 || value > most)
        return FAIL(STATUS_INVALID, "%s takes a number from 1 to %lu, not '%s'", flag, most, text);
    *count = (uint32_t)value;
    return STATUS_OK;
}

static Status parse_level(const char *name, CpuLevel *level) {
    for (*level = 0; *level < CPU_LEVEL_COUNT; (*level)++)
        if (strcmp(name, cpu_level_name(*level)) == 0)
            return STATUS_OK;
    return FAIL(STATUS_INVALID, "there is no CPU level '%s'", name);
}

static bool is_wanted(const Options *options, const char *kernel) {
    return !options->kernel || strcmp(options->kernel, kernel) == 0;
}

static Status check_kernels(const Options *options) {
    WeightType type;
    if (!is_wanted(options, "attention") && !type_from_name(options->kernel, &type))
        return FAIL(STATUS_INVALID, "there is no kernel '%s'", options->kernel);
    for (type = 0; type < TYPE_COUNT; type++) {
        const TypeTraits *traits = type_traits(type);
        if (is_wanted(options, traits->name) && options->columns % traits->block_values)
            return FAIL(STATUS_INVALID, "%s needs --columns to be a multiple of %u", traits->name,
                        traits->block_values);
    }
    return STATUS_OK;
}

static Status parse_options(int argc, char **argv, Options *options) {
    static const struct option NAMES[] = {
        {"cpu-level", required_argument, NULL, 'l'},
        {"kernel", required_argument, NULL, 'k'},
        {"rows", required_argument, NULL, 'r'},
        {"columns", required_argument, NULL, 'w'},
        {"tokens", required_argument, NULL, 'n'},
        {"context", required_argument, NULL, 'c'},
        {"threads", required_argument, NULL, 't'},
        {"milliseconds", required_argument, NULL, 'm'},
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, ":c:t:h", NAMES, NULL)) != -1;) {
        switch (option) {
        case 'l': TRY(parse_level(optarg, &options->level)); break;
        case 'k': options->kernel = optarg; break;
        case 'r': TRY(parse_count("--rows", optarg, 1 << 20, &options->rows)); break;
        case 'w': TRY(parse_count("--columns", optarg, 1 << 16, &options->columns)); break;
        case 'n': TRY(parse_count("--tokens", optarg, 1 << 13, &options->tokens)); break;
        case 'c': TRY(parse_count("--context", optarg, 1 << 14, &options->context)); break;
        case 't': TRY(parse_count("--threads", optarg, 1 << 10, &options->threads)); break;
        case 'm': TRY(parse_count("--milliseconds", optarg, 60000, &options->milliseconds)); break;
        case 'j': options->json = true; break;
        case 'h': options->help = true; return STATUS_OK;
        case ':': return FAIL(STATUS_INVALID, "%s needs a value", argv[optind - 1]);
        default: return FAIL(STATUS_INVALID, "there is no option '%s'", argv[optind - 1]);
        }
    }
    if (optind < argc)
        return FAIL(STATUS_INVALID, "unexpected argument '%s'", argv[optind]);
    return check_kernels(options);
}

/* One level's figures. They are printed as they come, or gathered for JSON. */
typedef struct {
    const Options *options;
    const TimingSetup *setup;
    MachineLimits limits;
    json_t *results;
} Report;

static Status report_rates(const Report *report, const char *kernel, const char *shape, uint32_t tokens,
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

static Status report_products(const Report *report, uint32_t tokens) {
    const Options *options = report->options;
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

static Status report_attention(const Report *report, uint32_t context, uint32_t tokens) {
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

static Status report_level(const Options *options, const TimingSetup *setup, json_t *results) {
    static const uint32_t TOKENS[] = {1, 32, 512}, CONTEXTS[] = {512, 8192};
    Report report = {options, setup, .results = results};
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

static bool is_timed(const Options *options, CpuLevel level) {
    if (options->level != CPU_LEVEL_COUNT)
        return level == options->level;
    return cpu_level_available(level) && (level != CPU_REFERENCE || cpu_level_best() == CPU_REFERENCE);
}

static Status run(const Options *options) {
    if (options->level != CPU_LEVEL_COUNT && !cpu_level_available(options->level))
        return FAIL(STATUS_UNSUPPORTED, "this processor cannot run the CPU level %s: its best is %s",
                    cpu_level_name(options->level), cpu_level_name(cpu_level_best()));
    TimingSetup setup = {0, options->threads, options->milliseconds / 1e3, aligned_alloc(2 * MIB, RING_BYTES),
                         RING_BYTES};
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
    Options options = {CPU_LEVEL_COUNT, .rows = 2048, .columns = 2048, .threads = machine_default_threads(),
                       .milliseconds = 100};
    if (parse_options(argc, argv, &options) != STATUS_OK) {
        fprintf(stderr, "offload-bench kernels: %s; see --help\n", error_message());
        return EXIT_USAGE;
    }
    if (options.help) {
        fputs(USAGE, stdout);
        return EXIT_DONE;
    }
    if (run(&options) != STATUS_OK) {
        fprintf(stderr, "offload-bench kernels: %s\n", error_message());
        return EXIT_FAILED;
    }
    return EXIT_DONE;
}
