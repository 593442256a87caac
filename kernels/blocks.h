/* The layouts of quantised blocks, and 16-bit floats. Every field is bytes, so that a block may lie
 * at any address. */
#ifndef KERNELS_BLOCKS_H
#define KERNELS_BLOCKS_H

#include <stdint.h>
#include <string.h>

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

/* Bit g of high_bits[i] tops code i of group g. */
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

_Static_assert(sizeof(BlockQ8_0) == 34, "Q8_0 block size");
_Static_assert(sizeof(BlockQ4_0) == 18, "Q4_0 block size");
_Static_assert(sizeof(BlockQ5_0) == 22, "Q5_0 block size");
_Static_assert(sizeof(BlockQ4_K) == 144, "Q4_K block size");
_Static_assert(sizeof(BlockQ5_K) == 176, "Q5_K block size");
_Static_assert(sizeof(BlockQ6_K) == 210, "Q6_K block size");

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

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_from_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude < 0x400)
        return (float)magnitude * (sign ? -0x1p-24f : 0x1p-24f);
    uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

/* Rounds to nearest, ties to even. */
static inline uint16_t half_from_float(float value) {
    uint32_t bits = load_u32(&value), sign = (bits >> 16) & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00);
    if (magnitude >= 0x47800000)
        return (uint16_t)(sign | 0x7c00);
    if (magnitude < 0x38800000) {
        /* Beside 0.5, a float's last bit is worth that of a subnormal half, so the addition rounds. */
        float shifted = float_from_bits(magnitude) + 0.5f;
        return (uint16_t)(sign | (load_u32(&shifted) & 0x7ff));
    }
    magnitude += 0xfff + ((magnitude >> 13) & 1);
    return (uint16_t)(sign | ((magnitude >> 13) - ((127 - 15) << 10)));
}

#endif
