/* Runs the tests on GPU 0. Without one, it checks that the library says why, and skips the rest. */
#include <string.h>

#include "kernels/gpu.h"
#include "tests/gpu/kernels/suites.h"

static void a_missing_gpu_is_explained(void **state) {
    (void)state;
    Gpu *gpu;
    Status status = gpu_open(1000, &gpu);
    assert_null(gpu);
    assert_true(status == STATUS_UNSUPPORTED || status == STATUS_NOT_FOUND);
    assert_non_null(strstr(error_message(), status == STATUS_NOT_FOUND ? "no GPU was found" : "has no CUDA"));
}

static void kernels_on_a_gpu(void **state) {
    (void)state;
    skip();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_missing_gpu_is_explained),
                                       cmocka_unit_test(kernels_on_a_gpu)};
    Gpu *gpu;
    Status status = gpu_open(0, &gpu);
    if (status == STATUS_UNSUPPORTED || status == STATUS_NOT_FOUND)
        return run_named_tests(tests, 2, argc, argv);
    if (gpu)
        gpu->device.ops->destroy(&gpu->device);
    return run_suites((Suite){tests, 1}, argc, argv);
}
