/* Q4_K products for decoded tokens on x86. A block's nibbles are regrouped so that few of its integer sums
 * need converting and scaling, and the inputs are put in the same order in the workspace. Up to
 * REGROUPED_TOKENS share the regrouping of a block, and a token's sums are the same whatever their number. */
#ifndef KERNELS_SIMD_Q4_K_STREAM_H
#define KERNELS_SIMD_Q4_K_STREAM_H

#include "kernels/simd/q4_k.h"
#include "kernels/simd/stream.h"

#if defined(LEVEL_AVX512)
#include "kernels/x86/q4_k_avx512.h"
#else
#include "kernels/x86/q4_k_avx2.h"
#endif

enum { MAX_REGROUPED_COLUMNS = TILE_WORKSPACE_BYTES / sizeof(RegroupedInput) * STRIP_VALUES };

/* Multiplies REGROUPED_ROWS rows by the tokens from `first_token` on, whose codes are in the workspace. */
INLINE void multiply_regrouped(int tokens, const Tile *tile, uint32_t first_row, uint32_t first_token,
                               Prefetcher *ahead) {
    enum { STEP_BYTES = REGROUPED_ROWS * sizeof(BlockQ4_K) };
    size_t strips = tile->matrix->columns / STRIP_VALUES;
    const RegroupedInput *regrouped = tile->workspace;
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
            RegroupedBlock weights = regroup_block(&rows[r][s]);
            UNROLL
            for (int t = 0; t < tokens; t++)
                sums[t][r] = add_block(sums[t][r], &weights, &regrouped[t]);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        store_totals(&tile->out[first_token + t][first_row], sums[t]);
}

/* Puts `tokens` inputs into the workspace, and multiplies all the rows of the tile by them. */
INLINE void stream_regrouped_tokens(int tokens, const Tile *tile, uint32_t first_token, Prefetcher *shared) {
    RegroupedInput *regrouped = tile->workspace;
    for (size_t s = 0; s < tile->matrix->columns / STRIP_VALUES; s++)
        for (int t = 0; t < tokens; t++)
            regroup_input(&regrouped[s * tokens + t], (const Strip *)tile->inputs[first_token + t] + s);
    /* A local copy can stay in registers. */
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
        /* Each call has a constant, so that its loops over the tokens are unrolled. */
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
