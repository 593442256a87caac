/* offload-run --self-test: prints the library's report, as it is or for people to read. */
#include "io/base/basics.h"
#include "io/base/bytes.h"
#include "io/base/json.h"
#include "io/base/report.h"
#include "runtime/programs/run/run.h"

static const char *text_in(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

/* Returns 0 for a figure that is null or absent. */
static double number_in(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static void print_card(const json_t *report) {
    printf("offload %s, CPU level %s\n", text_in(report, "version"), text_in(report, "cpu_level"));
    printf("%s: compute capability %.1f, %.0f multiprocessors, %s\n", text_in(report, "gpu"),
           number_in(report, "capability") / 10, number_in(report, "processors"), text_in(report, "driver"));
    printf("%s of %s free%s\n", size_text((uint64_t)number_in(report, "free_vram_bytes")).text,
           size_text((uint64_t)number_in(report, "vram_bytes")).text,
           json_is_true(json_object_get(report, "unified_memory")) ? ", shared with the host" : "");
}

static void print_checks(const json_t *checks) {
    size_t passed = 0;
    size_t i;
    const json_t *check;
    putchar('\n');
    json_array_foreach(checks, i, check) {
        if (json_is_true(json_object_get(check, "passed")))
            passed++;
        else
            printf("FAILED: %s (%s): %s\n", text_in(check, "kernel"), text_in(check, "shape"),
                   text_in(check, "problem"));
    }
    printf("%zu of %zu checks against the CPU passed\n", passed, json_array_size(checks));
}

static void print_figure(double value, double unit) {
    if (value > 0)
        printf(" %9.2f", value / unit);
    else
        printf(" %9s", "-");
}

static void print_costs(const json_t *costs) {
    static const struct {
        const char *key, *label, *unit_name;
        double unit;
    } lines[] = {
        {"launch_s", "a launch, on the host", "us", 1e-6},
        {"shortest_kernel_s", "the shortest kernel", "us", 1e-6},
        {"sync_s", "launching it and waiting", "us", 1e-6},
        {"small_copy_s", "copying 4 KiB and waiting", "us", 1e-6},
        {"vram_bytes_s", "reading and writing VRAM", "GB/s", 1e9},
        {"to_gpu_bytes_s", "pinned RAM to VRAM", "GB/s", 1e9},
        {"from_gpu_bytes_s", "VRAM to pinned RAM", "GB/s", 1e9},
        {"unpinned_to_gpu_bytes_s", "other RAM to VRAM", "GB/s", 1e9},
        {"pin_bytes_s", "pinning RAM", "GB/s", 1e9},
    };
    putchar('\n');
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        printf("%-26s", lines[i].label);
        print_figure(number_in(costs, lines[i].key), lines[i].unit);
        printf(" %s\n", lines[i].unit_name);
    }
}

static void print_rates(const json_t *rates) {
    size_t i;
    const json_t *rate;
    printf("\n%-18s %6s %9s %9s %9s  shape (products run 8 at once)\n", "kernel", "tokens", "us", "GB/s",
           "TOP/s");
    json_array_foreach(rates, i, rate) {
        printf("%-18s %6.0f", text_in(rate, "kernel"), number_in(rate, "tokens"));
        print_figure(number_in(rate, "seconds"), 1e-6);
        print_figure(number_in(rate, "bytes_s"), 1e9);
        print_figure(number_in(rate, "operations_s"), 1e12);
        printf("  %s\n", text_in(rate, "shape"));
    }
}

static int print_for_people(const char *text) {
    json_t *report = json_parse_exactly(text, strlen(text));
    if (!report)
        return CONSOLE_FAIL("out of memory");
    print_card(report);
    print_checks(json_object_get(report, "checks"));
    if (json_object_get(report, "costs")) {
        print_costs(json_object_get(report, "costs"));
        print_rates(json_object_get(report, "rates"));
    }
    if (number_in(report, "untimed") > 0)
        printf("%.0f more were not timed, for lack of time or VRAM; see --self-test-seconds\n",
               number_in(report, "untimed"));
    json_decref(report);
    return EXIT_DONE;
}

int run_self_test(const RunFlags *flags) {
    offload_self_test_options options = {.size = sizeof options,
                                         .device = flags->engine.options.device,
                                         .seconds = flags->self_test_seconds,
                                         .cancel = console_interrupted};
    char *report;
    console_catch_interrupts();
    int status = console_check(offload_self_test(&options, &report));
    if (report && flags->json)
        puts(report);
    else if (report && print_for_people(report) != EXIT_DONE)
        status = EXIT_FAILED;
    offload_free(report);
    return status;
}
