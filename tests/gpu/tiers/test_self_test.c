/* The self-test that a GPU must pass before it computes, and the one that needs no model. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/self_test/fast_paths.h"
#include "runtime/model.h"
#include "tests/gpu/tiers/fixture.h"

#define TOLERANCE 1e-3f

static Fixture *start(void **state, const char *name) {
    Fixture *fixture = *state;
    fixture_read(fixture, name);
    fixture_forget_self_tests();
    fixture->options.device = "auto";
    return fixture;
}

static void break_kernel(const char *kernel, const char *failure) {
    steer("CUDA_SIM_KERNEL", kernel);
    steer("CUDA_SIM_FAIL", failure);
}

static void open_and_check(Fixture *fixture) {
    fixture_open(fixture);
    assert_below(fixture_worst_error(fixture, 3), TOLERANCE);
}

static void assert_on_the_cpu(const Fixture *fixture, const char *cause) {
    assert_string_equal(fixture->info.device, "cpu");
    assert_string_equal(fixture->info.gpu_fallback, cause);
    assert_noted("using the CPU");
}

static void only_the_layers_that_need_a_wrong_kernel_leave_the_gpu(void **state) {
    Fixture *fixture = start(state, "qwen3_next");
    break_kernel("apply_delta_rule", "wrong:1+");
    open_and_check(fixture);
    uint32_t recurrent_layers = fixture->info.failed_layers;
    assert_in_range(recurrent_layers, 1, fixture->info.layers - 1);
    assert_int_equal(fixture->info.gpu_layers, fixture->info.layers - recurrent_layers);
    assert_string_equal(fixture->info.failed_kernel, "the delta rule");
    assert_string_equal(fixture->info.gpu_fallback, "self-test");
    assert_noted("failed its self-test in the delta rule");

    break_kernel("attend_tiles", "nan:1+");
    open_and_check(fixture);
    assert_string_equal(fixture->info.failed_kernel, "attention");
    assert_int_equal(fixture->info.gpu_layers, recurrent_layers);
}

/* The simulator knows a kernel by a part of its name. */
static void each_wrong_kernel_is_named(void **state) {
    static const struct {
        const char *fixture, *kernel, *name;
    } cases[] = {
        {"mixtral", "gemv<1>", "GEMV"},
        {"mixtral", "gemv<4>", "GEMV"},
        {"mixtral", "gemm<", "GEMM"},
        {"mixtral", "route_tokens", "routing"},
        {"mixtral", "Merge", "attention"},
        {"mixtral", "store_rows", "attention"},
        {"mixtral", "RotatePair", "the row operations"},
        {"kimi_linear", "Convol", "convolution"},
        {"kimi_linear", "gated_norm", "the gated norm"},
        {"glm_moe_dsa", "list_winners", "the choice of keys"},
        {"deepseek_v4", "attend_tiles", "sparse attention"},
        {"deepseek_v4", "Pool", "key pooling"},
        {"deepseek_v4", "Weigh", "hyper-connections"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        fixture_release(*state);
        Fixture *fixture = start(state, cases[i].fixture);
        break_kernel(cases[i].kernel, "wrong:1+");
        open_and_check(fixture);
        if (!fixture->info.failed_kernel)
            fail_msg("a wrong %s passed", cases[i].kernel);
        assert_string_equal(fixture->info.failed_kernel, cases[i].name);
    }
}

static void a_wrong_fused_kernel_leaves_the_work_to_the_plain_ones(void **state) {
    static const char *const kernels[] = {"run_chain", "score_then_chain", "each_value_encoded"};
    Fixture *fixture = start(state, "mixtral");
    fixture->options.device = "cuda";
    for (size_t i = 0; i < COUNT_OF(kernels); i++) {
        break_kernel(kernels[i], "wrong:1+");
        open_and_check(fixture);
        assert_false(fixture->model->gpu->fast_paths[FAST_FUSION]);
        assert_false(fixture->model->gpu->fast_paths[FAST_SLOT_TABLE]);
        assert_string_equal(fixture->info.failed_kernel, "fused operations");
        assert_int_equal(fixture->info.gpu_layers, fixture->info.layers);
        assert_null(fixture->info.gpu_fallback);
        assert_noted("using its plain kernels");
    }
    /* The first of these starts passes the test, and the second remembers that. */
    break_kernel("", "");
    for (int run = 0; run < 2; run++) {
        open_and_check(fixture);
        assert_true(fixture->model->gpu->fast_paths[FAST_FUSION]);
        assert_null(fixture->info.failed_kernel);
    }
}

/* Quantised logits are not close to the reference's, but a kernel that gives NaNs would fail the prompt. */
static void a_wrong_prefill_kernel_is_not_used(void **state) {
    static const struct {
        const char *kernel;
        FastPath path;
    } cases[] = {
        {"int8_gemm", FAST_INT8_GEMM},
    };
    Fixture *fixture = start(state, "qwen3_moe_q4_k_m");
    fixture->options.device = "cuda";
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        break_kernel(cases[i].kernel, "nan:1+");
        fixture_open(fixture);
        for (FastPath path = 0; path < FAST_PATH_COUNT; path++)
            assert_int_equal(fixture->model->gpu->fast_paths[path], path != cases[i].path);
        assert_string_equal(fixture->info.failed_kernel, fast_path_name(cases[i].path));
        assert_int_equal(fixture->info.gpu_layers, fixture->info.layers);
        assert_noted("using its plain kernels");
        assert_true(isfinite(fixture_worst_error(fixture, 1)));
    }
}

static void graphs_that_are_missing_or_wrong_leave_the_slot_table_to_plain_launches(void **state) {
    static const char *const failures[] = {"graph:2", "update:1+"};
    Fixture *fixture = start(state, "mixtral");
    for (size_t i = 0; i < COUNT_OF(failures); i++) {
        break_kernel("", failures[i]);
        open_and_check(fixture);
        assert_string_equal(fixture->info.failed_kernel, "graphs");
        assert_false(fixture->model->gpu->fast_paths[FAST_GRAPHS]);
        assert_true(fixture->model->gpu->fast_paths[FAST_SLOT_TABLE]);
    }
}

static void experts_that_cannot_be_copied_stay_on_the_cpu(void **state) {
    Fixture *fixture = start(state, "mixtral");
    steer("CUDA_SIM_FAIL", "copy:1+");
    open_and_check(fixture);
    assert_string_equal(fixture->info.failed_kernel, "the copying of experts");
    assert_int_equal(fixture->info.gpu_layers, fixture->info.layers);
    assert_int_equal(fixture->info.vram_slots, 0);
}

static void a_named_gpu_that_fails_is_refused(void **state) {
    Fixture *fixture = start(state, "mixtral");
    fixture->options.device = "cuda";
    break_kernel("route_tokens", "wrong:1+");
    assert_refused(offload_model_open(fixture->path, &fixture->options, &fixture->model), OFFLOAD_IO_ERROR,
                   "GPU 0 failed its self-test in routing");
}

static void an_error_in_the_test_leaves_the_model_to_the_cpu(void **state) {
    Fixture *fixture = start(state, "mixtral");
    break_kernel("gemm<", "fault:1");
    open_and_check(fixture);
    assert_on_the_cpu(fixture, "error");
    assert_noted("illegal memory access");
}

static bool is_tested_on_opening(Fixture *fixture) {
    fixture_open(fixture);
    assert_null(fixture->info.gpu_fallback);
    /* Loading alone launches one kernel, which uploads the codebooks. */
    return sim_counters()->launched_kernels > 1;
}

static void a_pass_is_remembered_by_card_driver_and_model(void **state) {
    Fixture *fixture = start(state, "mixtral");
    steer("CUDA_SIM_DEVICES", "2");
    assert_true(is_tested_on_opening(fixture));
    assert_false(is_tested_on_opening(fixture));
    fixture->options.device = "cuda:1";
    assert_true(is_tested_on_opening(fixture));
    steer("CUDA_SIM_DRIVER", "13010");
    assert_true(is_tested_on_opening(fixture));
    fixture->options.kv_type = OFFLOAD_KV_F16;
    assert_true(is_tested_on_opening(fixture));
    assert_false(is_tested_on_opening(fixture));
    fixture_release(fixture);
    fixture_read(fixture, "olmoe");
    assert_true(is_tested_on_opening(fixture));
}

static void crash_while_opening(const Fixture *fixture, const char *kernel) {
    need_simulator();
    pid_t child = fork();
    if (child == 0) {
        offload_model *model;
        break_kernel(kernel, "crash:1");
        _exit(offload_model_open(fixture->path, &fixture->options, &model));
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

/* The first kernel is launched as the GPU is opened, and the other in the model's own test. */
static void a_crash_means_the_cpu_until_the_gpu_is_named_and_passes(void **state) {
    static const char *const kernels[] = {"MoveValue", "gemm<"};
    for (size_t i = 0; i < COUNT_OF(kernels); i++) {
        fixture_release(*state);
        Fixture *fixture = start(state, "mixtral");
        crash_while_opening(fixture, kernels[i]);
        for (int run = 0; run < 2; run++) {
            open_and_check(fixture);
            assert_on_the_cpu(fixture, "crash");
        }
        fixture->options.device = "cuda";
        assert_true(is_tested_on_opening(fixture));
        fixture->options.device = "auto";
        assert_false(is_tested_on_opening(fixture));
        assert_string_equal(fixture->info.device, "cuda");
    }
}

static bool always(void *user) {
    (void)user;
    return true;
}

static void a_cancel_is_neither_a_crash_nor_a_pass(void **state) {
    Fixture *fixture = start(state, "mixtral");
    need_simulator();
    offload_model_options options = fixture->options;
    options.cancel = always;
    assert_refused(offload_model_open(fixture->path, &options, &fixture->model), OFFLOAD_CANCELLED, "");
    assert_true(is_tested_on_opening(fixture));
}

static void a_test_in_progress_elsewhere_is_no_crash(void **state) {
    start(state, "mixtral");
    GpuCard card;
    assert_ok(gpu_find(0, &card));
    TestRecord running = test_record_open(&card, 7);
    test_record_begin(&running);
    TestRecord other = test_record_open(&card, 7);
    assert_int_equal(other.earlier, TEST_UNKNOWN);
    test_record_begin(&other);
    test_record_close(&other, false);
    test_record_close(&running, true);
    other = test_record_open(&card, 7);
    assert_int_equal(other.earlier, TEST_PASSED);
    test_record_close(&other, true);
}

static void without_a_cache_folder_the_test_still_runs(void **state) {
    Fixture *fixture = start(state, "mixtral");
    steer("XDG_CACHE_HOME", "/dev/null/cache");
    assert_true(is_tested_on_opening(fixture));
    assert_true(is_tested_on_opening(fixture));
}

static void the_checks_without_a_model_reach_every_kernel(void **state) {
    (void)state;
    need_simulator();
    DevicePair devices = {.gpu = open_gpu_or_skip()};
    assert_ok(cpu_device_create(&(CpuOptions){cpu_level_best(), 1, 4096}, &devices.cpu));
    KernelCheck check;
    for (size_t i = 0; check_of_every_kernel(i, &check); i++) {
        Difference difference;
        assert_ok(check_run(devices, &check, &difference));
        assert_string_equal(difference.text, "");
    }
    for (FastPath path = 0; path < FAST_PATH_COUNT; path++) {
        for (size_t i = 0; check_of_fast_path(path, i, &check); i++) {
            Difference difference;
            assert_ok(fast_path_check(devices, path, &check, &difference));
            if (difference.text[0] != '\0')
                fail_msg("%s (%s): %s", fast_path_name(path), check_shape_text(&check).text, difference.text);
        }
    }
    assert_int_equal(sim_counters()->launched_kernels, sim_counters()->loaded_kernels);
    assert_int_equal(sim_counters()->lazy_loads, 0);
    devices.gpu->device.ops->destroy(&devices.gpu->device);
    devices.cpu->ops->destroy(devices.cpu);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        with_fixture(only_the_layers_that_need_a_wrong_kernel_leave_the_gpu),
        with_fixture(each_wrong_kernel_is_named),
        with_fixture(a_wrong_fused_kernel_leaves_the_work_to_the_plain_ones),
        with_fixture(a_wrong_prefill_kernel_is_not_used),
        with_fixture(graphs_that_are_missing_or_wrong_leave_the_slot_table_to_plain_launches),
        with_fixture(experts_that_cannot_be_copied_stay_on_the_cpu),
        with_fixture(a_named_gpu_that_fails_is_refused),
        with_fixture(an_error_in_the_test_leaves_the_model_to_the_cpu),
        with_fixture(a_pass_is_remembered_by_card_driver_and_model),
        with_fixture(a_crash_means_the_cpu_until_the_gpu_is_named_and_passes),
        with_fixture(a_cancel_is_neither_a_crash_nor_a_pass),
        with_fixture(a_test_in_progress_elsewhere_is_no_crash),
        with_fixture(without_a_cache_folder_the_test_still_runs),
        with_fixture(the_checks_without_a_model_reach_every_kernel),
    };
    return run_named_tests(tests, COUNT_OF(tests), argc, argv);
}
