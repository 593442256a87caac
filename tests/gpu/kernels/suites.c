/* Runs the suites, and keeps the two devices that each test gets. */
#include "kernels/cpu/cpu.h"
#include "tests/gpu/kernels/agreement.h"

enum { MAX_COLUMNS = 8192, MAX_TESTS = 128 };

static Gpu *gpu;
static Device *cpu;
static uint64_t tests_run;

Gpu *test_gpu(void) {
    if (!gpu)
        assert_ok(gpu_open(0, &gpu));
    return gpu;
}

/* A test gets the same random numbers whether it runs alone or after others. */
static int close_devices(void **state) {
    (void)state;
    if (gpu)
        gpu->device.ops->destroy(&gpu->device);
    if (cpu)
        cpu->ops->destroy(cpu);
    gpu = NULL;
    cpu = NULL;
    tests_run = 0;
    return 0;
}

int run_suites(Suite extra, int argc, char **argv) {
    const Suite suites[] = {
        queue_suite,   row_suite,    multiply_suite, attention_suite, recurrent_suite,
        routing_suite, sparse_suite, fusion_suite,   graph_suite,     register_attention_suite,
        extra};
    struct CMUnitTest tests[MAX_TESTS];
    size_t count = 0;
    for (const Suite *suite = suites; suite < suites + COUNT_OF(suites); suite++) {
        for (size_t i = 0; i < suite->count; i++, count++) {
            assert_true(count < MAX_TESTS);
            tests[count] = suite->tests[i];
            tests[count].teardown_func = close_devices;
        }
    }
    return run_named_tests(tests, count, argc, argv);
}

void check_devices_agree(KernelTest *kernel_test, const void *setting, double tolerance, uint32_t draws,
                         const char *file, int line) {
    if (!cpu)
        assert_ok(cpu_device_create(&(CpuOptions){CPU_REFERENCE, 1, MAX_COLUMNS}, &cpu));
    Difference difference;
    Comparison comparison = {.tolerance = tolerance, .seed = ++tests_run, .draws = draws};
    assert_ok(harness_compare((DevicePair){cpu, test_gpu()}, kernel_test, setting, comparison, &difference));
    if (difference.text[0] != '\0') {
        print_error("%s\n", difference.text);
        _fail(file, line);
    }
}
