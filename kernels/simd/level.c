/* Fills in one CPU level's kernels, and has the loops that measure that level's peak rates. */
#include "kernels/simd/vector.h"

/* Independent sums keep every multiplier busy despite its latency. Twelve fit in AVX2's registers. */
enum { CHAINS = 12 };

static uint64_t float_ceiling(uint64_t rounds) {
    Floats sums[CHAINS] = {0};
    Floats x = floats_splat(0.5f);
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            sums[i] = floats_fma(x, x, sums[i]);
            PIN(sums[i]);
        }
    }
    return rounds * CHAINS * LANES;
}

static uint64_t integer_ceiling(uint64_t rounds) {
    Ints sums[CHAINS] = {0};
    Words x = words_splat(0x01020304);
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            PIN(x);
            sums[i] = dot_step(sums[i], x, x, 4);
            PIN(sums[i]);
        }
    }
    return rounds * CHAINS * VECTOR_BYTES;
}

static void read_ceiling(const uint8_t *data, size_t bytes) {
    for (size_t at = 0; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        prefetch_near(data, at + STREAM_AHEAD);
        Words line = words_load(data + at);
        PIN(line);
    }
}

void LEVEL_NAME(kernels_fill)(Kernels *kernels) {
    LEVEL_NAME(fill_attention)(kernels);
    LEVEL_NAME(fill_block_products)(kernels);
    LEVEL_NAME(fill_codebook_products)(kernels);
    LEVEL_NAME(fill_float_products)(kernels);
    LEVEL_NAME(fill_nvfp4_products)(kernels);
    LEVEL_NAME(fill_planar_products)(kernels);
    LEVEL_NAME(fill_quantised_products)(kernels);
    LEVEL_NAME(fill_recurrent)(kernels);
    LEVEL_NAME(fill_rows)(kernels);
    kernels->ceilings =
        (Ceilings){.floats = float_ceiling, .integers = integer_ceiling, .read = read_ceiling};
}
