/* Measures what the host's calls to a GPU cost: launches, waits, copies and pinning. */
#include <math.h>

#include "io/base/region.h"
#include "kernels/self_test/timing.h"

enum {
    CALLS = 256, /* few enough for the driver's queue to take them without blocking */
    ROUNDS = 3,
    BUSY_COPIES = 16, /* keep the GPU at work while the host queues the calls behind them */
    PAGE_BYTES = 4096,
};

#define COPY_BYTES MIB
#define MOST_HOST_BYTES (128 * MIB)

typedef struct {
    Gpu *gpu;
    DeviceMemory *vram;
    size_t vram_bytes;
    Region ram; /* no larger than the VRAM */
} Probe;

static void launch_shortest_kernel(const Probe *probe) {
    Device *device = &probe->gpu->device;
    device->ops->scale(device, (Buffer){.memory = probe->vram, .rows = 1, .columns = 1, .stride = 1}, 1);
}

/* A failure is kept by the GPU, and reported at the end. */
static void finish(Gpu *gpu, GpuQueue queue) {
    (void)gpu->ops->wait_for(gpu, gpu->ops->mark(gpu, queue));
}

static void time_launches(const Probe *probe, GpuCosts *costs) {
    Gpu *gpu = probe->gpu;
    size_t half = probe->vram_bytes / 2;
    for (int i = 0; i < BUSY_COPIES; i++)
        gpu->ops->copy_within(gpu, GPU_COMPUTE, (DeviceMemory *)((char *)probe->vram + half), probe->vram,
                              half);
    GpuMark first = gpu->ops->timed_mark(gpu, GPU_COMPUTE);
    double start = clock_seconds();
    for (int i = 0; i < CALLS; i++)
        launch_shortest_kernel(probe);
    costs->launch_seconds = fmin(costs->launch_seconds, (clock_seconds() - start) / CALLS);
    GpuMark last = gpu->ops->timed_mark(gpu, GPU_COMPUTE);
    finish(gpu, GPU_COMPUTE);
    costs->kernel_seconds = fmin(costs->kernel_seconds, gpu->ops->seconds_between(gpu, first, last) / CALLS);

    start = clock_seconds();
    for (int i = 0; i < CALLS; i++) {
        launch_shortest_kernel(probe);
        (void)gpu->device.ops->wait(&gpu->device);
    }
    costs->sync_seconds = fmin(costs->sync_seconds, (clock_seconds() - start) / CALLS);
}

static double page_copy_seconds(const Probe *probe) {
    double start = clock_seconds();
    for (int i = 0; i < CALLS; i++) {
        probe->gpu->ops->copy_in(probe->gpu, GPU_COPY, probe->vram, probe->ram.data, PAGE_BYTES);
        finish(probe->gpu, GPU_COPY);
    }
    return (clock_seconds() - start) / CALLS;
}

static double copy_rate(const Probe *probe, bool to_gpu) {
    Gpu *gpu = probe->gpu;
    double fastest = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        GpuMark first = gpu->ops->timed_mark(gpu, GPU_COPY);
        for (size_t at = 0; at < probe->ram.size; at += COPY_BYTES) {
            DeviceMemory *vram = (DeviceMemory *)((char *)probe->vram + at);
            size_t bytes = min_u64(COPY_BYTES, probe->ram.size - at);
            if (to_gpu)
                gpu->ops->copy_in(gpu, GPU_COPY, vram, probe->ram.data + at, bytes);
            else
                gpu->ops->copy_out(gpu, GPU_COPY, probe->ram.data + at, vram, bytes);
        }
        GpuMark last = gpu->ops->timed_mark(gpu, GPU_COPY);
        finish(gpu, GPU_COPY);
        fastest = fmin(fastest, gpu->ops->seconds_between(gpu, first, last));
    }
    return (double)probe->ram.size / fastest;
}

static void time_pinned_copies(const Probe *probe, GpuCosts *costs) {
    Gpu *gpu = probe->gpu;
    double start = clock_seconds();
    if (gpu->ops->pin(gpu, probe->ram.data, probe->ram.size) != STATUS_OK)
        return;
    costs->pin_rate = (double)probe->ram.size / (clock_seconds() - start);
    costs->copy_seconds = page_copy_seconds(probe);
    costs->to_gpu_rate = copy_rate(probe, true);
    costs->from_gpu_rate = copy_rate(probe, false);
    gpu->ops->unpin(gpu, probe->ram.data);
}

static Status measure(Probe *probe, GpuCosts *costs) {
    Gpu *gpu = probe->gpu;
    TRY(gpu->ops->allocate(gpu, probe->vram_bytes, &probe->vram));
    TRY(region_map(min_u64(probe->vram_bytes, MOST_HOST_BYTES), &probe->ram));
    TRY(region_populate(probe->ram, 1, NULL));
    *costs = (GpuCosts){.launch_seconds = INFINITY, .kernel_seconds = INFINITY, .sync_seconds = INFINITY};
    costs->unpinned_to_gpu_rate = copy_rate(probe, true);
    time_pinned_copies(probe, costs);
    for (int round = 0; round < ROUNDS; round++)
        time_launches(probe, costs);
    return gpu->device.ops->wait(&gpu->device);
}

Status gpu_measure_costs(const GpuTimer *timer, GpuCosts *costs) {
    Probe probe = {.gpu = timer->gpu, .vram_bytes = round_up(timer->ring_bytes, COPY_BYTES)};
    Status status = measure(&probe, costs);
    timer->gpu->ops->release(timer->gpu, probe.vram);
    region_unmap(&probe.ram);
    return status;
}
