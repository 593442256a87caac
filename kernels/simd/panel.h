/* Quantised products for many tokens. A panel of rows is transposed into the workspace, so that each lane
 * is a row and an input is one broadcast; it stays in the first-level cache while all the tokens pass over
 * it. */
#ifndef KERNELS_SIMD_PANEL_H
#define KERNELS_SIMD_PANEL_H

#include "kernels/simd/stream.h"

typedef struct {
    size_t strip_bytes;
    int bits;
    BlockShape shape;
    /* Fills vector `v` of a panel's strip from one strip of each of LANES rows. */
    void (*pack)(PanelStrip *panel, int v, const uint8_t *const rows[LANES]);
    /* Adds the factors, where they lie in other planes; else NULL. */
    void (*pack_planes)(PanelStrip *panel, int v, const Matrix *matrix, const size_t rows[LANES],
                        size_t strip);
} PanelPacker;

void LEVEL_NAME(multiply_in_panels)(const Tile *tile, const PanelPacker *packer);

/* An unpacked strip is these vectors of codes, then its factors. */
enum { CODE_VECTORS = STRIP_VALUES / VECTOR_BYTES, STRIP_VECTORS = CODE_VECTORS + 2 * FACTORS / LANES };

/* blocks[b][r] is vector b of row r's strip. Takes b from `first` to before `end`. */
void LEVEL_NAME(transpose_into_panel)(PanelStrip *panel, int v, Words (*blocks)[LANES], int first, int end);

/* One row at a time, which takes little code. A format without factors leaves them to pack_planes. `codes` is
 * as in stream_block. */
INLINE void pack_with_codes(Format format, PanelStrip *panel, int v, const uint8_t *const rows[LANES],
                            const uint8_t *const codes[LANES]) {
    Words blocks[STRIP_VECTORS][LANES];
    int parts = format.factors ? factor_vectors(format.shape) : 0;
    for (int r = 0; r < LANES; r++) {
        const uint8_t *row = rows[r], *row_codes = codes[r];
        UNROLL
        for (int b = 0; b < CODE_VECTORS; b++)
            blocks[b][r] = format.codes(row_codes, b * VECTOR_BYTES);
        UNROLL
        for (int part = 0; part < parts; part++)
            blocks[CODE_VECTORS + part][r] = (Words)format.factors(row, part);
    }
    LEVEL_NAME(transpose_into_panel)(panel, v, blocks, 0, CODE_VECTORS + parts);
}

INLINE void pack_by_rows(Format format, PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {
    pack_with_codes(format, panel, v, rows, rows);
}

/* These two turn a row of a list of types into kernels, and into their entry in `kernels`. */
#define DEFINE_PRODUCTS(stream, pack, type, name, bytes, bits, shape)                                        \
    _Static_assert((bytes) <= MAX_STRIP_BYTES, "a strip fits its padding");                                  \
    static void stream_##name(const Tile *tile) {                                                            \
        stream((Format){type, bytes, bits, shape, codes_##name, factors_##name}, tile);                      \
    }                                                                                                        \
    static void pack_##name(PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {                    \
        pack((Format){type, bytes, bits, shape, codes_##name, factors_##name}, panel, v, rows);              \
    }                                                                                                        \
    static void gemm_##name(const Tile *tile) {                                                              \
        LEVEL_NAME(multiply_in_panels)(tile, &(PanelPacker){bytes, bits, shape, pack_##name, NULL});         \
    }

#define SET_PRODUCTS(type, name, ...)                                                                        \
    kernels->products[type] = (ProductKernels){stream_##name, gemm_##name, CODE_GEMM_TOKENS};

#endif
