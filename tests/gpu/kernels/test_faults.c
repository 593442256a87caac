/* Failures that only the simulator can cause, and the mistakes that it must catch. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/cuda/driver.h"
#include "tests/gpu/kernels/agreement.h"
#include "tests/gpu/kernels/pipeline.h"
#include "tests/gpu/simulator/inspect.h"

/* The suites' own setting, such as the order, must come back for the next test. */
static Gpu *with_setting(const char *variable, const char *value, Status *status) {
    const char *setting = getenv(variable);
    char *earlier = setting ? strdup(setting) : NULL;
    Gpu *gpu;
    setenv(variable, value, 1);
    if (status)
        *status = gpu_open(0, &gpu);
    else
        gpu = test_gpu();
    if (earlier)
        setenv(variable, earlier, 1);
    else
        unsetenv(variable);
    free(earlier);
    return gpu;
}

static Status open_with(const char *variable, const char *value, Gpu **gpu) {
    Status status;
    *gpu = with_setting(variable, value, &status);
    return status;
}

static Gpu *test_gpu_with(const char *variable, const char *value) {
    return with_setting(variable, value, NULL);
}

static void opening_says_what_is_missing(void **state) {
    (void)state;
    Gpu *gpu;
    assert_fails(open_with("CUDA_SIM_DEVICES", "0", &gpu), STATUS_NOT_FOUND, "no GPU was found");
    assert_fails(gpu_open(1, &gpu), STATUS_NOT_FOUND, "with the number 1: there are 1");
    assert_fails(open_with("CUDA_SIM_CAPABILITY", "61", &gpu), STATUS_NOT_FOUND, "6.1, below 7.5");
    assert_fails(open_with("CUDA_SIM_FAIL", "allocate:1", &gpu), STATUS_NO_MEMORY, "bytes of VRAM");
    assert_fails(open_with("CUDA_SIM_FAIL", "pin:1", &gpu), STATUS_NO_MEMORY, "bytes of RAM");
    assert_fails(open_with("CUDA_SIM_FAIL", "launch:1", &gpu), STATUS_IO, "cudaLaunchKernelEx");
    assert_null(gpu);
    /* Those attempts kept nothing: this much holds the working memory once, and not twice. */
    assert_true(pipeline_sums_right(test_gpu_with("CUDA_SIM_VRAM", "5e6"), ALL_WAITS));
}

static void a_refusal_to_pin_does_no_harm(void **state) {
    (void)state;
    static _Alignas(4096) char page[4096];
    Gpu *gpu = test_gpu_with("CUDA_SIM_FAIL", "pin:2");
    assert_fails(gpu->ops->pin(gpu, page, sizeof page), STATUS_NO_MEMORY, "cannot pin 4096 bytes");
    assert_true(pipeline_sums_right(gpu, ALL_WAITS));
}

static void the_first_failure_is_kept(void **state) {
    (void)state;
    Gpu *gpu = test_gpu_with("CUDA_SIM_FAIL", "launch:3");
    Device *device = &gpu->device;
    Buffer x = {NULL, 1, 1, 1};
    float value = 1;
    assert_ok(gpu->ops->allocate(gpu, sizeof value, &x.memory));
    device->ops->upload(device, x, &value);
    device->ops->scale(device, x, 2);
    device->ops->download(device, &value, x);
    assert_true(isnan(value));
    GpuMark mark = gpu->ops->mark(gpu, GPU_COPY);
    assert_true(gpu->ops->reached(gpu, mark));
    assert_fails(gpu->ops->wait_for(gpu, mark), STATUS_IO, "GPU 0 failed: cudaLaunchKernelEx: unspecified");
    assert_fails(device->ops->wait(device), STATUS_IO, "unspecified launch failure");
    gpu->ops->release(gpu, x.memory);
}

static void bfloat_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    (void)setting;
    Operand input = harness_operand(harness, harness_buffer(harness, 12, 72));
    Product product = {.weights = harness_matrix(harness, sample_shape(TYPE_BF16, 20, 72))};
    product.out = harness_buffer_of(harness, NULL, 12, 20);
    device->ops->multiply(device, &input, &product, 1);
}

static void the_oldest_cards_multiply_bf16_as_halves(void **state) {
    (void)state;
    test_gpu_with("CUDA_SIM_CAPABILITY", "75");
    assert_devices_agree(bfloat_test, NULL, HALF_TOLERANCE);
}

/* The simulator aborts if such a card meets an instruction that it lacks. */
static void the_oldest_cards_keep_to_the_plain_kernels(void **state) {
    (void)state;
    Gpu *gpu = test_gpu_with("CUDA_SIM_CAPABILITY", "75");
    gpu->fast_paths[FAST_INT8_GEMM] = true;
    ProductCase product = {.weights = sample_shape(TYPE_Q8_0, 5, 64), .tokens = 9};
    assert_devices_agree(product_test, &product, BYTE_TOLERANCE);
    gpu->fast_paths[FAST_ATTENTION] = true;
    AttentionCase attention = {
        {.type = KV_F16, .heads = 1, .key_size = 64, .value_size = 64}, .group = 1, .tokens = 9};
    assert_devices_agree(attention_test, &attention, 2 * HALF_TOLERANCE);
}

/* No one order shows every mistake, which is why the suites run in both. */
static void each_missing_wait_is_caught(void **state) {
    (void)state;
    for (unsigned removed = UNTIL_FILLED; removed <= UNTIL_SENT; removed *= 2) {
        bool caught = false;
        for (int order = 0; order < 2; order++) {
            Gpu *gpu;
            assert_ok(open_with("CUDA_SIM_ORDER", order ? "1" : "0", &gpu));
            caught |= !pipeline_sums_right(gpu, ALL_WAITS & ~removed);
            gpu->device.ops->destroy(&gpu->device);
        }
        assert_true(caught);
    }
    assert_false(pipeline_sums_right(test_gpu_with("CUDA_SIM_SKIP_WAITS", "1"), ALL_WAITS));
}

static void the_host_cannot_touch_vram(void **state) {
    (void)state;
    Gpu *gpu = test_gpu();
    DeviceMemory *memory;
    assert_ok(gpu->ops->allocate(gpu, 16, &memory));
    gpu->device.ops->upload(&gpu->device, (Buffer){memory, 1, 1, 1}, &(float){1});
    assert_ok(gpu->device.ops->wait(&gpu->device));
    pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        _exit(*(volatile char *)memory);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
    gpu->ops->release(gpu, memory);
}

static void kernels_cannot_be_given_host_memory(void **state) {
    (void)state;
    Device *device = &test_gpu()->device;
    device->ops->scale(device, host_buffer(&(float){1}, 1, 1), 2);
    assert_fails(device->ops->wait(device), STATUS_IO, "not in VRAM");
}

static void the_callers_device_stays_current_and_no_other_card_is_touched(void **state) {
    (void)state;
    Gpu *gpu;
    setenv("CUDA_SIM_DEVICES", "3", 1);
    assert_ok(gpu_open(2, &gpu));
    unsetenv("CUDA_SIM_DEVICES");
    assert_int_equal(sim_current_device(), -1);
    assert_int_equal(sim_counters()->contexts, 1 << 2);

    CudaDriver driver;
    void *callers;
    assert_true(cuda_find_driver(&driver));
    driver.retain_primary_context(&callers, 1);
    driver.push_context(callers);
    assert_true(pipeline_sums_right(gpu, ALL_WAITS));
    gpu->device.ops->destroy(&gpu->device);
    assert_int_equal(sim_current_device(), 1);
    driver.pop_context(&callers);
}

static void count_poll(void *polls) {
    ++*(int *)polls;
}

static void the_host_polls_in_every_wait(void **state) {
    (void)state;
    Gpu *gpu = test_gpu_with("CUDA_SIM_ORDER", "0");
    Device *device = &gpu->device;
    Buffer x = {NULL, 1, 1, 1};
    float value = 1;
    int polls = 0;
    assert_ok(gpu->ops->allocate(gpu, sizeof value, &x.memory));
    device->poll = count_poll;
    device->poll_user = &polls;
    uint64_t idle_waits = sim_counters()->idle_waits;
    device->ops->upload(device, x, &value);
    assert_ok(gpu->ops->wait_for(gpu, gpu->ops->mark(gpu, GPU_COMPUTE)));
    assert_true(polls > 0);
    polls = 0;
    device->ops->download(device, &value, x);
    assert_true(polls > 0);
    assert_int_equal(sim_counters()->idle_waits, idle_waits);
    gpu->ops->release(gpu, x.memory);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(the_callers_device_stays_current_and_no_other_card_is_touched),
    cmocka_unit_test(the_host_polls_in_every_wait),
    cmocka_unit_test(opening_says_what_is_missing),
    cmocka_unit_test(a_refusal_to_pin_does_no_harm),
    cmocka_unit_test(the_first_failure_is_kept),
    cmocka_unit_test(the_oldest_cards_multiply_bf16_as_halves),
    cmocka_unit_test(the_oldest_cards_keep_to_the_plain_kernels),
    cmocka_unit_test(each_missing_wait_is_caught),
    cmocka_unit_test(the_host_cannot_touch_vram),
    cmocka_unit_test(kernels_cannot_be_given_host_memory),
};
const Suite fault_suite = {TESTS, COUNT_OF(TESTS)};
