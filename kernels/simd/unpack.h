/* Unpacks the commonest quantised types into vectors, and defines the terms that all types use.
 *
 * Weights are handled a strip of 256 at a time. A type says how a strip becomes integer "codes" and float
 * "factors", which are its scales and mins. The products in stream.h and panel.h are written once in those
 * terms. */
#ifndef KERNELS_SIMD_UNPACK_H
#define KERNELS_SIMD_UNPACK_H

#include "kernels/simd/vector.h"

/* What the factors mean, and which encoding of the inputs goes with them. */
typedef enum {
    SHAPE_NARROW,   /* (scale, min) for each 32 codes: value = scale * code - min */
    SHAPE_WIDE,     /* the same, with wide inputs */
    SHAPE_SIXTEENS, /* a scale for each 16: value = scale * (code - 2^(bits - 1)), 6 or 7 bits; wide inputs */
    SHAPE_BIASED,   /* as SHAPE_NARROW, for 8-bit codes that have mins whatever BYTE_CODE_OFFSET is */
    SHAPE_SIXTEENS_WITH_MINS, /* sixteen scales, then sixteen mins; wide inputs */
} BlockShape;

INLINE bool is_narrow(BlockShape shape) {
    return shape == SHAPE_NARROW || shape == SHAPE_BIASED;
}

INLINE bool has_sixteens(BlockShape shape) {
    return shape == SHAPE_SIXTEENS || shape == SHAPE_SIXTEENS_WITH_MINS;
}

enum { FACTORS = 16, LOW_NIBBLES = 0x0f0f0f0f };

enum { PANEL_VECTORS = 2, PANEL_ROWS = PANEL_VECTORS * LANES };

/* One strip of PANEL_ROWS rows, with a row in each lane. */
typedef struct {
    Words codes[STRIP_VALUES / 4][PANEL_VECTORS];
    Floats factors[2 * FACTORS][PANEL_VECTORS];
} PanelStrip;

INLINE int factor_vectors(BlockShape shape) {
    return (shape == SHAPE_SIXTEENS_WITH_MINS ? 2 : 1) * FACTORS / LANES;
}

/* Each row has the type, its name here, the bytes of a strip, the bits of a code, and its shape. Each type
 * has two functions:
 *
 *   Words codes_NAME(strip, at)        the codes from `at` on, as dot_step takes them
 *   Floats factors_NAME(strip, part)   the factors from part * LANES on */
#define QUANTISED_TYPES(X)                                                                                   \
    X(TYPE_Q8_0, q8_0, 8 * sizeof(BlockQ8_0), 8, SHAPE_NARROW)                                               \
    X(TYPE_Q4_0, q4_0, 8 * sizeof(BlockQ4_0), 4, SHAPE_NARROW)                                               \
    X(TYPE_Q5_0, q5_0, 8 * sizeof(BlockQ5_0), 5, SHAPE_NARROW)                                               \
    X(TYPE_Q4_K, q4_k, sizeof(BlockQ4_K), 4, SHAPE_WIDE)                                                     \
    X(TYPE_Q5_K, q5_k, sizeof(BlockQ5_K), 5, SHAPE_WIDE)                                                     \
    X(TYPE_Q6_K, q6_k, sizeof(BlockQ6_K), 6, SHAPE_SIXTEENS)

/* Cuts the strip into runs of `run` codes, and returns the number of the run that each lane belongs to, in
 * the vector of codes from `at` on. */
INLINE Words run_numbers(int at, uint32_t run) {
    return ((Words)lane_numbers() * 4 + (uint32_t)at) / run;
}

/* Moves bit `from` of each byte to bit 4, and keeps `mask`. */
INLINE Words high_code_bits(Words bytes, Words from, uint32_t mask) {
#if defined(LEVEL_AVX512)
    return (Words)_mm512_rorv_epi32((__m512i)bytes, (__m512i)((from - 4) & 31)) & mask;
#else
    return ((int)from[0] < 4 ? bytes << (4 - from[0]) : bytes >> (from[0] - 4)) & mask;
#endif
}

/* Returns the codes of blocks of 32 whose 16 bytes hold the first half in their low nibbles. */
INLINE Words block_nibbles(const uint8_t *first, size_t block_bytes, int at) {
    return bytes_of_doubled_runs(first, block_bytes, at) >> (run_numbers(at, 16) % 2 * 4) & LOW_NIBBLES;
}

/* Returns codes that are stored as consecutive nibbles, the low one first. */
INLINE Words codes_of_nibbles(const uint8_t *strip, int at) {
    Words bytes = bytes_widen(strip + at / 2);
    return (bytes | bytes << 4) & LOW_NIBBLES;
}

/* Returns the factors of blocks that start with their scale, and whose codes exceed their values by
 * `offset`. */
INLINE Floats block_factors(const uint8_t *strip, size_t block_bytes, int part, int offset) {
    /* The scales are gathered in scalar registers, whose units are otherwise idle. */
    uint64_t fours[2] = {0};
    FOR_BLOCK (four, 2, i, 4)
        fours[four] |= (uint64_t)load_u16(strip + (4 * four + i) * block_bytes) << 16 * i;
    EightHalves scales = (EightHalves)(uint64_t __attribute__((vector_size(16)))){fours[0], fours[1]};
    return floats_double_f16(scales, part) * floats_from_ints(1 + (lane_numbers() & 1) * (offset - 1));
}

INLINE Words codes_q8_0(const uint8_t *strip, int at) {
    return bytes_of_runs(strip + offsetof(BlockQ8_0, codes), sizeof(BlockQ8_0), at) ^
           BYTE_CODE_OFFSET * 0x01010101u;
}

INLINE Floats factors_q8_0(const uint8_t *strip, int part) {
    return block_factors(strip, sizeof(BlockQ8_0), part, BYTE_CODE_OFFSET);
}

INLINE Words codes_q4_0(const uint8_t *strip, int at) {
    return block_nibbles(strip + offsetof(BlockQ4_0, nibbles), sizeof(BlockQ4_0), at);
}

INLINE Floats factors_q4_0(const uint8_t *strip, int part) {
    return block_factors(strip, sizeof(BlockQ4_0), part, 8);
}

INLINE Words codes_q5_0(const uint8_t *strip, int at) {
    return block_nibbles(strip + offsetof(BlockQ5_0, nibbles), sizeof(BlockQ5_0), at) |
           bytes_of_bits(strip + offsetof(BlockQ5_0, high_bits), sizeof(BlockQ5_0), at, 16);
}

INLINE Floats factors_q5_0(const uint8_t *strip, int part) {
    return block_factors(strip, sizeof(BlockQ5_0), part, 16);
}

INLINE Words k_nibbles(const uint8_t *nibbles, int at) {
    return bytes_of_runs(nibbles + at / 64 * 32, 0, at) >> (run_numbers(at, 32) % 2 * 4) & LOW_NIBBLES;
}

INLINE Words codes_q4_k(const uint8_t *strip, int at) {
    return k_nibbles(strip + offsetof(BlockQ4_K, nibbles), at);
}

INLINE Floats factors_q4_k(const uint8_t *strip, int part) {
    /* The first four groups keep six bits in one byte of the header. The others have a nibble in one
     * byte (picked into bits 0-7) and their top two bits in another (picked into bits 8-15). */
    static const uint32_t picks[FACTORS] = {
        0x80808004, 0x80808008, 0x80808005, 0x80808009, 0x80808006, 0x8080800a, 0x80808007, 0x8080800b,
        0x8080040c, 0x8080080c, 0x8080050d, 0x8080090d, 0x8080060e, 0x80800a0e, 0x8080070f, 0x80800b0f,
    };
    static const uint32_t shifts[FACTORS] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 0, 4, 0, 4, 0, 4};
    static const uint32_t masks[FACTORS] = {63, 63, 63, 63, 63, 63, 63, 63, 15, 15, 15, 15, 15, 15, 15, 15};
    int first = part * LANES;
    Words six = bytes_pick(strip, words_load(picks + first));
    Words mask = words_load(masks + first);
    if (first + LANES <= 8)
        six &= mask;
    else
        six = (six >> words_load(shifts + first) & mask) | (six >> 10 & ~mask);
    return floats_from_ints((Ints)six) * floats_repeat_f16_pair(strip);
}

INLINE Words codes_q5_k(const uint8_t *strip, int at) {
    Words high = bytes_of_runs(strip + offsetof(BlockQ5_K, high_bits), 0, at);
    return k_nibbles(strip + offsetof(BlockQ5_K, nibbles), at) |
           high_code_bits(high, run_numbers(at, 32), 0x10101010);
}

INLINE Floats factors_q5_k(const uint8_t *strip, int part) {
    return factors_q4_k(strip, part);
}

INLINE Words codes_q6_k(const uint8_t *strip, int at) {
    Words low = words_load(strip + at / 128 * 64 + at % 64) >> (at / 64 % 2 * 4) & LOW_NIBBLES;
    Words high = bytes_of_runs(strip + offsetof(BlockQ6_K, high_pairs) + at / 128 * 32, 0, at);
    return low | high_code_bits(high, run_numbers(at, 32) % 4 * 2, 0x30303030);
}

INLINE Floats factors_q6_k(const uint8_t *strip, int part) {
    /* The scale ends the block, so it is loaded with the two bytes before it. */
    Floats pair = floats_repeat_f16_pair(strip + offsetof(BlockQ6_K, scale) - 2);
    return floats_load_i8(strip + offsetof(BlockQ6_K, group_scales) + part * LANES) *
           floats_spread(pair, (Ints)words_splat(1));
}

#endif
