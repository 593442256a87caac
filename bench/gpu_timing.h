/* Times a GPU's kernels by its own clock, after checking each against the CPU. */
#ifndef BENCH_GPU_TIMING_H
#define BENCH_GPU_TIMING_H

#include "bench/kernels_timing.h"
#include "kernels/gpu.h"

enum { MAX_TIMER_BLOCKS = 16 };

typedef struct {
    Gpu *gpu;
    Device *cpu;
    /* Calls take their weights and KV pages from this in turn, so that those come from VRAM, not a cache. */
    DeviceMemory *ring;
    size_t ring_bytes;
    /* What the measurement in progress has allocated. */
    void *host[MAX_TIMER_BLOCKS];
    DeviceMemory *vram[MAX_TIMER_BLOCKS];
    size_t host_count, vram_count;
} GpuTimer;

/* Close the timer even if this fails. */
Status gpu_timer_open(GpuTimer *timer, uint32_t number, size_t ring_bytes, uint32_t max_columns);
void gpu_timer_close(GpuTimer *timer);

/* The bytes that a large copy within VRAM reads and writes. */
Status gpu_time_memory(GpuTimer *timer, double *bytes_per_second);
/* The bytes are the weights'. The time includes encoding the input. */
Status gpu_time_product(GpuTimer *timer, WeightType type, uint32_t rows, uint32_t columns, uint32_t tokens,
                        Rates *rates);
/* As time_attention, with an f16 cache. */
Status gpu_time_attention(GpuTimer *timer, uint32_t context, uint32_t tokens, Rates *rates);

#endif
