/* VRAM and pinned memory. Fresh memory holds NaNs, and each allocation ends near a guard page. */
#include <cmath>
#include <map>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <vector>

#include "tests/gpu/simulator/sim.h"

using namespace sim;

struct Region {
    cudaMemoryType type;
    size_t bytes;
    char *mapping; /* NULL for memory that was only pinned */
    size_t mapped_bytes;
};

static std::map<const char *, Region> regions;
static size_t vram_used, ram_pinned;

char *sim::map_guarded(size_t bytes) {
    void *mapping = mmap(nullptr, bytes + 2 * PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect((char *)mapping + PAGE_BYTES, bytes, PROT_READ | PROT_WRITE) != 0)
        fail("the host is out of memory");
    return (char *)mapping + PAGE_BYTES;
}

static void protect(const Region &region, bool exposed) {
    if (region.type == cudaMemoryTypeDevice &&
        mprotect(region.mapping, region.mapped_bytes, exposed ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
        fail("device memory cannot be protected");
}

void sim::expose_device_memory(bool exposed) {
    for (const auto &[start, region] : regions)
        protect(region, exposed);
}

/* Tells a kernel's results from the arguments that it writes for a later kernel, since spoilt arguments would
 * crash the simulator. Read as a float, a count, a flag or a null pointer is zero or subnormal. Any other
 * pointer is an aligned pair of words that holds an address in memory that the simulator knows. */
static bool is_computed_value(const float *values, size_t count, size_t index) {
    const void *address = nullptr;
    size_t pair = index - index % 2;
    if (pair + 1 < count)
        memcpy(&address, values + pair, sizeof address);
    cudaMemoryType type;
    classify(address, 1, &type);
    return std::isnormal(values[index]) && type == cudaMemoryTypeUnregistered;
}

void sim::run_and_spoil(const std::function<void()> &kernel, float (*spoil)(float)) {
    std::map<float *, std::vector<float>> before;
    for (const auto &[start, region] : regions)
        if (region.type == cudaMemoryTypeDevice)
            before[(float *)start].assign((float *)start, (float *)start + region.bytes / sizeof(float));
    kernel();
    for (const auto &[values, old] : before)
        for (size_t i = 0; i < old.size(); i++)
            if (bit_cast<uint32_t>(values[i]) != bit_cast<uint32_t>(old[i]) &&
                is_computed_value(values, old.size(), i))
                values[i] = spoil(values[i]);
}

static void set_pinned(size_t bytes) {
    ram_pinned = bytes;
    sim_counters()->pinned_bytes = bytes;
}

bool sim::classify(const void *start, size_t bytes, cudaMemoryType *type) {
    const char *first = (const char *)start, *end = first + bytes;
    *type = cudaMemoryTypeUnregistered;
    auto after = regions.lower_bound(end);
    if (after == regions.begin())
        return true;
    const auto &[region_start, region] = *--after;
    if (region_start + region.bytes <= first)
        return true;
    *type = region.type;
    return region_start <= first && end <= region_start + region.bytes;
}

static void *allocate(cudaMemoryType type, size_t bytes) {
    size_t mapped_bytes = (bytes / PAGE_BYTES + 1) * PAGE_BYTES;
    char *mapping = map_guarded(mapped_bytes), *start = mapping + (mapped_bytes - bytes) / 256 * 256;
    /* Huge pages make it cheap to change the protection, which happens at every wait. */
    madvise(mapping, mapped_bytes, MADV_HUGEPAGE);
    memset(mapping, POISON, mapped_bytes);
    ASAN_POISON_MEMORY_REGION(mapping, mapped_bytes);
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    protect(regions[start] = {type, bytes, mapping, mapped_bytes}, false);
    return start;
}

static void check_untouched(const char *first, const char *end) {
    for (const char *at = first; at < end; at++)
        if (*at != (char)POISON)
            fail("something wrote outside an allocation");
}

/* As on a GPU, freeing waits for all streams. */
static cudaError_t release(void *memory, cudaMemoryType type, bool allocated) {
    if (!memory)
        return cudaSuccess;
    auto found = regions.find((const char *)memory);
    if (found == regions.end() || found->second.type != type ||
        (found->second.mapping != nullptr) != allocated)
        fail("memory is freed that was not allocated in that way");
    finish_all_streams();
    Region region = found->second;
    regions.erase(found);
    vram_used -= type == cudaMemoryTypeDevice ? region.bytes : 0;
    if (!allocated) {
        set_pinned(ram_pinned - region.bytes);
    } else {
        protect(region, true);
        ASAN_UNPOISON_MEMORY_REGION(region.mapping, region.mapped_bytes);
        check_untouched(region.mapping, (char *)memory);
        check_untouched((char *)memory + region.bytes, region.mapping + region.mapped_bytes);
        munmap(region.mapping - PAGE_BYTES, region.mapped_bytes + 2 * PAGE_BYTES);
    }
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = settings().vram_bytes;
    *free_bytes = *total_bytes - vram_used;
    return context_status();
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    if (context_status() != cudaSuccess)
        return context_status();
    if (injected_failure("allocate") || bytes > settings().vram_bytes - vram_used)
        return cudaErrorMemoryAllocation;
    vram_used += bytes;
    *memory = bytes > 0 ? allocate(cudaMemoryTypeDevice, bytes) : nullptr;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    return release(memory, cudaMemoryTypeDevice, true);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    if (injected_failure("pin"))
        return cudaErrorMemoryAllocation;
    *memory = allocate(cudaMemoryTypeHost, bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    return release(memory, cudaMemoryTypeHost, true);
}

cudaError_t cudaHostGetDevicePointer(void **mapped, void *memory, unsigned) {
    cudaMemoryType type;
    *mapped = memory;
    return classify(memory, 1, &type) && type == cudaMemoryTypeHost ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned) {
    cudaMemoryType type;
    if (!start || bytes == 0)
        return cudaErrorInvalidValue;
    if (!classify(start, bytes, &type) || type != cudaMemoryTypeUnregistered)
        return cudaErrorHostMemoryAlreadyRegistered;
    if (context_status() != cudaSuccess)
        return context_status();
    if (injected_failure("pin") || ram_pinned + bytes > settings().pin_limit)
        return cudaErrorMemoryAllocation;
    set_pinned(ram_pinned + bytes);
    regions[(const char *)start] = {cudaMemoryTypeHost, bytes, nullptr, 0};
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    return release(start, cudaMemoryTypeHost, false);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
    classify(pointer, 1, &attributes->type);
    return cudaSuccess;
}
