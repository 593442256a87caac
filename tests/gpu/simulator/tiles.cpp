#include <mma.h>

#include "tests/gpu/simulator/sim.h"

bool sim::use_tile(const void *tile, size_t stride_bytes) {
    if ((uintptr_t)tile % 32 != 0 || stride_bytes % 16 != 0)
        fail("a wmma tile or its stride is misaligned");
    note_collective((uintptr_t)tile + stride_bytes);
    return lane() == HOLDING_LANE;
}

void sim::load_tile(float *to, const void *tile, unsigned stride, TileFormat format, bool by_columns) {
    if (format == TILE_BFLOAT && settings().capability < 80)
        fail("tensor cores take BF16 only from compute capability 8.0");
    for (int line = 0; line < TILE_SIDE; line++) {
        for (int i = 0; i < TILE_SIDE; i++) {
            size_t at = line * stride + i;
            to[by_columns ? i * TILE_SIDE + line : line * TILE_SIDE + i] =
                format == TILE_HALF     ? __half2float(((const half *)tile)[at])
                : format == TILE_BFLOAT ? __bfloat162float(((const __nv_bfloat16 *)tile)[at])
                                        : ((const float *)tile)[at];
        }
    }
}

/* Fragments are whole arrays, so the sanitizers would only make this slow. */
__attribute__((no_sanitize("address", "undefined"))) void
sim::multiply_tiles(float *out, const float *left, const float *right, const float *addend) {
    typedef float Row __attribute__((vector_size(TILE_SIDE * sizeof(float)), aligned(4)));
    for (int row = 0; row < TILE_SIDE; row++) {
        Row sums = ((const Row *)addend)[row];
        for (int i = 0; i < TILE_SIDE; i++)
            sums += left[row * TILE_SIDE + i] * ((const Row *)right)[i];
        ((Row *)out)[row] = sums;
    }
}
