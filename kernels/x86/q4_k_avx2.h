/* The arithmetic of kernels/simd/q4_k_stream.h for AVX2. A strip's codes are eight vectors. In the first
 * four, the 64-bit lane p belongs to group 2p, and in the last four to group 2p + 1. So four vectors are
 * added as 16-bit sums before they meet their integer scales, and the whole strip is converted to floats
 * once. */
#ifndef KERNELS_X86_Q4_K_AVX2_H
#define KERNELS_X86_Q4_K_AVX2_H

/* One block's codes take half of the sixteen registers, so rows go one at a time. */
enum { REGROUPED_ROWS = 1, REGROUPED_TOKENS = 4 };

typedef struct {
    Words codes[2][4];
    Words group_scales[2]; /* 16-bit integers, in the lanes of their codes */
    Floats scale, mins;
} RegroupedBlock;

typedef struct {
    Words codes[2][4];
    Floats scale, sums;
} RegroupedInput;

INLINE __m256i load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const void *)high, (const void *)low);
}

/* Takes four runs of 32 bytes. Vector j gets bytes 8j to 8j + 7 of each run. */
INLINE void transpose_eights(Words out[4], const uint8_t *from, size_t stride) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        const uint8_t *start = from + 16 * half;
        __m256i even = load_halves(start, start + 2 * stride);
        __m256i odd = load_halves(start + stride, start + 3 * stride);
        out[2 * half] = (Words)_mm256_unpacklo_epi64(even, odd);
        out[2 * half + 1] = (Words)_mm256_unpackhi_epi64(even, odd);
    }
}

INLINE void regroup_input(RegroupedInput *regrouped, const Strip *input) {
    UNROLL
    for (int odd = 0; odd < 2; odd++)
        transpose_eights(regrouped->codes[odd], (const uint8_t *)input->codes + 32 * odd, 64);
    regrouped->scale = floats_splat(input->groups[0].scale);
    regrouped->sums = __builtin_shufflevector(floats_load(input->groups), floats_load(input->groups + 4), 1,
                                              3, 5, 7, 9, 11, 13, 15);
}

/* Returns the groups' eight scales and then their eight mins as bytes, in both halves of the vector. The
 * first four groups keep six bits in one byte of the header. The others have a nibble in the header's last
 * word, and their top two bits above those six. */
INLINE Words scales_and_mins(const BlockQ4_K *block) {
    const Words shifts = {0, 0, 0, 4, 0, 0, 0, 4};
    const Words low_mask = {0x3f3f3f3f, LOW_NIBBLES, 0x3f3f3f3f, LOW_NIBBLES,
                            0x3f3f3f3f, LOW_NIBBLES, 0x3f3f3f3f, LOW_NIBBLES};
    const Words top_mask = {0, 0x30303030, 0, 0x30303030, 0, 0x30303030, 0, 0x30303030};
    __m256i header = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)block));
    Words low = (Words)_mm256_shuffle_epi32(header, _MM_SHUFFLE(3, 2, 3, 1));
    Words top = (Words)_mm256_shuffle_epi32(header, _MM_SHUFFLE(2, 2, 1, 1));
    return (low >> shifts & low_mask) | (top >> 2 & top_mask);
}

INLINE RegroupedBlock regroup_block(const BlockQ4_K *block) {
    RegroupedBlock weights;
    Words nibbles[4];
    transpose_eights(nibbles, block->nibbles, 32);
    UNROLL
    for (int v = 0; v < 4; v++) {
        weights.codes[0][v] = nibbles[v] & LOW_NIBBLES;
        weights.codes[1][v] = nibbles[v] >> 4 & LOW_NIBBLES;
    }
    /* An index of 0x80 picks a zero, so these shuffles also widen the bytes. */
    Words bytes = scales_and_mins(block);
    Words lanes = (Words)lane_numbers();
    weights.group_scales[0] = bytes_shuffle(bytes, (lanes & 6) * 0x10001 | 0x80008000);
    weights.group_scales[1] = bytes_shuffle(bytes, (lanes | 1) * 0x10001 | 0x80008000);
    Floats mins = floats_from_ints((Ints)bytes_shuffle(bytes, (lanes + 8) | 0x80808000));
    Floats pair = floats_repeat_f16_pair(block);
    weights.scale = _mm256_moveldup_ps(pair);
    weights.mins = mins * _mm256_movehdup_ps(pair);
    return weights;
}

INLINE Floats add_block(Floats sums, const RegroupedBlock *weights, const RegroupedInput *input) {
    Ints dots = {0};
    UNROLL
    for (int odd = 0; odd < 2; odd++) {
        Ints partial = {0};
        UNROLL
        for (int v = 0; v < 4; v++)
            partial = dot_step(partial, weights->codes[odd][v], input->codes[odd][v], 4);
        dots += (Ints)_mm256_madd_epi16((__m256i)partial, (__m256i)weights->group_scales[odd]);
    }
    sums = _mm256_fnmadd_ps(weights->mins, input->sums, sums);
    return floats_fma(floats_from_ints(dots), weights->scale * input->scale, sums);
}

INLINE void store_totals(float out[REGROUPED_ROWS], const Floats sums[REGROUPED_ROWS]) {
    UNROLL
    for (int r = 0; r < REGROUPED_ROWS; r++)
        out[r] = floats_sum(sums[r]);
}

#endif
