/* Turns the nibbles of FP4 and IQ4, whose levels are unevenly spaced, into codes that dot_step takes. */
#ifndef KERNELS_SIMD_NIBBLE_LEVELS_H
#define KERNELS_SIMD_NIBBLE_LEVELS_H

#include "kernels/simd/vector.h"
#include "kernels/types/codebooks.h"

typedef int8_t Levels __attribute__((vector_size(16)));

/* value = (code - FP4_CODE_OFFSET) / 2, in five bits */
enum { FP4_CODE_OFFSET = 12 };

INLINE Words codes_from_fp4(Words nibbles) {
    Levels levels = (Levels){FP4_LEVELS} + FP4_CODE_OFFSET;
    return bytes_pick(&levels, nibbles);
}

INLINE Words codes_from_iq4(Words nibbles) {
    Levels levels = (Levels){IQ4_LEVELS} ^ (int8_t)BYTE_CODE_OFFSET;
    return bytes_pick(&levels, nibbles);
}

#endif
