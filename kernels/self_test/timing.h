/* Times a GPU: its products and attention on data that comes from VRAM, and what the host's calls cost. */
#ifndef KERNELS_SELF_TEST_TIMING_H
#define KERNELS_SELF_TEST_TIMING_H

#include "kernels/self_test/kernel_tests.h"

typedef struct {
    Gpu *gpu;
    /* Calls take their weights and KV pages from this much VRAM in turn, so that no cache holds them. */
    size_t ring_bytes;
    /* Rounds are cut short to take about this long on the host's clock. At least one call is made. */
    double seconds;
} GpuTimer;

enum { MAX_TIMED_PRODUCTS = 8 };

/* Times one call of `count` such products, each with weights of its own. The rate counts the weights'
 * bytes, and the time includes encoding the input. */
Status gpu_time_products(const GpuTimer *timer, const ProductCase *product, uint32_t count, Rates *rates);
/* Times one call of attention. The rate counts the KV cache's bytes. */
Status gpu_time_attention(const GpuTimer *timer, const AttentionCase *attention, Rates *rates);
/* Returns the case of the last `tokens` of a context, with Qwen3-30B-A3B's heads and an f16 cache. */
AttentionCase gpu_timed_attention(uint32_t context, uint32_t tokens);
/* Measures VRAM's bandwidth by copying one half of the ring to the other. Bytes read and bytes written
 * both count. */
Status gpu_time_memory(const GpuTimer *timer, double *bytes_per_second);

/* Copies are of about one expert's matrix each. */
typedef struct {
    double launch_seconds; /* that the host spends on one launch */
    double kernel_seconds; /* of the shortest kernel, behind others in the queue */
    double sync_seconds;   /* to launch that kernel into an idle queue and wait for it */
    double copy_seconds;   /* to copy a page from pinned RAM and wait for it */
    double pin_rate;       /* bytes a second, of RAM that has been touched; 0 if pinning was refused */
    double to_gpu_rate, from_gpu_rate; /* bytes a second, with pinned RAM; likewise */
    double unpinned_to_gpu_rate;
} GpuCosts;

Status gpu_measure_costs(const GpuTimer *timer, GpuCosts *costs);

#endif
