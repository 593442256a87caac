/* Helpers that bring the small fields of a block into the lanes of its factors. */
#ifndef KERNELS_SIMD_FIELDS_H
#define KERNELS_SIMD_FIELDS_H

#include "kernels/simd/vector.h"

#define EACH_BYTE 0x01010101u

typedef uint32_t FourWords __attribute__((vector_size(16)));

/* Returns the number of the factor that each lane of vector `part` holds. */
INLINE Words factor_numbers(int part) {
    return (Words)lane_numbers() + (uint32_t)(part * LANES);
}

INLINE Floats floats_from_words(Words v) {
    return floats_from_ints((Ints)v);
}

INLINE Floats splat_half(uint16_t half) {
    return floats_repeat_f16_pair(&(uint32_t){half * 0x10001u});
}

/* Each lane takes the byte sixteen[index], extended with zeros. */
INLINE Words lanes_pick(const uint8_t *sixteen, Words index) {
    return bytes_pick(sixteen, index | 0x80808000);
}

/* Turns pairs of (scale, scale) into gain * (scale, min), for codes that exceed their values by `offset`. */
INLINE Floats with_offset(Floats scales, float gain, int offset) {
    return scales * (floats_from_ints(1 + (lane_numbers() & 1) * (offset - 1)) * gain);
}

#endif
