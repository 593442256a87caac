/* Products for the GGUF block types that have no codebook and are not in quantised_products.c. Each is
 * unpacked as unpack.h describes. */
#include "kernels/simd/fields.h"
#include "kernels/simd/nibble_levels.h"
#include "kernels/simd/panel.h"

#define BLOCK_TYPES(X)                                                                                       \
    X(TYPE_Q4_1, q4_1, 8 * sizeof(BlockQ4_1), 4, SHAPE_NARROW)                                               \
    X(TYPE_Q5_1, q5_1, 8 * sizeof(BlockQ5_1), 5, SHAPE_NARROW)                                               \
    X(TYPE_MXFP4, mxfp4, 8 * sizeof(BlockMXFP4), 5, SHAPE_NARROW)                                            \
    X(TYPE_Q2_0, q2_0, 4 * sizeof(BlockQ2_0), 4, SHAPE_NARROW)                                               \
    X(TYPE_IQ4_NL, iq4_nl, 8 * sizeof(BlockIQ4_NL), 8, SHAPE_NARROW)                                         \
    X(TYPE_IQ4_XS, iq4_xs, sizeof(BlockIQ4_XS), 8, SHAPE_WIDE)                                               \
    X(TYPE_Q2_K, q2_k, sizeof(BlockQ2_K), 4, SHAPE_SIXTEENS_WITH_MINS)                                       \
    X(TYPE_Q3_K, q3_k, sizeof(BlockQ3_K), 6, SHAPE_SIXTEENS)

/* Loads a word from each of the strip's eight groups, or from as many as fit, starting at group `first`. */
INLINE Words group_words(const uint8_t *words, size_t stride, int first) {
    const void *pieces[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        pieces[i] = words + (first + i) % 8 * stride;
    return bytes_gather(pieces, 4);
}

/* Returns in each factor's lane the word of that factor's group. */
INLINE Words factor_words(const uint8_t *words, size_t stride, int part) {
    return (Words)floats_pick((Floats)group_words(words, stride, part / 2 * LANES),
                              (Ints)(factor_numbers(part) / 2 % LANES));
}

/* Returns the factors of blocks that start with an f16 scale and bias. The min is the bias negated. */
INLINE Floats biased_factors(const uint8_t *strip, size_t block_bytes, int part) {
    Words halves = group_words(strip, block_bytes, part / 2 * LANES);
    return with_offset(floats_load_f16((const uint16_t *)&halves + part % 2 * LANES), 1, -1);
}

INLINE Words codes_q4_1(const uint8_t *strip, int at) {
    return block_nibbles(strip + offsetof(BlockQ4_1, nibbles), sizeof(BlockQ4_1), at);
}

INLINE Floats factors_q4_1(const uint8_t *strip, int part) {
    return biased_factors(strip, sizeof(BlockQ4_1), part);
}

INLINE Words codes_q5_1(const uint8_t *strip, int at) {
    return block_nibbles(strip + offsetof(BlockQ5_1, nibbles), sizeof(BlockQ5_1), at) |
           bytes_of_bits(strip + offsetof(BlockQ5_1, high_bits), sizeof(BlockQ5_1), at, 16);
}

INLINE Floats factors_q5_1(const uint8_t *strip, int part) {
    return biased_factors(strip, sizeof(BlockQ5_1), part);
}

INLINE Words codes_mxfp4(const uint8_t *strip, int at) {
    return codes_from_fp4(block_nibbles(strip + offsetof(BlockMXFP4, nibbles), sizeof(BlockMXFP4), at));
}

INLINE Floats factors_mxfp4(const uint8_t *strip, int part) {
    /* The exponent byte moves into a float's exponent field. */
    return with_offset((Floats)(factor_words(strip, sizeof(BlockMXFP4), part) << 24 >> 1), 0.5f,
                       FP4_CODE_OFFSET);
}

/* Each lane takes one byte, and moves its four bit pairs to the bottoms of its four bytes. */
INLINE Words codes_q2_0(const uint8_t *strip, int at) {
    const uint8_t *pairs = strip + at / 64 * sizeof(BlockQ2_0) + offsetof(BlockQ2_0, pairs);
    Words codes = lanes_pick(pairs, run_numbers(at % 64, 4));
    codes |= codes << 12;
    return (codes | codes << 6) & 3 * EACH_BYTE;
}

/* A block's scale serves two groups of 32. The codes exceed their values by 1, so it is their min as well. */
INLINE Floats factors_q2_0(const uint8_t *strip, int part) {
    FourWords doubled = {0};
    UNROLL
    for (int i = 0; i < 4; i++)
        doubled[i] = load_u16(strip + i * sizeof(BlockQ2_0)) * 0x10001u;
    return floats_double_f16((EightHalves)doubled, part);
}

INLINE Words codes_iq4_nl(const uint8_t *strip, int at) {
    return codes_from_iq4(codes_q4_0(strip, at));
}

INLINE Floats factors_iq4_nl(const uint8_t *strip, int part) {
    return block_factors(strip, sizeof(BlockIQ4_NL), part, BYTE_CODE_OFFSET);
}

INLINE Words codes_iq4_xs(const uint8_t *strip, int at) {
    return codes_from_iq4(block_nibbles(strip + offsetof(BlockIQ4_XS, nibbles), 16, at));
}

INLINE Floats factors_iq4_xs(const uint8_t *strip, int part) {
    Words g = factor_numbers(part) / 2;
    Words low = words_splat(load_u32(strip + offsetof(BlockIQ4_XS, group_nibbles))) >> g * 4 & 15;
    Words high = words_splat(load_u32(strip)) >> (12 + g * 2) & 0x30;
    return with_offset(floats_from_words((low | high) - 32) * splat_half(load_u16(strip)), 1,
                       BYTE_CODE_OFFSET);
}

/* Moves bit `from` of each byte to bit `to`, and keeps `mask` of each byte. */
INLINE Words move_bits(Words bytes, Words from, uint32_t to, uint32_t mask) {
    return high_code_bits(bytes, from + 4 - to, mask * EACH_BYTE);
}

INLINE Words codes_q2_k(const uint8_t *strip, int at) {
    Words pairs = bytes_of_runs(strip + offsetof(BlockQ2_K, pairs) + at / 128 * 32, 0, at);
    return move_bits(pairs, run_numbers(at, 32) % 4 * 2, 0, 3);
}

INLINE Floats factors_q2_k(const uint8_t *strip, int part) {
    int mins = part >= FACTORS / LANES ? 1 : 0; /* the sixteen mins follow the sixteen scales */
    Words groups = lanes_pick(strip, factor_numbers(part) % FACTORS);
    Floats scales = floats_repeat_f16_pair(strip + offsetof(BlockQ2_K, scale));
    return floats_from_words(mins ? groups >> 4 : groups & 15) *
           floats_spread(scales, (Ints)words_splat(mins));
}

/* The codes are multiplied by 8, which centres them on 32 like those of Q6_K. The factors divide by 8. */
INLINE Words codes_q3_k(const uint8_t *strip, int at) {
    Words pairs = bytes_of_runs(strip + offsetof(BlockQ3_K, pairs) + at / 128 * 32, 0, at);
    Words run = run_numbers(at, 32);
    return move_bits(pairs, run % 4 * 2, 3, 0x18) | move_bits(bytes_of_runs(strip, 0, at), run, 5, 0x20);
}

INLINE Floats factors_q3_k(const uint8_t *strip, int part) {
    enum { LAST = sizeof(BlockQ3_K) - 16 };
    Words g = factor_numbers(part);
    Words low = lanes_pick(strip + LAST, offsetof(BlockQ3_K, group_nibbles) - LAST + g % 8) >> g / 8 * 4 & 15;
    Words high = lanes_pick(strip + LAST, offsetof(BlockQ3_K, group_pairs) - LAST + g % 4) >> g / 4 * 2 & 3;
    return floats_from_words((low | high << 4) - 32) *
           (splat_half(load_u16(strip + offsetof(BlockQ3_K, scale))) / 8);
}

#define DEFINE_KERNELS(...) DEFINE_PRODUCTS(stream_blocks, pack_by_rows, __VA_ARGS__)
BLOCK_TYPES(DEFINE_KERNELS)

void LEVEL_NAME(fill_block_products)(Kernels *kernels) {
    BLOCK_TYPES(SET_PRODUCTS)
}
