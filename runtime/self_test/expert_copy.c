#include "runtime/self_test/expert_copy.h"

#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "cache/loader.h"
#include "io/base/region.h"

#define TYPICAL_EXPERT_BYTES (3 * MIB)

typedef struct {
    Gpu *gpu;
    Region ram;
    bool pinned;
    DeviceMemory *vram; /* twice as large */
} CopyMemory;

/* Where the driver refuses to pin, the cache does without too. */
static Status take_memory(CopyMemory *memory, size_t bytes) {
    Gpu *gpu = memory->gpu;
    TRY(region_map(bytes, &memory->ram));
    TRY(gpu->ops->allocate(gpu, 2 * memory->ram.size, &memory->vram));
    memory->pinned = gpu->ops->pin(gpu, memory->ram.data, memory->ram.size) == STATUS_OK;
    return STATUS_OK;
}

static void release_memory(CopyMemory *memory) {
    Gpu *gpu = memory->gpu;
    if (memory->pinned)
        gpu->ops->unpin(gpu, memory->ram.data);
    gpu->ops->release(gpu, memory->vram);
    region_unmap(&memory->ram);
}

/* The bytes change queue twice, as an expert's do, so a wait between the queues that fails shows too. */
static Status send_and_fetch(const CopyMemory *memory, Difference *difference) {
    Gpu *gpu = memory->gpu;
    const GpuOps *ops = gpu->ops;
    Region ram = memory->ram;
    DeviceMemory *second = (DeviceMemory *)((char *)memory->vram + ram.size);
    uint64_t sent = XXH3_64bits(ram.data, ram.size);
    ops->copy_in(gpu, GPU_COPY, memory->vram, ram.data, ram.size);
    GpuMark arrived = ops->mark(gpu, GPU_COPY);
    ops->hold_until(gpu, GPU_COMPUTE, arrived);
    ops->copy_within(gpu, GPU_COMPUTE, second, memory->vram, ram.size);
    ops->hold_until(gpu, GPU_COPY, ops->mark(gpu, GPU_COMPUTE));
    TRY(ops->wait_for(gpu, arrived));
    memset(ram.data, 0, ram.size);
    ops->copy_out(gpu, GPU_COPY, ram.data, second, ram.size);
    TRY(ops->wait_for(gpu, ops->mark(gpu, GPU_COPY)));
    difference->text[0] = '\0';
    if (XXH3_64bits(ram.data, ram.size) != sent)
        snprintf(difference->text, sizeof difference->text, "%s came back from VRAM changed",
                 size_text(ram.size).text);
    return STATUS_OK;
}

static void fill_at_random(Region ram) {
    sample_floats(&(uint64_t){0}, (float *)ram.data, ram.size / sizeof(float));
}

Status check_expert_copy(Gpu *gpu, const ExpertLayout *layout, ReadQueue *queue, Difference *difference) {
    CopyMemory memory = {.gpu = gpu};
    const uint8_t *extents[MAX_EXPERT_EXTENTS];
    Status status = take_memory(&memory, layout ? layout->largest_slot : TYPICAL_EXPERT_BYTES);
    if (status == STATUS_OK) {
        /* A read that fails is no fault of the GPU's, and is left for the pass that needs the expert to
         * report. */
        if (!layout || expert_read(queue, layout_layer(layout, 0), 0, memory.ram.data, extents) != STATUS_OK)
            fill_at_random(memory.ram);
        status = send_and_fetch(&memory, difference);
    }
    release_memory(&memory);
    return status;
}
