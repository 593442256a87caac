/* Loading and launching kernels, and the failures that can be injected into them. */
#include <set>
#include <signal.h>
#include <unistd.h>

#include "tests/gpu/simulator/sim.h"

using namespace sim;

static std::set<const void *> loaded, launched;

void sim::forget_kernels() {
    loaded.clear();
    launched.clear();
}

void sim::note_graph_call() {
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, const void *kernel) {
    sim_counters()->loaded_kernels += loaded.insert(kernel).second;
    return context_status();
}

static bool is_valid(const cudaLaunchConfig_t &config) {
    dim3 grid = config.gridDim, block = config.blockDim;
    if (block.y != 1 || block.z != 1 || block.x % 32 != 0)
        fail("only blocks that are one row of whole warps are modelled");
    return block.x > 0 && block.x <= MAX_BLOCK_THREADS && grid.x > 0 && grid.y > 0 && grid.z > 0 &&
           grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 &&
           config.dynamicSmemBytes <= MAX_SHARED_BYTES;
}

static float wrong_value(float value) {
    return value / 2;
}

static float no_value(float) {
    return NAN;
}

cudaError_t sim::launch(const cudaLaunchConfig_t &config, const void *kernel, const void *,
                        std::function<void()> thread) {
    if (!is_valid(config))
        return cudaErrorInvalidConfiguration;
    SimCounters *counters = sim_counters();
    counters->launches++;
    counters->lazy_loads += loaded.insert(kernel).second;
    counters->launched_kernels += launched.insert(kernel).second;

    std::function<void()> run = [config, thread] { run_grid(config, thread); };
    if (!strstr(config.launcher, settings().failing_kernel.c_str()))
        return enqueue_kernel(config.stream, run);
    if (injected_failure("launch"))
        return cudaErrorLaunchFailure;
    if (injected_failure("crash"))
        kill(getpid(), SIGKILL);
    if (injected_failure("fault"))
        return enqueue_kernel(config.stream, fault_context);
    if (injected_failure("wrong"))
        return enqueue_kernel(config.stream, [run] { run_and_spoil(run, wrong_value); });
    if (injected_failure("nan"))
        return enqueue_kernel(config.stream, [run] { run_and_spoil(run, no_value); });
    return enqueue_kernel(config.stream, run);
}
