/* Compares the GPU that the tests share with the CPU's reference kernels. */
#ifndef TESTS_GPU_KERNELS_AGREEMENT_H
#define TESTS_GPU_KERNELS_AGREEMENT_H

#include "kernels/self_test/kernel_tests.h"
#include "tests/gpu/kernels/suites.h"

/* As relative errors: what rounding to 16 bits may cost, and to 8. */
#define HALF_TOLERANCE 2e-3
#define BYTE_TOLERANCE 2e-2

Gpu *test_gpu(void);

#define assert_devices_agree(kernel_test, setting, tolerance)                                                \
    check_devices_agree(kernel_test, setting, tolerance, 1, __FILE__, __LINE__)
void check_devices_agree(KernelTest *kernel_test, const void *setting, double tolerance, uint32_t draws,
                         const char *file, int line);

#endif
