/* Products for the commonest block types, whose packing is unrolled in full. */
#include "kernels/simd/panel.h"
#include "kernels/simd/q4_k.h"
#if defined(LEVEL_AVX2) || defined(LEVEL_AVX512)
#include "kernels/simd/q4_k_stream.h"
#endif

INLINE void stream(Format format, const Tile *tile) {
#if defined(LEVEL_AVX2) || defined(LEVEL_AVX512)
    if (format.type == TYPE_Q4_K && tile->matrix->columns <= MAX_REGROUPED_COLUMNS) {
        stream_q4_k_regrouped(tile);
        return;
    }
#endif
    stream_blocks(format, tile);
}

/* Fills vector `v` of a panel's strip from one strip of each of LANES rows. */
INLINE void pack(Format format, PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {
    if (format.type == TYPE_Q4_K) {
        pack_q4_k_directly(panel, v, rows);
        return;
    }
    Words block[LANES];
    UNROLL
    for (int at = 0; at < STRIP_VALUES; at += VECTOR_BYTES) {
        UNROLL
        for (int r = 0; r < LANES; r++)
            block[r] = format.codes(rows[r], at);
        words_transpose(block);
        UNROLL
        for (int i = 0; i < LANES; i++)
            panel->codes[at / 4 + i][v] = block[i];
    }
    UNROLL
    for (int part = 0; part < FACTORS / LANES; part++) {
        UNROLL
        for (int r = 0; r < LANES; r++)
            block[r] = (Words)format.factors(rows[r], part);
        words_transpose(block);
        UNROLL
        for (int i = 0; i < LANES; i++)
            panel->factors[part * LANES + i][v] = (Floats)block[i];
    }
}

#define DEFINE_KERNELS(...) DEFINE_PRODUCTS(stream, pack, __VA_ARGS__)
QUANTISED_TYPES(DEFINE_KERNELS)

void LEVEL_NAME(fill_quantised_products)(Kernels *kernels) {
    QUANTISED_TYPES(SET_PRODUCTS)
}
