/* Two shortcuts for Q4_K, which holds most of the weights of most models. Both handle the nibbles while
 * they are still packed, so that half as many vectors are shuffled. */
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

#if defined(LEVEL_AVX512)
/* Here a strip's codes are four vectors, in each of which lanes 2g and 2g + 1 belong to group g. So one
 * vector gathers all the strip's integer sums, and is converted and scaled once. A quarter of a vector of
 * packed nibbles holds two groups: its first eight bytes give up their low nibbles and its last eight their
 * high ones, and then the two halves are swapped and do so again. The inputs are put in the same order. */
typedef struct {
    Words codes[4];
} RegroupedStrip;

enum {
    MAX_REGROUPED_COLUMNS = TILE_WORKSPACE_BYTES / sizeof(RegroupedStrip) * STRIP_VALUES,
    /* So many rows are multiplied together, and share the final sums across lanes. */
    REGROUPED_ROWS = 4,
    /* So many tokens share the unpacking of a block. Their sums fill half of the registers. */
    REGROUPED_TOKENS = 4,
};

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

INLINE void regroup_input(RegroupedStrip *regrouped, const Strip *input) {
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

INLINE RegroupedStrip regroup_weights(const BlockQ4_K *block) {
    Words mask = (Words)~even_groups() ^ LOW_NIBBLES;
    RegroupedStrip weights;
    UNROLL
    for (int half = 0; half < 2; half++) {
        Words nibbles = alternate_quarters(words_load(block->nibbles), words_load(block->nibbles + 64), half);
        weights.codes[2 * half] = nibbles & mask;
        weights.codes[2 * half + 1] = swap_eights(nibbles) & mask;
    }
    return weights;
}

/* `factors` has each group's scale in an even lane, and its min in the next. */
INLINE Floats add_block(Floats sums, const RegroupedStrip *weights, Floats factors,
                        const RegroupedStrip *codes, const Strip *input) {
    Ints dots = {0};
    UNROLL
    for (int v = 0; v < 4; v++)
        dots = dot_step(dots, weights->codes[v], codes->codes[v], 8);
    Floats products = factors * floats_load(input->groups);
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

/* Multiplies REGROUPED_ROWS rows by the tokens from `first_token` on, whose codes are in the workspace. */
INLINE void multiply_regrouped(int tokens, const Tile *tile, uint32_t first_row, uint32_t first_token,
                               Prefetcher *ahead) {
    enum { STEP_BYTES = REGROUPED_ROWS * sizeof(BlockQ4_K) };
    size_t strips = tile->matrix->columns / STRIP_VALUES;
    const RegroupedStrip *regrouped = tile->workspace;
    Floats gains =
        floats_select((lane_numbers() & 3) == 2, floats_splat(1.f / HIGH_NIBBLE_GAIN), floats_splat(1));
    const BlockQ4_K *rows[REGROUPED_ROWS];
    UNROLL
    for (uint32_t r = 0; r < REGROUPED_ROWS; r++)
        rows[r] = (const BlockQ4_K *)matrix_row(tile->matrix,
                                                tile->first_row + min_u64(first_row + r, tile->rows - 1));
    Floats sums[REGROUPED_TOKENS][REGROUPED_ROWS];
    FOR_BLOCK (t, tokens, r, REGROUPED_ROWS)
        sums[t][r] = (Floats){0};
    for (size_t s = 0; s < strips; s++, regrouped += tokens) {
        /* The rows are prefetched in the order of their addresses, which the hardware's prefetcher
         * follows. */
        UNROLL
        for (size_t line = 0; line < STEP_BYTES; line += CACHE_LINE)
            prefetch_near(rows[0], STREAM_AHEAD + s * STEP_BYTES + line);
        if (tokens > 1)
            prefetcher_tick(ahead);
        UNROLL
        for (int r = 0; r < REGROUPED_ROWS; r++) {
            RegroupedStrip weights = regroup_weights(&rows[r][s]);
            Floats factors = factors_q4_k((const uint8_t *)&rows[r][s], 0) * gains;
            UNROLL
            for (int t = 0; t < tokens; t++) {
                const Strip *input = tile->inputs[first_token + t];
                sums[t][r] = add_block(sums[t][r], &weights, factors, &regrouped[t], input + s);
            }
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        store_totals(&tile->out[first_token + t][first_row], sums[t]);
}

INLINE void stream_regrouped_tokens(int tokens, const Tile *tile, uint32_t first_token, Prefetcher *shared) {
    RegroupedStrip *regrouped = tile->workspace;
    for (size_t s = 0; s < tile->matrix->columns / STRIP_VALUES; s++)
        for (int t = 0; t < tokens; t++)
            regroup_input(&regrouped[s * tokens + t], (const Strip *)tile->inputs[first_token + t] + s);
    Prefetcher ahead = *shared;
    for (uint32_t first_row = 0; first_row < tile->rows; first_row += REGROUPED_ROWS)
        multiply_regrouped(tokens, tile, first_row, first_token, &ahead);
    *shared = ahead;
}

INLINE void stream_q4_k_regrouped(const Tile *tile) {
    size_t most_tokens = min_u64(REGROUPED_TOKENS, MAX_REGROUPED_COLUMNS / tile->matrix->columns);
    size_t rounds = divide_up(tile->tokens, most_tokens);
    size_t ticks = rounds * divide_up(tile->rows, REGROUPED_ROWS) * (tile->matrix->columns / STRIP_VALUES);
    Prefetcher ahead = prefetcher_for_rounds(tile, rounds, ticks);
    for (uint32_t first = 0; first < tile->tokens; rounds--) {
        uint32_t tokens = divide_up(tile->tokens - first, rounds);
        if (tokens == REGROUPED_TOKENS)
            stream_regrouped_tokens(REGROUPED_TOKENS, tile, first, &ahead);
        else if (tokens == 3)
            stream_regrouped_tokens(3, tile, first, &ahead);
        else if (tokens == 2)
            stream_regrouped_tokens(2, tile, first, &ahead);
        else
            stream_regrouped_tokens(1, tile, first, &ahead);
        first += tokens;
    }
}
#endif

#endif
