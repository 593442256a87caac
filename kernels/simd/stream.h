/* Quantised products for decoded tokens. Each row of weights is read with consecutive columns in the lanes,
 * and is summed across the lanes at its end. One or two tokens are multiplied by the row as it is read. For
 * more, the row is first unpacked into the workspace. A token's sums are the same either way, to the last
 * bit. */
#ifndef KERNELS_SIMD_STREAM_H
#define KERNELS_SIMD_STREAM_H

#include "kernels/simd/unpack.h"

enum { MAX_STRIP_BYTES = 8 * sizeof(BlockQ8_0) };

/* A row of a list such as QUANTISED_TYPES. It is always a constant, so its functions are inlined. */
typedef struct {
    WeightType type;
    size_t strip_bytes;
    int bits;
    BlockShape shape;
    Words (*codes)(const uint8_t *strip, int at);
    Floats (*factors)(const uint8_t *strip, int part);
} Format;

#define FORMAT(weight_type, bytes, code_bits, block_shape, read_codes, read_factors)                         \
    ((Format){.type = (weight_type),                                                                         \
              .strip_bytes = (bytes),                                                                        \
              .bits = (code_bits),                                                                           \
              .shape = (block_shape),                                                                        \
              .codes = (read_codes),                                                                         \
              .factors = (read_factors)})

/* Copies the part of a strip that a row has, and fills the rest with zeroed blocks, whose values are zero. */
static inline const uint8_t *pad_strip(uint8_t padded[MAX_STRIP_BYTES], const uint8_t *strip, size_t bytes) {
    memset(padded, 0, MAX_STRIP_BYTES);
    return memcpy(padded, strip, bytes);
}

/* The running sums of one row. Products alternate between two sums, so that one multiply-add need not wait
 * for the last. The corrections are the terms of the weights' mins, which stream_total subtracts. */
typedef struct {
    Floats products[2], corrections;
} RowSums;

INLINE void stream_strip(Format format, RowSums *sums, const uint8_t *weights, const Floats *unpacked,
                         const Strip *input) {
    Floats factors[FACTORS / LANES];
    UNROLL
    for (int part = 0; part < FACTORS / LANES; part++) {
        if (has_sixteens(format.shape)) {
            factors[part] = unpacked[part] * input->groups[0].scale;
            Floats offsets = floats_from_ints((Ints)words_load(input->offsets + part * LANES));
            Floats mins = format.shape == SHAPE_SIXTEENS
                              ? factors[part]
                              : unpacked[FACTORS / LANES + part] * input->groups[0].scale;
            sums->corrections = floats_fma(mins, offsets, sums->corrections);
        } else {
            /* Even lanes get scale * scale, and odd ones min * sum. */
            factors[part] = unpacked[part] * floats_load(input->groups + part * LANES / 2);
            sums->corrections += factors[part];
        }
    }
    /* Where a vector of codes has only one scale, a broadcast from memory saves a shuffle. The empty asm
     * makes the compiler put the factors in memory. */
    bool one_scale = VECTOR_BYTES <= (has_sixteens(format.shape) ? 16 : 32);
    if (one_scale)
        __asm__("" : "+m"(factors));
    UNROLL
    for (int at = 0; at < STRIP_VALUES; at += VECTOR_BYTES) {
        Ints dots =
            dot_step((Ints){0}, format.codes(weights, at), words_load(input->codes + at), format.bits);
        Words index = has_sixteens(format.shape) ? run_numbers(at, 16) : run_numbers(at, 32) * 2;
        Floats scales = one_scale ? floats_splat(factors[at / 16 / LANES][index[0] % LANES])
                                  : floats_spread(factors[at / 16 / LANES], (Ints)(index % LANES));
        Floats *sum = &sums->products[at / VECTOR_BYTES % 2];
        *sum = floats_fma(floats_from_ints(dot_finish(dots)), scales, *sum);
    }
}

INLINE float stream_total(Format format, const RowSums *sums) {
    /* The inputs' offsets already include a factor of -STRIP_CODE_OFFSET, which is divided out here. In the
     * other shapes the odd lanes hold min * sum, and are subtracted. */
    float mins = format.shape == SHAPE_SIXTEENS ? (float)(1 << (format.bits - 1)) : 1;
    Floats weights = has_sixteens(format.shape) ? floats_splat(mins / STRIP_CODE_OFFSET)
                                                : floats_from_ints(-(lane_numbers() & 1));
    return floats_sum(floats_fma(sums->corrections, weights, sums->products[0] + sums->products[1]));
}

enum { CODE_VECTORS = STRIP_VALUES / VECTOR_BYTES };

typedef struct {
    Words codes[CODE_VECTORS];
    Floats factors[2 * FACTORS / LANES];
} UnpackedStrip;

enum {
    MAX_UNPACKED_COLUMNS = TILE_WORKSPACE_BYTES / sizeof(UnpackedStrip) * STRIP_VALUES,
    /* This many tokens share an unpacked row. More would not stay in the first-level cache. */
    UNPACKED_TOKENS = 8,
    /* Up to this many tokens keep pace with RAM better if a row is multiplied as it is read. */
    DIRECT_TOKENS = 2,
};

/* Takes the strips of a row in order, and either multiplies them by a few tokens or keeps them. */
typedef struct {
    RowSums sums[DIRECT_TOKENS];
    const Strip *inputs[DIRECT_TOKENS];
    UnpackedStrip *unpacked;
    int tokens; /* 0 to keep them; a constant, once the functions that take a consumer are inlined */
} StripConsumer;

INLINE void consume_strip(Format format, StripConsumer *consumer, const uint8_t *codes,
                          const Floats *factors) {
    UNROLL
    for (int t = 0; t < consumer->tokens; t++) {
        stream_strip(format, &consumer->sums[t], codes, factors, consumer->inputs[t]);
        consumer->inputs[t]++;
    }
    if (consumer->tokens > 0)
        return;
    UNROLL
    for (int v = 0; v < CODE_VECTORS; v++)
        consumer->unpacked->codes[v] = format.codes(codes, v * VECTOR_BYTES);
    UNROLL
    for (int part = 0; part < factor_vectors(format.shape); part++)
        consumer->unpacked->factors[part] = factors[part];
    consumer->unpacked++;
}

/* `codes` is what the format's codes are read from: the weights, or something prepared from them. */
INLINE void consume_block(Format format, StripConsumer *consumer, const uint8_t *weights,
                          const uint8_t *codes) {
    Floats factors[2 * FACTORS / LANES];
    UNROLL
    for (int part = 0; part < factor_vectors(format.shape); part++)
        factors[part] = format.factors(weights, part);
    consume_strip(format, consumer, codes, factors);
}

/* Gives each strip of one row of the matrix to the consumer. `context` is the reader's own. */
typedef void ReadRow(Format format, const Matrix *matrix, size_t row, const void *context,
                     StripConsumer *consumer);

/* Multiplies the row that is unpacked in the workspace by the tokens from `first` to before `end`. The
 * results go to column `row` of the tile's output. */
typedef void UnpackedProduct(const Tile *tile, uint32_t row, uint32_t first, uint32_t end);

UnpackedProduct *LEVEL_NAME(unpacked_product)(int bits, BlockShape shape);

/* Returns a prefetcher for the next tile, if this one is read from RAM only in the first of several rounds.
 * RAM would otherwise be idle during the others. */
INLINE Prefetcher prefetcher_for_rounds(const Tile *tile, size_t rounds, size_t ticks) {
    return prefetcher_start(tile->upcoming, rounds > 1 ? tile->upcoming_bytes : 0, ticks);
}

INLINE void stream_directly(Format format, ReadRow *read_row, const void *context, const Tile *tile,
                            int tokens, uint32_t first) {
    for (uint32_t r = 0; r < tile->rows; r++) {
        StripConsumer consumer = {.tokens = tokens};
        UNROLL
        for (int t = 0; t < tokens; t++)
            consumer.inputs[t] = tile->inputs[first + t];
        read_row(format, tile->matrix, tile->first_row + r, context, &consumer);
        UNROLL
        for (int t = 0; t < tokens; t++)
            tile->out[first + t][r] = stream_total(format, &consumer.sums[t]);
    }
}

INLINE void stream_rows(Format format, ReadRow *read_row, const void *context, const Tile *tile) {
    if (tile->tokens == DIRECT_TOKENS) {
        stream_directly(format, read_row, context, tile, DIRECT_TOKENS, 0);
        return;
    }
    if (tile->tokens == 1 || tile->matrix->columns > MAX_UNPACKED_COLUMNS) {
        for (uint32_t t = 0; t < tile->tokens; t++)
            stream_directly(format, read_row, context, tile, 1, t);
        return;
    }
    UnpackedProduct *multiply = LEVEL_NAME(unpacked_product)(format.bits, format.shape);
    size_t rounds = divide_up(tile->tokens, UNPACKED_TOKENS);
    uint32_t round_tokens = divide_up(tile->tokens, rounds);
    Prefetcher ahead = prefetcher_for_rounds(tile, rounds, rounds * tile->rows);
    for (uint32_t first = 0; first < tile->tokens; first += round_tokens) {
        for (uint32_t r = 0; r < tile->rows; r++) {
            StripConsumer consumer = {.unpacked = tile->workspace};
            read_row(format, tile->matrix, tile->first_row + r, context, &consumer);
            prefetcher_tick(&ahead);
            multiply(tile, r, first, min_u64(first + round_tokens, tile->tokens));
        }
    }
}

/* Returns whether a type's blocks are shorter than a strip. */
INLINE bool may_end_inside_strip(Format format) {
    return format.shape == SHAPE_NARROW || format.type == TYPE_NVFP4;
}

INLINE void read_blocks(Format format, const Matrix *matrix, size_t row, const void *context,
                        StripConsumer *consumer) {
    (void)context;
    size_t strips = matrix->columns / STRIP_VALUES;
    size_t tail_bytes = matrix->columns % STRIP_VALUES * format.strip_bytes / STRIP_VALUES;
    const uint8_t *weights = matrix_row(matrix, row);
    for (size_t s = 0; s < strips; s++, weights += format.strip_bytes) {
        UNROLL
        for (size_t line = 0; line < format.strip_bytes; line += CACHE_LINE)
            prefetch_near(weights, STREAM_AHEAD + line);
        consume_block(format, consumer, weights, weights);
    }
    if (may_end_inside_strip(format) && tail_bytes) {
        for (size_t line = 0; line < tail_bytes; line += CACHE_LINE)
            prefetch_near(weights, STREAM_AHEAD + line);
        uint8_t padded[MAX_STRIP_BYTES];
        pad_strip(padded, weights, tail_bytes);
        consume_block(format, consumer, padded, padded);
    }
}

INLINE void stream_blocks(Format format, const Tile *tile) {
    stream_rows(format, read_blocks, NULL, tile);
}

#endif
