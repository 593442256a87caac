/* Multiplies a row that stream.h has unpacked by several decoded tokens. Unpacked rows differ only in their
 * shape and in the bits of their codes, so a few kernels serve every quantised type. */
#include "kernels/simd/stream.h"

/* This many tokens have their sums in registers at once. AVX2 has half as many registers as the others. */
enum { BLOCK_TOKENS = LANES == 8 ? 3 : 4 };

INLINE Words unpacked_codes(const uint8_t *strip, int at) {
    return words_load(strip + at);
}

INLINE void multiply_block(Format format, int tokens, const Tile *tile, uint32_t row, uint32_t first) {
    const UnpackedStrip *unpacked = tile->workspace;
    size_t strips = divide_up(tile->matrix->columns, STRIP_VALUES);
    RowSums sums[BLOCK_TOKENS];
    const Strip *inputs[BLOCK_TOKENS];
    UNROLL
    for (int t = 0; t < tokens; t++) {
        sums[t] = (RowSums){0};
        inputs[t] = tile->inputs[first + t];
    }
    for (size_t s = 0; s < strips; s++) {
        UNROLL
        for (int t = 0; t < tokens; t++)
            stream_strip(format, &sums[t], (const uint8_t *)unpacked[s].codes, unpacked[s].factors,
                         inputs[t] + s);
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        tile->out[first + t][row] = stream_total(format, &sums[t]);
}

INLINE void multiply_tokens(int bits, BlockShape shape, const Tile *tile, uint32_t row, uint32_t first,
                            uint32_t end) {
    Format format = {.bits = bits, .shape = shape, .codes = unpacked_codes};
    for (; first + BLOCK_TOKENS <= end; first += BLOCK_TOKENS)
        multiply_block(format, BLOCK_TOKENS, tile, row, first);
    for (; first + 2 <= end; first += 2)
        multiply_block(format, 2, tile, row, first);
    if (first < end)
        multiply_block(format, 1, tile, row, first);
}

#define DEFINE_PRODUCT(name, bits, shape)                                                                    \
    static void name(const Tile *tile, uint32_t row, uint32_t first, uint32_t end) {                         \
        multiply_tokens(bits, shape, tile, row, first, end);                                                 \
    }

/* stream_strip treats all the shapes with a scale for 32 codes alike, and all their codes of under 8 bits. */
DEFINE_PRODUCT(multiply_short_codes, 4, SHAPE_NARROW)
DEFINE_PRODUCT(multiply_bytes, 8, SHAPE_NARROW)
DEFINE_PRODUCT(multiply_sixteens_of_6_bits, 6, SHAPE_SIXTEENS)
DEFINE_PRODUCT(multiply_sixteens_of_7_bits, 7, SHAPE_SIXTEENS)
DEFINE_PRODUCT(multiply_sixteens_with_mins, 4, SHAPE_SIXTEENS_WITH_MINS)

UnpackedProduct *LEVEL_NAME(unpacked_product)(int bits, BlockShape shape) {
    if (shape == SHAPE_SIXTEENS_WITH_MINS)
        return multiply_sixteens_with_mins;
    if (shape == SHAPE_SIXTEENS)
        return bits == 6 ? multiply_sixteens_of_6_bits : multiply_sixteens_of_7_bits;
    return bits == 8 ? multiply_bytes : multiply_short_codes;
}
