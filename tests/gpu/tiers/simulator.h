/* These suites run on the simulator or on a real GPU, where what steers the simulator is skipped. */
#ifndef TESTS_GPU_TIERS_SIMULATOR_H
#define TESTS_GPU_TIERS_SIMULATOR_H

#include <stdlib.h>
#include <string.h>

#include "kernels/gpu.h"
#include "tests/gpu/simulator/inspect.h"
#include "tests/unit/support.h"

static inline Gpu *open_gpu_or_skip(void) {
    Gpu *gpu;
    Status status = gpu_open(0, &gpu);
    if (status == STATUS_NOT_FOUND || status == STATUS_UNSUPPORTED)
        skip();
    assert_ok(status);
    return gpu;
}

static inline void need_gpu(void) {
    GpuCard card;
    if (gpu_find(0, &card) != STATUS_OK)
        skip();
}

static inline void need_simulator(void) {
    if (!sim_counters) {
        skip();
        abort(); /* skip() never returns, but cmocka does not tell the linter so. */
    }
}

#endif
