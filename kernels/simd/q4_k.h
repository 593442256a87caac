/* A shortcut for prompts with Q4_K, which holds most of the weights of most models. It transposes the nibbles
 * while they are still packed, so that half as many vectors are shuffled. */
#ifndef KERNELS_SIMD_Q4_K_H
#define KERNELS_SIMD_Q4_K_H

#include "kernels/simd/unpack.h"

/* Where dot_step takes unsigned bytes, a high nibble is not shifted down. Its code is then 16 times too
 * large, and its scale is divided to match. */
enum { HIGH_NIBBLE_GAIN = BYTE_CODE_OFFSET ? 16 : 1 };

INLINE Words high_nibbles(Words bytes) {
    return HIGH_NIBBLE_GAIN == 16 ? bytes & ~(uint32_t)LOW_NIBBLES : bytes >> 4 & LOW_NIBBLES;
}

INLINE void load_transposed(Words block[LANES], const uint8_t *const rows[LANES], size_t offset) {
    UNROLL
    for (int r = 0; r < LANES; r++)
        block[r] = words_load(rows[r] + offset);
    words_transpose(block);
}

INLINE Floats floats_from_low_halves(Words words) {
    typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2)));
    Halves halves = __builtin_convertvector(words, Halves);
    return floats_load_f16(&halves);
}

INLINE Floats floats_from_byte(Words words, int byte) {
    return floats_from_ints((Ints)(words >> 8 * byte & 0xff));
}

INLINE void pack_q4_k_directly(PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {
    Words block[LANES];
    load_transposed(block, rows, 0);
    Floats scale = floats_from_low_halves(block[0]);
    Floats min_scale = floats_from_low_halves(block[0] >> 16);
    Floats high_scale = scale * (1.f / HIGH_NIBBLE_GAIN);
    Words scales[2] = {block[1] & 0x3f3f3f3f, (block[3] & LOW_NIBBLES) | (block[1] >> 2 & 0x30303030)};
    Words mins[2] = {block[2] & 0x3f3f3f3f, (block[3] >> 4 & LOW_NIBBLES) | (block[2] >> 2 & 0x30303030)};
    UNROLL
    for (int g = 0; g < 8; g++) {
        panel->factors[2 * g][v] = floats_from_byte(scales[g / 4], g % 4) * (g % 2 ? high_scale : scale);
        panel->factors[2 * g + 1][v] = floats_from_byte(mins[g / 4], g % 4) * min_scale;
    }
    UNROLL
    for (int first = 0; first < 32; first += LANES) {
        load_transposed(block, rows, offsetof(BlockQ4_K, nibbles) + 4 * first);
        UNROLL
        for (int i = 0; i < LANES; i++) {
            int quad = (first + i) / 8 * 16 + (first + i) % 8;
            panel->codes[quad][v] = block[i] & LOW_NIBBLES;
            panel->codes[quad + 8][v] = high_nibbles(block[i]);
        }
    }
}

#endif
