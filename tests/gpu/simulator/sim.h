/* What the simulator's files share. */
#ifndef TESTS_GPU_SIMULATOR_SIM_H
#define TESTS_GPU_SIMULATOR_SIM_H

#include <cuda_runtime.h>
#include <string>

#include "tests/gpu/simulator/inspect.h"

namespace sim {
enum { PAGE_BYTES = 4096, MAX_BLOCK_THREADS = 1024, MAX_SHARED_BYTES = 48 << 10, POISON = 0xff };

/* From the environment, read whenever devices are counted. docs/internals/testing.md lists the variables. */
struct Settings {
    bool reversed, skip_waits, unified;
    size_t vram_bytes, pin_limit;
    double link_rate;
    int devices, capability, processors, driver;
    std::string failing_call, failing_kernel;
    long failing_number;
    bool fails_from_then_on;
};

const Settings &settings();
/* Counts a call of this kind, and says whether it is to fail. */
bool injected_failure(const char *call);
/* Aborts unless the thread has a current context. Gives the error of a kernel that has faulted, which every
 * later call returns, as on a GPU. */
cudaError_t context_status();
void fault_context();
/* Runs a kernel, and then spoils every computed value in VRAM that it changed. */
void run_and_spoil(const std::function<void()> &kernel, float (*spoil)(float));

/* Readable and writable, between two pages that are not. */
char *map_guarded(size_t bytes);
/* Device memory can be touched only while streams run. */
void expose_device_memory(bool exposed);
/* False if the range lies partly in an allocation or a pinned range. */
bool classify(const void *start, size_t bytes, cudaMemoryType *type);

void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread);
/* Aborts if the running thread has asynchronous copies that it has not waited for. */
void check_copies_have_landed();
/* True if run_grid has returned because a thread sleeps. The next call resumes that thread. */
bool kernel_sleeps();
/* Returns whether a kernel has made a fence for the host since this was last asked. */
bool take_system_fence();
/* Is told of each call that makes, changes or launches a graph. */
void note_graph_call();
cudaError_t enqueue_kernel(cudaStream_t stream, std::function<void()> kernel);
void finish_all_streams();
void forget_kernels();
} // namespace sim

#endif
