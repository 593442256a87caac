/* Quantised products for many tokens (GEMM). A panel is a few strips of PANEL_ROWS rows of weights, unpacked
 * and transposed into the workspace. Each lane is then a row, and each input is one broadcast. The panel
 * stays in the first-level cache while all the tokens are multiplied by it. */
#ifndef KERNELS_SIMD_PANEL_H
#define KERNELS_SIMD_PANEL_H

#include "kernels/simd/stream.h"

typedef struct {
    size_t strip_bytes;
    int bits;
    BlockShape shape;
    /* Fills vector `v` of a panel's strip from one strip of each of LANES rows. */
    void (*pack)(PanelStrip *panel, int v, const uint8_t *const rows[LANES]);
    /* Fills in the factors of a type that keeps its scales in other planes. NULL for the other types. */
    void (*pack_planes)(PanelStrip *panel, int v, const Matrix *matrix, const size_t rows[LANES],
                        size_t strip);
} PanelPacker;

#define PANEL_PACKER(bytes, code_bits, block_shape, pack_strip, pack_factors)                                \
    ((PanelPacker){.strip_bytes = (bytes),                                                                   \
                   .bits = (code_bits),                                                                      \
                   .shape = (block_shape),                                                                   \
                   .pack = (pack_strip),                                                                     \
                   .pack_planes = (pack_factors)})

void LEVEL_NAME(multiply_in_panels)(const Tile *tile, const PanelPacker *packer);

enum { STRIP_VECTORS = sizeof(UnpackedStrip) / VECTOR_BYTES };

/* Transposes vectors `first` to before `end` of LANES unpacked rows into vector `v` of a panel's strip.
 * blocks[b][r] is vector b of row r. */
void LEVEL_NAME(transpose_into_panel)(PanelStrip *panel, int v, Words (*blocks)[LANES], int first, int end);

/* Packs one row at a time, which makes less code than unrolling over the rows. A format without factors
 * leaves them to pack_planes. `codes` is as in consume_block. */
INLINE void pack_with_codes(Format format, PanelStrip *panel, int v, const uint8_t *const rows[LANES],
                            const uint8_t *const codes[LANES]) {
    Words blocks[STRIP_VECTORS][LANES];
    int parts = format.factors ? factor_vectors(format.shape) : 0;
    for (int r = 0; r < LANES; r++) {
        const uint8_t *row = rows[r];
        const uint8_t *row_codes = codes[r];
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

/* DEFINE_PRODUCTS defines the kernels for one row of a list such as QUANTISED_TYPES, and SET_PRODUCTS enters
 * them in `kernels`. */
#define DEFINE_PRODUCTS(stream, pack, type, name, bytes, bits, shape)                                        \
    _Static_assert((bytes) <= MAX_STRIP_BYTES, "a strip fits its padding");                                  \
    static void stream_##name(const Tile *tile) {                                                            \
        stream(FORMAT(type, bytes, bits, shape, codes_##name, factors_##name), tile);                        \
    }                                                                                                        \
    static void pack_##name(PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {                    \
        pack(FORMAT(type, bytes, bits, shape, codes_##name, factors_##name), panel, v, rows);                \
    }                                                                                                        \
    static void gemm_##name(const Tile *tile) {                                                              \
        LEVEL_NAME(multiply_in_panels)(tile, &PANEL_PACKER(bytes, bits, shape, pack_##name, NULL));          \
    }

#define SET_PRODUCTS(type, name, ...)                                                                        \
    kernels->products[type] =                                                                                \
        (ProductKernels){.stream = stream_##name, .gemm = gemm_##name, .gemm_tokens = CODE_GEMM_TOKENS};

#endif
