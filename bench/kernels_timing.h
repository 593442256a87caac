/* Times the CPU device's kernels, after checking each against the reference level. */
#ifndef BENCH_KERNELS_TIMING_H
#define BENCH_KERNELS_TIMING_H

#include "kernels/cpu/cpu.h"
#include "kernels/self_test/samples.h"

typedef struct {
    CpuLevel level;
    uint32_t threads;
    RowKind row_kind;
    double seconds; /* to spend on each kernel; its fastest call counts */
    /* Calls take their weights and KV pages from this in turn, so that those come from RAM. */
    uint8_t *ring;
    size_t ring_bytes;
} TimingSetup;

typedef struct {
    double ram_bytes_per_second, float_operations_per_second, integer_operations_per_second;
} MachineLimits;

/* Measures how fast this level can read RAM and multiply. For the reference level, all are zero. */
Status time_limits(const TimingSetup *setup, MachineLimits *limits);
/* Times a matrix product. The rate of bytes counts the weights. */
Status time_product(const TimingSetup *setup, WeightType type, uint32_t rows, uint32_t columns,
                    uint32_t tokens, Rates *rates);
/* Times attention for the last `tokens` of a context, with 32 query heads and 4 KV heads of size 128. The
 * rate of bytes counts the KV cache. */
Status time_attention(const TimingSetup *setup, KvType type, uint32_t context, uint32_t tokens, Rates *rates);

#endif
