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
/* A strip's activation codes, reordered so that each quarter of a vector belongs to one pair of groups. */
typedef struct {
    int8_t codes[4][4][16];
} RegroupedStrip;

enum { MAX_REGROUPED_COLUMNS = TILE_WORKSPACE_BYTES / sizeof(RegroupedStrip) * STRIP_VALUES };

/* This many rows are multiplied together. They share the loads of the input, and the final sums across
 * lanes. */
enum { REGROUPED_ROWS = 4 };

typedef struct {
    Floats low, high, corrections;
} NibbleSums;

INLINE void add_block(NibbleSums *sums, const BlockQ4_K *block, const Words codes[4], Floats groups) {
    Floats factors = factors_q4_k((const uint8_t *)block, 0) * groups;
    __m512i front = _mm512_loadu_si512(block->nibbles);
    __m512i back = _mm512_loadu_si512(block->nibbles + 64);
    Words halves[2] = {(Words)_mm512_shuffle_i32x4(front, back, 0x88),
                       (Words)_mm512_shuffle_i32x4(front, back, 0xdd)};
    Ints low = {0};
    Ints high = {0};
    UNROLL
    for (int i = 0; i < 2; i++) {
        low = dot_step(low, halves[i] & LOW_NIBBLES, codes[i], 4);
        high = dot_step(high, high_nibbles(halves[i]), codes[2 + i], 8);
    }
    sums->low = floats_fma(floats_from_ints(low), _mm512_permute_ps(factors, 0x00), sums->low);
    sums->high = floats_fma(floats_from_ints(high), _mm512_permute_ps(factors, 0xaa), sums->high);
    sums->corrections += factors;
}

INLINE void store_totals(float out[REGROUPED_ROWS], const NibbleSums sums[REGROUPED_ROWS]) {
    __m512i rows[REGROUPED_ROWS];
    __m512i pairs[2];
    UNROLL
    for (int r = 0; r < REGROUPED_ROWS; r++) {
        Floats sum = floats_fma(sums[r].high, floats_splat(1.f / HIGH_NIBBLE_GAIN), sums[r].low);
        rows[r] = (__m512i)_mm512_mask_sub_ps(sum, 0xaaaa, sum, sums[r].corrections);
    }
    UNROLL
    for (int i = 0; i < 2; i++)
        pairs[i] = (__m512i)((Floats)_mm512_unpacklo_epi32(rows[2 * i], rows[2 * i + 1]) +
                             (Floats)_mm512_unpackhi_epi32(rows[2 * i], rows[2 * i + 1]));
    /* Each quarter now has a lane for each row. */
    Floats totals =
        (Floats)_mm512_unpacklo_epi64(pairs[0], pairs[1]) + (Floats)_mm512_unpackhi_epi64(pairs[0], pairs[1]);
    totals += (Floats)_mm512_shuffle_i32x4((__m512i)totals, (__m512i)totals, 0x4e);
    totals += (Floats)_mm512_shuffle_i32x4((__m512i)totals, (__m512i)totals, 0xb1);
    memcpy(out, &totals, REGROUPED_ROWS * sizeof *out);
}

INLINE void dot_q4_k_regrouped(float out[REGROUPED_ROWS], const BlockQ4_K *const rows[REGROUPED_ROWS],
                               const Strip *input, const RegroupedStrip *regrouped, size_t strips) {
    enum { STEP_BYTES = REGROUPED_ROWS * sizeof(BlockQ4_K) };
    NibbleSums sums[REGROUPED_ROWS] = {0};
    for (size_t s = 0; s < strips; s++) {
        /* The rows are prefetched in the order of their addresses, which the hardware's prefetcher
         * follows. */
        UNROLL
        for (size_t line = 0; line < STEP_BYTES; line += CACHE_LINE)
            prefetch_near(rows[0], STREAM_AHEAD + s * STEP_BYTES + line);
        Words codes[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            codes[i] = words_load(regrouped[s].codes[i]);
        UNROLL
        for (int r = 0; r < REGROUPED_ROWS; r++)
            add_block(&sums[r], &rows[r][s], codes, floats_load(input[s].groups));
    }
    store_totals(out, sums);
}

INLINE void stream_q4_k_regrouped(const Tile *tile) {
    size_t strips = tile->matrix->columns / STRIP_VALUES;
    RegroupedStrip *regrouped = tile->workspace;
    for (uint32_t t = 0; t < tile->tokens; t++) {
        const Strip *input = tile->inputs[t];
        for (size_t s = 0; s < strips; s++)
            FOR_BLOCK (vector, 4, quarter, 4)
                memcpy(regrouped[s].codes[vector][quarter], input[s].codes + 64 * quarter + 16 * vector, 16);
        for (uint32_t first = 0; first < tile->rows; first += REGROUPED_ROWS) {
            const BlockQ4_K *rows[REGROUPED_ROWS];
            UNROLL
            for (uint32_t r = 0; r < REGROUPED_ROWS; r++)
                rows[r] = (const BlockQ4_K *)matrix_row(tile->matrix,
                                                        tile->first_row + min_u64(first + r, tile->rows - 1));
            dot_q4_k_regrouped(&tile->out[t][first], rows, input, regrouped, strips);
        }
    }
}
#endif

#endif
