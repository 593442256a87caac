/* offload_self_test: tests and times a GPU with no model, and reports in JSON. docs/reference/command-line.md
 * lists the keys. */
#include <jansson.h>
#include <math.h>
#include <string.h>

#include "io/base/machine.h"
#include "kernels/self_test/fast_paths.h"
#include "kernels/self_test/timing.h"
#include "runtime/model.h"
#include "runtime/self_test/expert_copy.h"

enum {
    DEFAULT_SECONDS = 40,
    MAX_COLUMNS = 4096, /* of any product that is checked */
    /* The experts that a token of Qwen3-30B-A3B takes in one layer. A prompt of 512 gives each about 32. */
    EXPERT_WIDTH = 2048,
    EXPERT_INNER_WIDTH = 768,
    ACTIVE_EXPERTS = 8,
    EXPERT_PROMPT_TOKENS = 32,
    PROMPT_TOKENS = 512,
    ATTENTION_CONTEXT = 8192,
};

/* More than the second-level cache of any card, which is 128 MiB at most. */
#define RING_BYTES (384 * MIB)
#define SECONDS_FOR_EACH_RATE 0.15

typedef struct {
    DevicePair devices;
    const Observer *observer;
    GpuTimer timer;
    double deadline;
    json_t *report, *checks, *rates;
    uint32_t wrong, untimed;
} SelfTest;

static Status append(json_t *array, json_t *value) {
    return json_array_append_new(array, value) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status set(json_t *object, const char *key, json_t *value) {
    return json_object_set_new(object, key, value) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
}

/* Null stands for what could not be measured. */
static json_t *figure(double value) {
    return isfinite(value) && value > 0 ? json_real(value) : json_null();
}

/* A check that fails the GPU is entered too, so that the report shows where that happened. */
static Status enter_check(SelfTest *test, const char *kernel, const char *shape, Status status,
                          const Difference *difference) {
    const char *problem = status == STATUS_OK ? difference->text : error_message();
    bool passed = problem[0] == '\0';
    if (!passed)
        test->wrong++;
    TRY(append(test->checks, json_pack("{ss ss sb ss?}", "kernel", kernel, "shape", shape, "passed", passed,
                                       "problem", passed ? NULL : problem)));
    return status;
}

static Status check_fast_path(SelfTest *test, FastPath path) {
    KernelCheck check;
    Difference difference;
    for (size_t i = 0; check_of_fast_path(path, i, &check); i++) {
        TRY(observer_check(test->observer));
        Status status = fast_path_check(test->devices, path, &check, &difference);
        TRY(enter_check(test, fast_path_name(path), check_shape_text(&check).text, status, &difference));
    }
    return STATUS_OK;
}

static Status check_everything(SelfTest *test) {
    KernelCheck check;
    Difference difference;
    for (size_t i = 0; check_of_every_kernel(i, &check); i++) {
        TRY(observer_check(test->observer));
        Status status = check_run(test->devices, &check, &difference);
        TRY(enter_check(test, check_kind_name(check.kind), check_shape_text(&check).text, status,
                        &difference));
    }
    for (FastPath path = 0; path < FAST_PATH_COUNT; path++)
        TRY(check_fast_path(test, path));
    Status status = check_expert_copy(test->devices.gpu, NULL, NULL, &difference);
    return enter_check(test, EXPERT_COPY_NAME, "from pinned RAM to VRAM and back", status, &difference);
}

static Status measure_costs(SelfTest *test) {
    GpuCosts costs;
    double vram_rate;
    TRY(gpu_time_memory(&test->timer, &vram_rate));
    TRY(gpu_measure_costs(&test->timer, &costs));
    gpu_speeds_save(
        &test->devices.gpu->card,
        (GpuSpeeds){.vram = vram_rate, .bus = costs.to_gpu_rate, .launch_seconds = costs.launch_seconds});
    return set(test->report, "costs",
               json_pack("{so so so so so so so so so}", "launch_s", figure(costs.launch_seconds),
                         "shortest_kernel_s", figure(costs.kernel_seconds), "sync_s",
                         figure(costs.sync_seconds), "small_copy_s", figure(costs.copy_seconds),
                         "vram_bytes_s", figure(vram_rate), "to_gpu_bytes_s", figure(costs.to_gpu_rate),
                         "from_gpu_bytes_s", figure(costs.from_gpu_rate), "unpinned_to_gpu_bytes_s",
                         figure(costs.unpinned_to_gpu_rate), "pin_bytes_s", figure(costs.pin_rate)));
}

static Status measure_rates(const SelfTest *test, KernelCheck check, uint32_t tokens, Rates *rates) {
    if (check.kind == CHECK_GEMV || check.kind == CHECK_GEMM) {
        check.product.tokens = tokens;
        return gpu_time_products(&test->timer, &check.product, ACTIVE_EXPERTS, rates);
    }
    if (check.kind == CHECK_ATTENTION)
        return gpu_time_attention(&test->timer, &check.attention, rates);
    return check_time(test->devices.gpu, &check, tokens, &rates->seconds);
}

/* A kernel is left out if there is no time for it, or if other programs hold the VRAM that it needs. */
static Status time_named_kernel(SelfTest *test, const char *name, KernelCheck check, uint32_t tokens) {
    TRY(observer_check(test->observer));
    Rates rates = {0};
    bool late = clock_seconds() > test->deadline;
    Status status = late ? STATUS_OK : measure_rates(test, check, tokens, &rates);
    if (late || status == STATUS_NO_MEMORY) {
        test->untimed++;
        return STATUS_OK;
    }
    TRY(status);
    return append(test->rates, json_pack("{ss ss si so so so}", "kernel", name, "shape",
                                         check_shape_text(&check).text, "tokens", (int)tokens, "seconds",
                                         figure(rates.seconds), "bytes_s", figure(rates.bytes_per_second),
                                         "operations_s", figure(rates.operations_per_second)));
}

/* Times the plain kernel, and then the fast one that takes its place in prefill, if there is one. */
static Status time_kernel(SelfTest *test, KernelCheck check, uint32_t tokens) {
    TRY(time_named_kernel(test, check_kind_name(check.kind), check, tokens));
    FastPath path;
    if (!fast_path_replaces(test->devices.gpu, &check, tokens, &path))
        return STATUS_OK;
    test->devices.gpu->fast_paths[path] = true;
    Status status = time_named_kernel(test, fast_path_name(path), check, tokens);
    test->devices.gpu->fast_paths[path] = false;
    return status;
}

static Status time_experts(SelfTest *test, CheckKind kind, uint32_t tokens) {
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        Matrix up = sample_shape(type, EXPERT_INNER_WIDTH, EXPERT_WIDTH);
        Matrix down = sample_shape(type, EXPERT_WIDTH, EXPERT_INNER_WIDTH);
        TRY(time_kernel(test, (KernelCheck){kind, .product = {.weights = up, .gate = up}}, tokens));
        TRY(time_kernel(test, (KernelCheck){kind, .product = {.weights = down}}, tokens));
    }
    return STATUS_OK;
}

static Status time_other_kernels(SelfTest *test, uint32_t tokens) {
    KernelCheck check = {CHECK_ATTENTION, .attention = gpu_timed_attention(ATTENTION_CONTEXT, tokens)};
    TRY(time_kernel(test, check, tokens));
    for (size_t i = 0; check_of_published_shape(i, &check); i++)
        TRY(time_kernel(test, check, tokens));
    return STATUS_OK;
}

/* Decoding comes first, so that a slow card's time goes on what matters most. */
static Status measure_everything(SelfTest *test, uint64_t free_bytes, uint32_t seconds) {
    test->timer = (GpuTimer){.gpu = test->devices.gpu,
                             .ring_bytes = min_u64(RING_BYTES, free_bytes / 2),
                             .seconds = SECONDS_FOR_EACH_RATE};
    TRY(measure_costs(test));
    test->deadline = clock_seconds() + seconds;
    TRY(time_other_kernels(test, 1));
    TRY(time_experts(test, CHECK_GEMV, 1));
    TRY(time_other_kernels(test, PROMPT_TOKENS));
    return time_experts(test, CHECK_GEMM, EXPERT_PROMPT_TOKENS);
}

static Status open_devices(SelfTest *test, const GpuCard *card) {
    CpuOptions cpu = {
        .level = cpu_level_best(), .threads = machine_default_threads(), .max_columns = MAX_COLUMNS};
    TRY(cpu_device_create(&cpu, &test->devices.cpu));
    /* Passing here clears a crash that an earlier start left in the record. */
    TestRecord record = test_record_open(card, NO_MODEL);
    test_record_begin(&record);
    Status status = gpu_open(card->number, &test->devices.gpu);
    test_record_close(&record, status == STATUS_OK);
    return status;
}

static Status run_test(SelfTest *test, const GpuCard *card, uint32_t seconds) {
    double start = clock_seconds();
    uint64_t free_bytes;
    TRY(open_devices(test, card));
    TRY(set(test->report, "open_s", figure(clock_seconds() - start)));
    TRY(test->devices.gpu->ops->free_bytes(test->devices.gpu, &free_bytes));
    TRY(set(test->report, "free_vram_bytes", json_integer((json_int_t)free_bytes)));
    start = clock_seconds();
    TRY(check_everything(test));
    TRY(set(test->report, "checks_s", figure(clock_seconds() - start)));
    TRY(measure_everything(test, free_bytes, seconds));
    if (test->wrong > 0)
        return FAIL(STATUS_IO, "GPU %u failed %u of %zu checks", card->number, test->wrong,
                    json_array_size(test->checks));
    return STATUS_OK;
}

static Status start_report(SelfTest *test, const GpuCard *card) {
    test->report =
        json_pack("{ss ss ss si si sI sb ss s[] s[]}", "version", OFFLOAD_VERSION, "gpu", card->model,
                  "driver", card->driver, "capability", (int)card->capability, "processors",
                  (int)card->processors, "vram_bytes", (json_int_t)card->total_bytes, "unified_memory",
                  card->unified, "cpu_level", cpu_level_name(cpu_level_best()), "checks", "rates");
    test->checks = json_object_get(test->report, "checks");
    test->rates = json_object_get(test->report, "rates");
    return test->report ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status finish_report(const SelfTest *test, Status outcome, char **text) {
    TRY(set(test->report, "untimed", json_integer(test->untimed)));
    TRY(set(test->report, "passed", json_boolean(outcome == STATUS_OK)));
    TRY(set(test->report, "problem", outcome == STATUS_OK ? json_null() : json_string(error_message())));
    *text = json_dumps(test->report, JSON_INDENT(2) | JSON_REAL_PRECISION(5));
    return *text ? outcome : FAIL_NO_MEMORY();
}

static Status self_test(const offload_self_test_options *asked, char **text) {
    offload_self_test_options options;
    uint32_t number;
    GpuCard card;
    TRY(struct_import(&options, sizeof options, asked, "offload_self_test_options"));
    if (options.device && strcmp(options.device, "cpu") == 0)
        return FAIL(STATUS_INVALID, "the self-test is of a GPU; name one, or leave --device out");
    TRY(gpu_number_from_name(options.device, &number));
    TRY(gpu_find(number, &card));

    UserObserver watcher;
    user_observer_init(&watcher, NULL, options.cancel, options.user);
    SelfTest test = {.observer = &watcher.observer};
    TRY(start_report(&test, &card));
    Status outcome = run_test(&test, &card, options.seconds ? options.seconds : DEFAULT_SECONDS);
    Status status = finish_report(&test, outcome, text);
    json_decref(test.report);
    if (test.devices.gpu)
        test.devices.gpu->device.ops->destroy(&test.devices.gpu->device);
    if (test.devices.cpu)
        test.devices.cpu->ops->destroy(test.devices.cpu);
    return status;
}

offload_status offload_self_test(const offload_self_test_options *options, char **report) {
    *report = NULL;
    return public_status(self_test(options, report));
}
