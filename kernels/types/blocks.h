/* The layouts of quantised blocks, and 16-bit floats. Every field is bytes, so that a block may lie
 * at any address. */
#ifndef KERNELS_TYPES_BLOCKS_H
#define KERNELS_TYPES_BLOCKS_H

#include <math.h>
#include <string.h>

#include "kernels/types/types.h"

typedef struct {
    uint8_t bytes[2];
} Half;

/* value = scale * code */
typedef struct {
    Half scale;
    int8_t codes[32];
} BlockQ8_0;

/* value = scale * (code - 8). Low nibbles hold the first 16 codes. */
typedef struct {
    Half scale;
    uint8_t nibbles[16];
} BlockQ4_0;

/* value = scale * (code - 16) */
typedef struct {
    Half scale;
    uint8_t high_bits[4];
    uint8_t nibbles[16];
} BlockQ5_0;

/* Eight groups of 32: value = scale * group scale * code - min_scale * group min. The groups' six-bit
 * scales and mins are packed into `groups`. */
typedef struct {
    Half scale, min_scale;
    uint8_t groups[12];
} HeaderK;

/* Each run of 32 bytes holds one group in its low nibbles and the next in its high ones. */
typedef struct {
    HeaderK header;
    uint8_t nibbles[128];
} BlockQ4_K;

/* Bit g of high_bits[i] is the fifth bit of code i of group g. */
typedef struct {
    HeaderK header;
    uint8_t high_bits[32];
    uint8_t nibbles[128];
} BlockQ5_K;

/* Sixteen groups of 16: value = scale * group scale * (code - 32). Each half of the block has 64 bytes
 * of nibbles (low ones first) and 32 bytes of bit pairs (lowest first). */
typedef struct {
    uint8_t nibbles[128];
    uint8_t high_pairs[64];
    int8_t group_scales[16];
    Half scale;
} BlockQ6_K;

/* value = scale * code + bias, with the codes laid out as in Q4_0 and Q5_0. */
typedef struct {
    Half scale, bias;
    uint8_t nibbles[16];
} BlockQ4_1;

typedef struct {
    Half scale, bias;
    uint8_t high_bits[4];
    uint8_t nibbles[16];
} BlockQ5_1;

/* Sixteen groups of 16: value = scale * group scale * code - min_scale * group min, where a group's byte
 * has its scale in the low nibble. Each run of 32 bytes holds 128 codes, the lowest bit pairs first. */
typedef struct {
    uint8_t groups[16];
    uint8_t pairs[64];
    Half scale, min_scale;
} BlockQ2_K;

/* Sixteen groups of 16: value = scale * (group scale - 32) * (code - 4). The codes' low bits lie as in
 * Q2_K, and their top bits as in Q5_K. The group scales have six bits. */
typedef struct {
    uint8_t high_bits[32];
    uint8_t pairs[64];
    uint8_t group_nibbles[8], group_pairs[4];
    Half scale;
} BlockQ3_K;

/* value = 2^(exponent - 127) * an E2M1 number. Low nibbles hold the first 16 codes. */
typedef struct {
    uint8_t exponent;
    uint8_t nibbles[16];
} BlockMXFP4;

/* value = scale * (code - 1). A byte holds four consecutive codes, the first in its lowest bits. */
typedef struct {
    Half scale;
    uint8_t pairs[16];
} BlockQ2_0;

/* Four groups of 16: value = group scale * an E2M1 number. Of a group's eight bytes, the low nibbles hold the
 * first eight codes. A scale is an E4M3 number. As in llama.cpp, its sign is ignored and none is a NaN:
 * NVFP4_ZERO_SCALE stands for 0. */
typedef struct {
    uint8_t group_scales[4];
    uint8_t nibbles[4][8];
} BlockNVFP4;

enum { NVFP4_ZERO_SCALE = 0x7f };

/* value = scale * IQ4_LEVELS[code] */
typedef BlockQ4_0 BlockIQ4_NL;

/* Eight groups, each laid out as in IQ4_NL: value = scale * (group scale - 32) * IQ4_LEVELS[code] */
typedef struct {
    Half scale;
    uint8_t group_pairs[2], group_nibbles[4];
    uint8_t nibbles[128];
} BlockIQ4_XS;

/* In the types below, an index picks four (IQ3) or eight values from a codebook, and a group's scale s
 * stands for 2s + 1. A set sign bit negates. Where eight values have seven sign bits, the eighth makes the
 * number of negated values even. */

/* Each group of 32 values has a four-bit scale in `group_nibbles`. An index has a ninth bit in
 * `index_bits`. */
typedef struct {
    Half scale;
    uint8_t indices[64];
    uint8_t index_bits[8];
    uint8_t signs[32];
    uint8_t group_nibbles[4];
} BlockIQ3_S;

/* Each group of 32 values has a 32-bit word: four fields of seven sign bits, then a four-bit scale. The
 * block's scale is divided by 4. */
typedef struct {
    Half scale;
    uint8_t indices[64];
    uint8_t words[8][4];
} BlockIQ3_XXS;

/* Each group of 16 values has a four-bit scale. In all IQ2 types the block's scale is divided by 8. */
typedef struct {
    Half scale;
    uint8_t indices[32];
    uint8_t signs[32];
    uint8_t index_pairs[8];
    uint8_t group_nibbles[8];
} BlockIQ2_S;

/* An entry is nine bits of index, then seven signs. */
typedef struct {
    Half scale;
    uint8_t entries[32][2];
    uint8_t group_nibbles[8];
} BlockIQ2_XS;

/* The words are those of IQ3_XXS. */
typedef struct {
    Half scale;
    struct {
        uint8_t indices[4], word[4];
    } groups[8];
} BlockIQ2_XXS;

/* The IQ1 types move each value up by 1/8, or down where a bit is set. Here each index has a nibble: its
 * top three bits, then that bit. A word holds the three-bit scales of four groups of 16, then a nibble
 * of the block's scale. */
typedef struct {
    uint8_t indices[32];
    uint8_t index_nibbles[16];
    uint8_t words[4][2];
} BlockIQ1_M;

/* A group of 32 has a word: the top three bits of four indices, three bits of scale, and the direction. */
typedef struct {
    Half scale;
    uint8_t indices[32];
    uint8_t words[8][2];
} BlockIQ1_S;

_Static_assert(sizeof(BlockQ8_0) == 34, "Q8_0 block size");
_Static_assert(sizeof(BlockQ4_0) == 18, "Q4_0 block size");
_Static_assert(sizeof(BlockQ5_0) == 22, "Q5_0 block size");
_Static_assert(sizeof(BlockQ4_K) == 144, "Q4_K block size");
_Static_assert(sizeof(BlockQ5_K) == 176, "Q5_K block size");
_Static_assert(sizeof(BlockQ6_K) == 210, "Q6_K block size");
_Static_assert(sizeof(BlockQ4_1) == 20, "Q4_1 block size");
_Static_assert(sizeof(BlockQ5_1) == 24, "Q5_1 block size");
_Static_assert(sizeof(BlockQ2_K) == 84, "Q2_K block size");
_Static_assert(sizeof(BlockQ3_K) == 110, "Q3_K block size");
_Static_assert(sizeof(BlockMXFP4) == 17, "MXFP4 block size");
_Static_assert(sizeof(BlockQ2_0) == 18, "Q2_0 block size");
_Static_assert(sizeof(BlockNVFP4) == 36, "NVFP4 block size");
_Static_assert(sizeof(BlockIQ4_XS) == 136, "IQ4_XS block size");
_Static_assert(sizeof(BlockIQ3_S) == 110, "IQ3_S block size");
_Static_assert(sizeof(BlockIQ3_XXS) == 98, "IQ3_XXS block size");
_Static_assert(sizeof(BlockIQ2_S) == 82, "IQ2_S block size");
_Static_assert(sizeof(BlockIQ2_XS) == 74, "IQ2_XS block size");
_Static_assert(sizeof(BlockIQ2_XXS) == 66, "IQ2_XXS block size");
_Static_assert(sizeof(BlockIQ1_M) == 56, "IQ1_M block size");
_Static_assert(sizeof(BlockIQ1_S) == 50, "IQ1_S block size");

static inline uint16_t load_u16(const void *from) {
    uint16_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline uint32_t load_u32(const void *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline uint64_t load_u64(const void *from) {
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_from_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t magnitude = half & 0x7fff;
    /* A subnormal half counts units of 2^-24. Otherwise the exponent changes its bias, and that of an
     * infinity or a NaN (0x7c00 and up) stays all ones. */
    if (magnitude < 0x400)
        return (float)magnitude * (sign ? -0x1p-24f : 0x1p-24f);
    uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

/* Returns 2^(biased - 127). For 0 that is a subnormal float. */
static inline float power_of_two(uint8_t biased) {
    return float_from_bits(biased ? (uint32_t)biased << 23 : 1u << 22);
}

/* Returns element `index` of an array of scales. */
static inline float scale_at(ScaleType type, const uint8_t *values, size_t index) {
    const uint8_t *at = values + index * scale_bytes(type);
    if (type == SCALE_E8M0)
        return *at == 255 ? NAN : power_of_two(*at);
    if (type == SCALE_F16)
        return float_from_half(load_u16(at));
    if (type == SCALE_F32_AMAX)
        return float_from_bits(load_u32(at)) / NVFP4_AMAX_DIVISOR;
    if (type == SCALE_F32_INVERSE)
        return 1 / float_from_bits(load_u32(at));
    return float_from_bits(type == SCALE_F32 ? load_u32(at) : (uint32_t)load_u16(at) << 16);
}

/* Returns the f16 scale of an IQ1_M block, which is spread over the top nibbles of its four words. */
static inline uint16_t iq1_m_scale(const BlockIQ1_M *block) {
    uint64_t words = load_u64(block->words);
    /* The product moves the four nibbles side by side, into its top bits. */
    return (uint16_t)((words >> 12 & 0x000f000f000f000f) * 0x0001001001001000 >> 48);
}

/* Rounds to nearest, ties to even. */
static inline uint16_t half_from_float(float value) {
    uint32_t bits = load_u32(&value);
    uint32_t sign = (bits >> 16) & 0x8000;
    uint32_t magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) /* NaN */
        return (uint16_t)(sign | 0x7e00);
    if (magnitude >= 0x47800000) /* 2^16 and up becomes infinity */
        return (uint16_t)(sign | 0x7c00);
    if (magnitude < 0x38800000) { /* below 2^-14, a half is subnormal */
        /* Beside 0.5, a float's last bit is worth that of a subnormal half, so the addition rounds. */
        float shifted = float_from_bits(magnitude) + 0.5f;
        return (uint16_t)(sign | (load_u32(&shifted) & 0x7ff));
    }
    magnitude += 0xfff + ((magnitude >> 13) & 1);
    return (uint16_t)(sign | ((magnitude >> 13) - ((127 - 15) << 10)));
}

#endif
