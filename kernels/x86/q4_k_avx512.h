/* The arithmetic of kernels/simd/q4_k_stream.h for AVX-512. A strip's codes are four vectors, in each of
 * which lanes 2g and 2g + 1 belong to group g. So one vector gathers all the strip's integer sums, and is
 * converted and scaled once. A quarter of a vector of packed nibbles holds two groups: its first eight bytes
 * give up their low nibbles and its last eight their high ones, and then the two halves are swapped and do so
 * again. */
#ifndef KERNELS_X86_Q4_K_AVX512_H
#define KERNELS_X86_Q4_K_AVX512_H

/* The sums of this many rows and tokens fill half of the registers. */
enum { REGROUPED_ROWS = 4, REGROUPED_TOKENS = 4 };

typedef struct {
    Words codes[4];
    Floats factors; /* each group's scale in an even lane, and its min in the next */
} RegroupedBlock;

typedef struct {
    Words codes[4];
    Floats factors; /* each group's scale in an even lane, and its sum in the next */
} RegroupedInput;

INLINE Words swap_eights(Words bytes) {
    return (Words)_mm512_permute_ps((Floats)bytes, 0x4e);
}

/* Returns all ones in the lanes of the even groups. */
INLINE Ints even_groups(void) {
    return (lane_numbers() & 2) == 0;
}

/* Of the eight quarters of two vectors, returns the even ones if `odd` is 0, and otherwise the odd ones. */
INLINE Words alternate_quarters(Words front, Words back, int odd) {
    if (odd)
        return (Words)_mm512_shuffle_i32x4((__m512i)front, (__m512i)back, 0xdd);
    return (Words)_mm512_shuffle_i32x4((__m512i)front, (__m512i)back, 0x88);
}

INLINE void regroup_input(RegroupedInput *regrouped, const Strip *input) {
    regrouped->factors = floats_load(input->groups);
    UNROLL
    for (int half = 0; half < 2; half++) {
        /* These are the first or the last sixteen codes of each group. */
        Words front = alternate_quarters(words_load(input->codes), words_load(input->codes + 64), half);
        Words back = alternate_quarters(words_load(input->codes + 128), words_load(input->codes + 192), half);
        Words even = alternate_quarters(front, back, 0);
        Words odd = alternate_quarters(front, back, 1);
        regrouped->codes[2 * half] = (Words)floats_select(even_groups(), (Floats)even, (Floats)odd);
        regrouped->codes[2 * half + 1] =
            (Words)floats_select(even_groups(), (Floats)swap_eights(even), (Floats)swap_eights(odd));
    }
}

INLINE RegroupedBlock regroup_block(const BlockQ4_K *block) {
    /* Even groups are in the low nibbles. Odd ones stay in the high nibbles, and their scales are divided to
     * match. */
    Words mask = (Words)~even_groups() ^ LOW_NIBBLES;
    Floats gains =
        floats_select((lane_numbers() & 3) == 2, floats_splat(1.f / HIGH_NIBBLE_GAIN), floats_splat(1));
    RegroupedBlock weights;
    weights.factors = factors_q4_k((const uint8_t *)block, 0) * gains;
    UNROLL
    for (int half = 0; half < 2; half++) {
        Words nibbles = alternate_quarters(words_load(block->nibbles), words_load(block->nibbles + 64), half);
        weights.codes[2 * half] = nibbles & mask;
        weights.codes[2 * half + 1] = swap_eights(nibbles) & mask;
    }
    return weights;
}

INLINE Floats add_block(Floats sums, const RegroupedBlock *weights, const RegroupedInput *input) {
    Ints dots = {0};
    UNROLL
    for (int v = 0; v < 4; v++)
        dots = dot_step(dots, weights->codes[v], input->codes[v], 8);
    Floats products = weights->factors * input->factors;
    /* The odd lanes hold min * sum, which is subtracted. The even lanes hold the scale, which is copied to
     * both lanes of its group. */
    sums = _mm512_mask_sub_ps(sums, 0xaaaa, sums, products);
    return floats_fma(floats_from_ints(dots), _mm512_permute_ps(products, 0xa0), sums);
}

INLINE void store_totals(float out[REGROUPED_ROWS], const Floats sums[REGROUPED_ROWS]) {
    __m512i pairs[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
        __m512i first = (__m512i)sums[2 * i];
        __m512i second = (__m512i)sums[2 * i + 1];
        pairs[i] = (__m512i)((Floats)_mm512_unpacklo_epi32(first, second) +
                             (Floats)_mm512_unpackhi_epi32(first, second));
    }
    /* Each quarter now has a lane for each row. */
    Floats totals =
        (Floats)_mm512_unpacklo_epi64(pairs[0], pairs[1]) + (Floats)_mm512_unpackhi_epi64(pairs[0], pairs[1]);
    totals += (Floats)_mm512_shuffle_i32x4((__m512i)totals, (__m512i)totals, 0x4e);
    totals += (Floats)_mm512_shuffle_i32x4((__m512i)totals, (__m512i)totals, 0xb1);
    memcpy(out, &totals, REGROUPED_ROWS * sizeof *out);
}

#endif
