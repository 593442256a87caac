/* Attention over one KV page.
 *
 * The keys are transposed, so scores and outputs are the same small product, a Mix: a few rows of floats
 * times rows of the page, with no sums across lanes. A quantised page is first unpacked to floats, a slice at
 * a time, which all the query rows share. A latent page has no values, so slices of its keys are transposed
 * back to serve as values. */
#include <float.h>

#include "kernels/simd/kv_codes.h"

enum {
    BLOCK_ROWS = 6, /* query rows whose sums are in registers at once */
    SCORE_VECTORS = KV_PAGE_TOKENS / LANES,
    STEPS_PER_TICK = 16, /* rows of the page between calls to prefetcher_tick */
    SLICE_VALUES = 4096, /* 16 KiB of floats, which fit the first-level cache */
};

/* out[r] = decays[r] * out[r] + the sum over i from `first` to `end` of factors[r][i] * page[i];
 * without decays, only the sum. Rows of `page` have `width` values. */
typedef struct {
    float *out;
    const float *decays, *factors;
    const uint8_t *page;
    size_t width, factor_stride, first, end, out_stride;
} Mix;

INLINE Floats load_page(KvType type, const uint8_t *page, size_t index) {
    return type == KV_F32 ? floats_load(page + 4 * index) : floats_load_f16(page + 2 * index);
}

INLINE void mix_block(KvType type, int rows, int vectors, const Mix *mix, size_t column, Prefetcher *ahead) {
    Floats sums[BLOCK_ROWS][ATTENTION_VECTORS];
    FOR_BLOCK (r, rows, v, vectors)
        sums[r][v] = (Floats){0};
    for (size_t i = mix->first; i < mix->end;) {
        prefetcher_tick(ahead);
        for (size_t end = min_u64(i + STEPS_PER_TICK, mix->end); i < end; i++) {
            FOR_BLOCK (r, rows, v, vectors) {
                Floats factor = floats_splat(mix->factors[r * mix->factor_stride + i]);
                sums[r][v] = floats_fma(
                    factor, load_page(type, mix->page, i * mix->width + column + v * LANES), sums[r][v]);
            }
        }
    }
    FOR_BLOCK (r, rows, v, vectors) {
        float *out = mix->out + r * mix->out_stride + column + v * LANES;
        floats_store(out, mix->decays ? floats_fma(floats_load(out), floats_splat(mix->decays[r]), sums[r][v])
                                      : sums[r][v]);
    }
}

INLINE void mix_columns(KvType type, int rows, const Mix *mix, Prefetcher *ahead) {
    size_t column = 0;
    for (; column + ATTENTION_VECTORS * LANES <= mix->width; column += ATTENTION_VECTORS * LANES)
        mix_block(type, rows, ATTENTION_VECTORS, mix, column, ahead);
    for (; column < mix->width; column += LANES)
        mix_block(type, rows, 1, mix, column, ahead);
}

/* Makes the number of rows a constant, so that each count gets an unrolled loop of its own. */
INLINE void mix_rows_of(KvType type, size_t rows, Mix mix, Prefetcher *shared) {
    Prefetcher ahead = *shared;
    if (rows == BLOCK_ROWS)
        mix_columns(type, BLOCK_ROWS, &mix, &ahead);
    else if (rows == 4)
        mix_columns(type, 4, &mix, &ahead);
    else if (rows == 3)
        mix_columns(type, 3, &mix, &ahead);
    else if (rows == 2)
        mix_columns(type, 2, &mix, &ahead);
    else
        mix_columns(type, 1, &mix, &ahead);
    *shared = ahead;
}

/* Decays that keep earlier results as they are, for a block of rows or for all of a step's. */
#define EIGHT_ONES 1, 1, 1, 1, 1, 1, 1, 1
static const float ONES[] = {EIGHT_ONES, EIGHT_ONES, EIGHT_ONES, EIGHT_ONES,
                             EIGHT_ONES, EIGHT_ONES, EIGHT_ONES, EIGHT_ONES};
_Static_assert(COUNT_OF(ONES) == ATTENTION_ROWS, "every row needs its decay");

static void mix_rows(KvType type, size_t rows, const Mix *mix, Prefetcher *ahead) {
    if (type == KV_F32)
        mix_rows_of(KV_F32, rows, *mix, ahead);
    else
        mix_rows_of(KV_F16, rows, *mix, ahead);
}

INLINE Ints visible_lanes(const AttentionStep *step, size_t row, int v) {
    Ints token = lane_numbers() + v * LANES;
    return (token >= step->first[row]) & (token < step->end[row]);
}

/* Sets the scores that the row cannot see to the lowest float, and returns the highest score. */
static float mask_scores(const AttentionStep *step, size_t row) {
    float *scores = step->scores[row];
    if (step->first[row] > 0 || step->end[row] < KV_PAGE_TOKENS)
        for (int v = 0; v < SCORE_VECTORS; v++)
            floats_store(scores + v * LANES,
                         floats_select(visible_lanes(step, row, v), floats_load(scores + v * LANES),
                                       floats_splat(-FLT_MAX)));
    Floats largest = floats_splat(step->maxima[row]);
    UNROLL
    for (int v = 0; v < SCORE_VECTORS; v++)
        largest = floats_max(largest, floats_load(scores + v * LANES));
    return floats_largest(largest);
}

/* Turns scores into weights, and returns their sum. */
static float weigh_scores(float *scores, float maximum) {
    /* A row that has seen nothing yet must still give its masked scores no weight. */
    Floats shift = floats_splat(maximum == -FLT_MAX ? 0 : maximum);
    Floats sum = {0};
    UNROLL
    for (int v = 0; v < SCORE_VECTORS; v++) {
        Floats score = floats_load(scores + v * LANES);
        Floats weight = floats_exp(score - shift);
        floats_store(scores + v * LANES, weight);
        sum += floats_fma(score, (Floats){0}, weight); /* NaN for an infinite score */
    }
    return floats_sum(sum);
}

/* Turns every row's scores into weights, and gives the factors by which its earlier results shrink. */
INLINE void update_softmax(const AttentionStep *step, float decays[ATTENTION_ROWS]) {
    size_t rows = step->rows;
    for (size_t r = 0; r < rows; r++) {
        float maximum = mask_scores(step, r);
        decays[r] = step->maxima[r] - maximum;
        step->maxima[r] = maximum;
    }
    for (size_t r = 0; r < rows; r += LANES)
        floats_store(decays + r, floats_exp(floats_load(decays + r)));
    for (size_t r = 0; r < rows; r++)
        step->sums[r] = step->sums[r] * decays[r] + weigh_scores(step->scores[r], step->maxima[r]);
}

/* Scores the page's tokens on the key dimensions from `first` to before `end`, which `keys` holds. If `kept`
 * is not NULL, the earlier scores are multiplied by it and added to; otherwise they are replaced. */
INLINE void score_keys(const AttentionStep *step, KvType type, const void *keys, size_t first, size_t end,
                       const float *kept, Prefetcher *ahead) {
    for (size_t r = 0; r < step->rows; r += block_size(step->rows - r, BLOCK_ROWS)) {
        Mix mix = {.out = step->scores[r],
                   .decays = kept,
                   .factors = step->queries + r * step->key_size + first,
                   .page = keys,
                   .width = KV_PAGE_TOKENS,
                   .factor_stride = step->key_size,
                   .first = 0,
                   .end = end - first,
                   .out_stride = KV_PAGE_TOKENS};
        mix_rows(type, block_size(step->rows - r, BLOCK_ROWS), &mix, ahead);
    }
}

/* Adds weighted values to the outputs. `values` holds the page's tokens from `first` to before `end`, and of
 * each token, `width` values from `column` on. */
INLINE void add_values(const AttentionStep *step, KvType type, const void *values, size_t first, size_t end,
                       size_t column, size_t width, const float *decays, Prefetcher *ahead) {
    for (size_t r = 0; r < step->rows; r += block_size(step->rows - r, BLOCK_ROWS)) {
        size_t count = block_size(step->rows - r, BLOCK_ROWS);
        Mix mix = {.out = step->out + r * step->value_size + column,
                   .decays = decays + r,
                   .factors = step->scores[r] + first,
                   .page = values,
                   .width = width,
                   .factor_stride = KV_PAGE_TOKENS,
                   .first = max_u64(step->first[r], first) - first,
                   .end = max_u64(min_u64(step->end[r + count - 1], end), first) - first,
                   .out_stride = step->value_size};
        mix_rows(type, count, &mix, ahead);
    }
}

/* out[token][i] = keys[i][token], for `count` rows of keys, and zero from there up to `width`. */
INLINE void keys_to_values(float *out, KvType type, const uint8_t *keys, size_t count, size_t width) {
    for (size_t first = 0; first < width; first += LANES) {
        for (size_t token = 0; token < KV_PAGE_TOKENS; token += LANES) {
            Words block[LANES];
            UNROLL
            for (size_t i = 0; i < LANES; i++)
                block[i] = first + i < count
                               ? (Words)load_page(type, keys, (first + i) * KV_PAGE_TOKENS + token)
                               : (Words){0};
            words_transpose(block);
            UNROLL
            for (size_t i = 0; i < LANES; i++)
                floats_store(out + (token + i) * width + first, (Floats)block[i]);
        }
    }
}

__attribute__((noinline)) static void add_latent_values(const AttentionStep *step, const float *decays,
                                                        Prefetcher *ahead) {
    _Alignas(CACHE_LINE) float unpacked[SLICE_VALUES];
    _Alignas(CACHE_LINE) float slice[SLICE_VALUES];
    for (size_t first = 0; first < step->value_size;) {
        size_t width = min_u64(SLICE_VALUES / KV_PAGE_TOKENS, step->value_size - first);
        size_t count = min_u64(width, step->key_size - first);
        const uint8_t *keys =
            (const uint8_t *)step->keys + KV_PAGE_TOKENS * kv_code_bytes(kv_key_bits(step->type), first);
        if (kv_is_quantised(step->type)) {
            LEVEL_NAME(unpack_keys)(unpacked, step, first, first + count);
            keys = (const uint8_t *)unpacked;
        }
        if (step->type == KV_F16)
            keys_to_values(slice, KV_F16, keys, count, width);
        else
            keys_to_values(slice, KV_F32, keys, count, width);
        add_values(step, KV_F32, slice, 0, KV_PAGE_TOKENS, first, width, decays, ahead);
        first += width;
    }
}

/* All the page's keys share their centre, so it adds one number to all of a row's scores. */
static void score_centre(const AttentionStep *step, size_t row) {
    const float *query = step->queries + row * step->key_size;
    Floats sums = {0};
    for (size_t i = 0; i < step->key_size; i += LANES)
        sums = floats_fma(floats_load(query + i), floats_load_f16(step->centre + i), sums);
    Floats shared = floats_splat(floats_sum(sums));
    for (float *scores = step->scores[row]; scores < step->scores[row] + KV_PAGE_TOKENS; scores += LANES)
        floats_store(scores, floats_load(scores) + shared);
}

__attribute__((noinline)) static void attend_quantised(const AttentionStep *step, Prefetcher *ahead) {
    _Alignas(CACHE_LINE) float slice[SLICE_VALUES];
    float decays[ATTENTION_ROWS] = {0};
    for (size_t first = 0; first < step->key_size;) {
        size_t end = min_u64(first + SLICE_VALUES / KV_PAGE_TOKENS, step->key_size);
        LEVEL_NAME(unpack_keys)(slice, step, first, end);
        score_keys(step, KV_F32, slice, first, end, first > 0 || step->biased ? ONES : NULL, ahead);
        first = end;
    }
    for (size_t r = 0; step->centre && r < step->rows; r++)
        score_centre(step, r);
    update_softmax(step, decays);
    if (!step->values) {
        add_latent_values(step, decays, ahead);
        return;
    }
    size_t seen_first = step->first[0];
    size_t seen_end = step->end[step->rows - 1];
    /* Slices end at fixed places in the page, so that a row's sums do not depend on what other rows see. */
    size_t slice_tokens = SLICE_VALUES / step->value_size;
    for (size_t first = seen_first; first < seen_end;) {
        size_t end = min_u64(round_up(first + 1, slice_tokens), seen_end);
        LEVEL_NAME(unpack_values)(slice, step, first, end);
        add_values(step, KV_F32, slice, first, end, 0, step->value_size, first > seen_first ? ONES : decays,
                   ahead);
        first = end;
    }
}

static void attend(const AttentionStep *step) {
    size_t page_values = (size_t)KV_PAGE_TOKENS * (step->key_size + step->value_size);
    size_t ticks =
        divide_up(step->rows, BLOCK_ROWS) * page_values / (ATTENTION_VECTORS * LANES * STEPS_PER_TICK);
    size_t value_bytes = step->values ? kv_row_bytes(kv_value_bits(step->type), step->value_size) : 0;
    size_t page_bytes =
        KV_PAGE_TOKENS * (kv_row_bytes(kv_key_bits(step->type), step->key_size) + value_bytes);
    Prefetcher ahead = prefetcher_start(step->upcoming, step->upcoming ? page_bytes : 0, ticks);
    if (kv_is_quantised(step->type)) {
        attend_quantised(step, &ahead);
        return;
    }
    score_keys(step, step->type, step->keys, 0, step->key_size, step->biased ? ONES : NULL, &ahead);
    float decays[ATTENTION_ROWS] = {0};
    update_softmax(step, decays);
    if (step->values)
        add_values(step, step->type, step->values, 0, KV_PAGE_TOKENS, 0, step->value_size, decays, &ahead);
    else
        add_latent_values(step, decays, &ahead);
}

static void score(const AttentionStep *step) {
    score_keys(step, step->type, step->keys, 0, step->key_size, NULL, &(Prefetcher){0});
}

/* Transposes a square of LANES rows by the LANES values from `first` on, into a page of keys. */
INLINE void transpose_block(KvType type, uint8_t *page, const uint8_t *const *rows, size_t first) {
    Words block[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        block[i] = (Words)load_page(type, rows[i], first);
    words_transpose(block);
    UNROLL
    for (int i = 0; i < LANES; i++) {
        if (type == KV_F32)
            memcpy(page + 4 * (first + i) * KV_PAGE_TOKENS, &block[i], sizeof(Words));
        else
            floats_store_f16(page + 2 * (first + i) * KV_PAGE_TOKENS, (Floats)block[i]);
    }
}

static void transpose_keys(void *page, const void *const *rows, size_t count, size_t size, KvType type) {
    size_t bytes = type == KV_F32 ? 4 : 2;
    size_t whole = size / LANES * LANES;
    for (size_t token = 0; token < count; token += LANES) {
        const uint8_t *some[LANES];
        for (size_t i = 0; i < LANES; i++)
            some[i] = rows[min_u64(token + i, count - 1)];
        uint8_t *to = (uint8_t *)page + token * bytes;
        for (size_t first = 0; first < whole; first += LANES) {
            if (type == KV_F32)
                transpose_block(KV_F32, to, some, first);
            else
                transpose_block(KV_F16, to, some, first);
        }
        for (size_t at = whole; at < size; at++)
            for (size_t i = 0; i < LANES; i++)
                memcpy(to + (at * KV_PAGE_TOKENS + i) * bytes, some[i] + at * bytes, bytes);
    }
}

void LEVEL_NAME(fill_attention)(Kernels *kernels) {
    kernels->attend = attend;
    kernels->score = score;
    kernels->transpose_keys = transpose_keys;
    kernels->fit_levels = LEVEL_NAME(fit_levels);
    kernels->hadamard = LEVEL_NAME(hadamard);
}
