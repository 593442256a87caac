/* offload-bench gpu: each GPU kernel's speed, beside the bandwidth of the card's memory. */
#include <string.h>

#include "bench/command_line.h"
#include "io/base/machine.h"
#include "kernels/cpu/cpu.h"
#include "kernels/self_test/fast_paths.h"
#include "kernels/self_test/timing.h"

#define SECONDS_FOR_EACH_KERNEL 2.0

/* A K type's block. */
enum { COLUMN_STEP = 256, MAX_SIDE = 1 << 16, MAX_TOKENS = 1 << 13, MAX_CONTEXT = 1 << 20 };

typedef struct {
    const char *kernel;
    uint32_t number, rows, columns, tokens, context;
    uint64_t ring_bytes;
    bool plain, json, help;
} GpuFlags;

static const Flag flags[] = {
    {"--gpu", "N", flag_count, offsetof(GpuFlags, number), "which one (0)"},
    {"--kernel", "NAME", flag_text, offsetof(GpuFlags, kernel),
     "a weight type such as Q4_K, or attention (all)"},
    {"--rows", "N", flag_count, offsetof(GpuFlags, rows), "of the weights (14336)"},
    {"--columns", "N", flag_count, offsetof(GpuFlags, columns), "of the weights, a multiple of 256 (4096)"},
    {"--tokens", "N", flag_count, offsetof(GpuFlags, tokens), "(1, 4 and 512)"},
    {"-c, --context", "N", flag_count, offsetof(GpuFlags, context), "for attention (16384)"},
    {"--ring", "SIZE", flag_size, offsetof(GpuFlags, ring_bytes), "VRAM that the data rotates through (1G)"},
    {"--plain", NULL, flag_switch, offsetof(GpuFlags, plain),
     "time the plain prefill kernels, not the fast ones"},
    {"--json", NULL, flag_switch, offsetof(GpuFlags, json), "print JSON"},
    {"-h, --help", NULL, flag_switch, offsetof(GpuFlags, help), "this text"},
    {0},
};

static const char usage[] =
    "Usage: offload-bench gpu [FLAG]...\n\n"
    "Checks each GPU kernel against the CPU, then times it on data that comes from VRAM.";

typedef struct {
    const GpuFlags *flags;
    GpuTimer timer;
    Device *cpu;
    double limit;    /* bytes a second */
    json_t *results; /* NULL to print them as they come */
} GpuReport;

static bool is_wanted(const GpuFlags *own, const char *kernel) {
    return !own->kernel || strcmp(own->kernel, kernel) == 0;
}

static Status report_rates(const GpuReport *report, const char *kernel, uint32_t tokens, Rates rates) {
    if (!report->results) {
        printf("  %-10s %6u %8.1f %8.2f %11.0f%%\n", kernel, tokens, rates.bytes_per_second / 1e9,
               rates.operations_per_second / 1e12, 100 * rates.bytes_per_second / report->limit);
        return STATUS_OK;
    }
    json_t *result = json_pack("{ss ss sI sf sf sf}", "gpu", report->timer.gpu->card.model, "kernel", kernel,
                               "tokens", (json_int_t)tokens, "bytes_s", rates.bytes_per_second,
                               "operations_s", rates.operations_per_second, "bytes_s_limit", report->limit);
    return json_array_append_new(report->results, result) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
}

/* If a fast path has a kernel for this many tokens, that is the one that is checked, and it is left on. */
static Status check_kernel(const GpuReport *report, const KernelCheck *check, uint32_t tokens) {
    DevicePair devices = {report->cpu, report->timer.gpu};
    Difference difference;
    FastPath path;
    if (!report->flags->plain && fast_path_replaces(devices.gpu, check, tokens, &path)) {
        devices.gpu->fast_paths[path] = true;
        TRY(fast_path_check(devices, path, check, &difference));
    } else {
        TRY(check_run(devices, check, &difference));
    }
    if (difference.text[0] != '\0')
        return FAIL(STATUS_INVALID, "the GPU gets %s wrong for %s: %s", check_kind_name(check->kind),
                    check_shape_text(check).text, difference.text);
    return STATUS_OK;
}

static Status report_kernels(GpuReport *report, uint32_t tokens) {
    const GpuFlags *own = report->flags;
    Rates rates;
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        if (!is_wanted(own, type_traits(type)->name))
            continue;
        ProductCase product = {.weights = sample_shape(type, own->rows, own->columns), .tokens = tokens};
        CheckKind kind = tokens <= GPU_MOST_GEMV_TOKENS ? CHECK_GEMV : CHECK_GEMM;
        TRY(check_kernel(report, &(KernelCheck){kind, .product = product}, tokens));
        TRY(gpu_time_products(&report->timer, &product, 1, &rates));
        TRY(report_rates(report, type_traits(type)->name, tokens, rates));
    }
    if (!is_wanted(own, "attention"))
        return STATUS_OK;
    AttentionCase attention = gpu_timed_attention(own->context, min_u64(tokens, own->context));
    TRY(check_kernel(report, &(KernelCheck){CHECK_ATTENTION, .attention = attention}, attention.tokens));
    TRY(gpu_time_attention(&report->timer, &attention, &rates));
    return report_rates(report, "attention", attention.tokens, rates);
}

static Status report_all(GpuReport *report) {
    static const uint32_t TOKENS[] = {1, 4, 512};
    const GpuFlags *own = report->flags;
    report->timer = (GpuTimer){.ring_bytes = own->ring_bytes, .seconds = SECONDS_FOR_EACH_KERNEL};
    TRY(gpu_open(own->number, &report->timer.gpu));
    TRY(cpu_device_create(&(CpuOptions){cpu_level_best(), machine_default_threads(), own->columns},
                          &report->cpu));
    TRY(gpu_time_memory(&report->timer, &report->limit));
    if (!report->results)
        printf("%s: VRAM %.1f GB/s; weights %u x %u, context %u\n  %-10s %6s %8s %8s %12s\n",
               report->timer.gpu->card.model, report->limit / 1e9, own->rows, own->columns, own->context,
               "kernel", "tokens", "GB/s", "TOP/s", "of bandwidth");
    for (size_t i = 0; i < (own->tokens ? 1 : COUNT_OF(TOKENS)); i++)
        TRY(report_kernels(report, own->tokens ? own->tokens : TOKENS[i]));
    return STATUS_OK;
}

static int check_flags(const GpuFlags *own) {
    WeightType type;
    if (!is_wanted(own, "attention") && !type_from_name(own->kernel, &type))
        return CONSOLE_USAGE("there is no kernel '%s'", own->kernel);
    if (own->rows < 1 || own->rows > MAX_SIDE || own->columns < 1 || own->columns > MAX_SIDE ||
        own->columns % COLUMN_STEP)
        return CONSOLE_USAGE("--rows and --columns are from 1 to %d, and --columns is a multiple of %d",
                             MAX_SIDE, COLUMN_STEP);
    if (own->tokens > MAX_TOKENS || own->context < 1 || own->context > MAX_CONTEXT)
        return CONSOLE_USAGE("--tokens is at most %d, and --context from 1 to %d", MAX_TOKENS, MAX_CONTEXT);
    return EXIT_DONE;
}

int bench_gpu(int argc, char **argv) {
    GpuFlags own = {.rows = 14336, .columns = 4096, .context = 16384, .ring_bytes = GIB};
    int status = parse_command(argc, argv, (Command){usage, flags, &own, &own.help, NO_OPERANDS});
    if (status != EXIT_DONE || own.help || (status = check_flags(&own)) != EXIT_DONE)
        return status;
    GpuReport report = {&own, .results = own.json ? json_array() : NULL};
    if (report_all(&report) != STATUS_OK)
        status = CONSOLE_FAIL("%s", error_message());
    else if (own.json)
        status = output_json(json_incref(report.results));
    json_decref(report.results);
    if (report.cpu)
        report.cpu->ops->destroy(report.cpu);
    if (report.timer.gpu)
        report.timer.gpu->device.ops->destroy(&report.timer.gpu->device);
    return status;
}
