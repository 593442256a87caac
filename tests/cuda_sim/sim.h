/* What the simulator's files share. */
#ifndef TESTS_CUDA_SIM_SIM_H
#define TESTS_CUDA_SIM_SIM_H

#include <cuda_runtime.h>
#include <string>

namespace sim {
enum { PAGE_BYTES = 4096, MAX_BLOCK_THREADS = 1024, MAX_SHARED_BYTES = 48 << 10, POISON = 0xff };

/* From the environment, read whenever devices are counted. docs/cuda-kernels.md lists the variables. */
struct Settings {
    bool reversed, skip_waits;
    size_t vram_bytes;
    double link_rate;
    int devices, capability;
    std::string failing_call;
    long failing_number;
    bool fails_from_then_on;
};

const Settings &settings();
/* Counts a call of this kind, and says whether it is to fail. */
bool injected_failure(const char *call);

/* Readable and writable, between two pages that are not. */
char *map_guarded(size_t bytes);
/* Device memory can be touched only while streams run. */
void expose_device_memory(bool exposed);
/* False if the range lies partly in an allocation or a pinned range. */
bool classify(const void *start, size_t bytes, cudaMemoryType *type);

void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread);
void finish_all_streams();
} // namespace sim

#endif
