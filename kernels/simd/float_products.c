/* Products of F32, F16, BF16 and FP8 weights, all in float32. As with the quantised types, `stream` reads the
 * rows in place for a few tokens, and `gemm` transposes them into panels for many. */
#include "kernels/simd/vector.h"

enum {
    PANEL_VECTORS = 2,
    PANEL_ROWS = PANEL_VECTORS * LANES,
    PANEL_COLUMNS = 4096 / PANEL_ROWS, /* a panel is 16 KiB, which fits the first-level cache */
    CHAINS = 4, /* independent sums in a dot product, which hide the latency of a multiply-add */
};

typedef Floats PanelColumn[PANEL_VECTORS];

_Static_assert(PANEL_COLUMNS * sizeof(PanelColumn) <= TILE_WORKSPACE_BYTES, "a panel fits the workspace");

INLINE size_t weight_bytes(WeightType type) {
    if (type == TYPE_F32)
        return 4;
    return type == TYPE_FP8 ? 1 : 2;
}

/* E4M3 numbers become halves that are FP8_GAIN times too small. */
enum { FP8_GAIN = 256 };

INLINE Words halves_from_fp8(const uint8_t *from) {
    /* Adding bit 14 to itself moves the sign up. A NaN's carry inverts that, and so fills the exponent. */
    Words shifted = bytes_widen(from) << 7;
    return shifted + ((shifted + 0x00800080) & 0x40004000);
}

/* halves_from_fp8 reads 2 * LANES bytes. So as not to read past the row's end, this takes the extra ones from
 * before `column`, or pads if there are none. */
INLINE Floats load_fp8(const uint8_t *row, size_t column) {
    Words halves;
    if (column > 0) {
        halves = halves_from_fp8(row + column - LANES);
    } else {
        uint8_t padded[2 * LANES] = {0};
        memcpy(padded + LANES, row, LANES);
        halves = halves_from_fp8(padded);
    }
    return floats_load_f16((const uint16_t *)&halves + LANES);
}

INLINE float fp8_scale(const Matrix *matrix, size_t row, size_t column) {
    Scaling scaling = matrix->scaling;
    Plane plane = matrix->planes[PLANE_SCALES];
    return scale_at(scaling.type, plane.data + scaling_row(scaling, row) * plane.row_stride,
                    column >> scaling.column_shift) *
           FP8_GAIN;
}

INLINE Floats load_weights(WeightType type, const uint8_t *row, size_t column) {
    const uint8_t *from = row + column * weight_bytes(type);
    if (type == TYPE_F32)
        return floats_load(from);
    if (type == TYPE_FP8)
        return load_fp8(row, column);
    return type == TYPE_F16 ? floats_load_f16(from) : floats_load_bf16(from);
}

/* Loads a vector that may reach past the row's end. Those lanes are zero. */
static Floats load_last_weights(const Matrix *matrix, const uint8_t *row, size_t column) {
    uint8_t padded[VECTOR_BYTES] = {0};
    size_t bytes = weight_bytes(matrix->type);
    memcpy(padded, row + column * bytes, min_u64(LANES, matrix->columns - column) * bytes);
    return load_weights(matrix->type, padded, 0);
}

/* This many tokens are multiplied by a row together, so that each weight is converted once. Each token has
 * sums of its own, added in the order that it would have alone. AVX2 takes fewer tokens because it has half
 * as many registers as the other levels. */
enum { STREAM_TOKENS = LANES == 8 ? 3 : 4 };

INLINE void dot_row(WeightType type, int tokens, const Matrix *matrix, const uint8_t *row,
                    const float *const *inputs, float *results) {
    Floats sums[STREAM_TOKENS][CHAINS];
    FOR_BLOCK (t, tokens, i, CHAINS)
        sums[t][i] = (Floats){0};
    size_t at = 0;
    size_t columns = matrix->columns;
    for (; at + CHAINS * LANES <= columns; at += CHAINS * LANES) {
        UNROLL
        for (size_t line = 0; line < CHAINS * LANES * weight_bytes(type); line += CACHE_LINE)
            prefetch_near(row, at * weight_bytes(type) + STREAM_AHEAD + line);
        FOR_BLOCK (i, CHAINS, t, tokens)
            sums[t][i] = floats_fma(load_weights(type, row, at + i * LANES),
                                    floats_load(inputs[t] + at + i * LANES), sums[t][i]);
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        Floats sum = (sums[t][0] + sums[t][1]) + (sums[t][2] + sums[t][3]);
        size_t rest = at;
        for (; rest + LANES <= columns; rest += LANES)
            sum = floats_fma(load_weights(type, row, rest), floats_load(inputs[t] + rest), sum);
        if (rest < columns)
            sum = floats_fma(load_last_weights(matrix, row, rest),
                             floats_load_some(inputs[t] + rest, columns - rest), sum);
        results[t] = floats_sum(sum);
    }
}

/* Adds `count` columns from `first` on, which are whole runs of 2 * LANES and share a scale. */
INLINE void add_fp8_span(int tokens, Floats *totals, const uint8_t *row, const float *const *inputs,
                         size_t first, size_t count, float scale) {
    Floats sums[STREAM_TOKENS][2];
    FOR_BLOCK (t, tokens, i, 2)
        sums[t][i] = (Floats){0};
    UNROLL
    for (size_t at = 0; at < count; at += 2 * LANES) {
        if (at % CACHE_LINE == 0)
            prefetch_near(row, first + at + STREAM_AHEAD);
        Words halves = halves_from_fp8(row + first + at);
        FOR_BLOCK (i, 2, t, tokens)
            sums[t][i] = floats_fma(floats_load_f16((const uint16_t *)&halves + i * LANES),
                                    floats_load(inputs[t] + first + at + i * LANES), sums[t][i]);
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        totals[t] = floats_fma(sums[t][0] + sums[t][1], floats_splat(scale), totals[t]);
}

INLINE void dot_fp8_row(int tokens, const Matrix *matrix, size_t number, const float *const *inputs,
                        float *results) {
    enum { LONG_SHIFT = 7, LONG_SPAN = 1 << LONG_SHIFT, SHORT_SPAN = 1 << LEAST_COLUMN_SHIFT };
    const uint8_t *row = matrix_row(matrix, number);
    Floats sums[STREAM_TOKENS] = {0};
    size_t at = 0;
    size_t columns = matrix->columns;
    for (; matrix->scaling.column_shift >= LONG_SHIFT && at + LONG_SPAN <= columns; at += LONG_SPAN)
        add_fp8_span(tokens, sums, row, inputs, at, LONG_SPAN, fp8_scale(matrix, number, at));
    for (; at + SHORT_SPAN <= columns; at += SHORT_SPAN)
        add_fp8_span(tokens, sums, row, inputs, at, SHORT_SPAN, fp8_scale(matrix, number, at));
    UNROLL
    for (int t = 0; t < tokens; t++) {
        results[t] = floats_sum(sums[t]);
        for (size_t rest = at; rest < columns; rest += LANES)
            results[t] += floats_sum(load_last_weights(matrix, row, rest) *
                                     floats_load_some(inputs[t] + rest, columns - rest)) *
                          fp8_scale(matrix, number, rest);
    }
}

INLINE void stream_tokens(WeightType type, int tokens, const Tile *tile, size_t first_token) {
    const float *inputs[STREAM_TOKENS];
    UNROLL
    for (int t = 0; t < tokens; t++)
        inputs[t] = tile->inputs[first_token + t];
    for (uint32_t r = 0; r < tile->rows; r++) {
        float results[STREAM_TOKENS];
        if (type == TYPE_FP8)
            dot_fp8_row(tokens, tile->matrix, tile->first_row + r, inputs, results);
        else
            dot_row(type, tokens, tile->matrix, matrix_row(tile->matrix, tile->first_row + r), inputs,
                    results);
        UNROLL
        for (int t = 0; t < tokens; t++)
            tile->out[first_token + t][r] = results[t];
    }
}

INLINE void stream(WeightType type, const Tile *tile) {
    for (size_t first = 0; first < tile->tokens;) {
        size_t left = tile->tokens - first;
        /* The tokens are divided evenly among as few groups as can hold them. */
        size_t tokens = divide_up(left, divide_up(left, STREAM_TOKENS));
        if (tokens == STREAM_TOKENS)
            stream_tokens(type, STREAM_TOKENS, tile, first);
        else if (tokens == 3)
            stream_tokens(type, 3, tile, first);
        else if (tokens == 2)
            stream_tokens(type, 2, tile, first);
        else
            stream_tokens(type, 1, tile, first);
        first += tokens;
    }
}

/* Some columns of some rows of a tile, transposed in its workspace. */
typedef struct {
    const Tile *tile;
    size_t row, first_column, columns;
    Prefetcher ahead;
} FloatPanel;

INLINE void pack(WeightType type, FloatPanel *panel) {
    const Tile *tile = panel->tile;
    PanelColumn *packed = tile->workspace;
    for (int v = 0; v < PANEL_VECTORS; v++) {
        /* Lanes past the last row repeat it. */
        const uint8_t *rows[LANES];
        for (int r = 0; r < LANES; r++)
            rows[r] = matrix_row(tile->matrix,
                                 tile->first_row + min_u64(panel->row + v * LANES + r, tile->rows - 1));
        size_t at = 0;
        for (; at + LANES <= panel->columns; at += LANES) {
            Words block[LANES];
            prefetcher_tick(&panel->ahead);
            UNROLL
            for (int r = 0; r < LANES; r++)
                block[r] = (Words)load_weights(type, rows[r], panel->first_column + at);
            words_transpose(block);
            UNROLL
            for (int i = 0; i < LANES; i++)
                packed[at + i][v] = (Floats)block[i];
        }
        for (int r = 0; at < panel->columns && r < LANES; r++) {
            Floats last = load_last_weights(tile->matrix, rows[r], panel->first_column + at);
            for (int i = 0; i < LANES; i++)
                packed[at + i][v][r] = last[i];
        }
    }
}

static void scale_fp8_panel(const FloatPanel *panel) {
    const Tile *tile = panel->tile;
    PanelColumn *packed = tile->workspace;
    size_t span = (size_t)1 << tile->matrix->scaling.column_shift;
    for (size_t at = 0; at < panel->columns;) {
        float scales[PANEL_ROWS];
        for (int r = 0; r < PANEL_ROWS; r++)
            scales[r] = fp8_scale(tile->matrix, tile->first_row + min_u64(panel->row + r, tile->rows - 1),
                                  panel->first_column + at);
        for (size_t end = min_u64(at + span, panel->columns); at < end; at++) {
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                packed[at][v] *= floats_load(scales + v * LANES);
        }
    }
}

INLINE void multiply_tokens(int tokens, FloatPanel *panel, size_t first) {
    const Tile *tile = panel->tile;
    PanelColumn *packed = tile->workspace;
    const float *inputs[FLOAT_TOKENS];
    Floats sums[FLOAT_TOKENS][PANEL_VECTORS];
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS) {
        inputs[t] = (const float *)tile->inputs[first + t] + panel->first_column;
        sums[t][v] = (Floats){0};
    }
    for (size_t at = 0; at < panel->columns;) {
        prefetcher_tick(&panel->ahead);
        for (size_t end = min_u64(at + 2 * LANES, panel->columns); at < end; at++)
            FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
                sums[t][v] = floats_fma(packed[at][v], floats_splat(inputs[t][at]), sums[t][v]);
    }
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS) {
        float *out = &tile->out[first + t][panel->row + v * LANES];
        floats_store(out, floats_load(out) + sums[t][v]);
    }
}

static void multiply_panel(FloatPanel *panel) {
    size_t first = 0;
    size_t tokens = panel->tile->tokens;
    for (; first + FLOAT_TOKENS <= tokens; first += FLOAT_TOKENS)
        multiply_tokens(FLOAT_TOKENS, panel, first);
    UNROLL
    for (int count = 4; count > 0; count /= 2) {
        if (first + count <= tokens) {
            multiply_tokens(count, panel, first);
            first += count;
        }
    }
}

INLINE void gemm(WeightType type, const Tile *tile) {
    size_t columns = tile->matrix->columns;
    size_t ticks = divide_up(tile->rows, PANEL_ROWS) * (columns / LANES / 2) *
                   (2 * PANEL_VECTORS + tile->tokens / FLOAT_TOKENS);
    FloatPanel panel = {.tile = tile, .ahead = prefetcher_start(tile->upcoming, tile->upcoming_bytes, ticks)};
    memset(tile->out, 0, tile->tokens * sizeof *tile->out);
    for (panel.row = 0; panel.row < tile->rows; panel.row += PANEL_ROWS) {
        for (panel.first_column = 0; panel.first_column < columns; panel.first_column += PANEL_COLUMNS) {
            panel.columns = min_u64(PANEL_COLUMNS, columns - panel.first_column);
            pack(type, &panel);
            if (type == TYPE_FP8)
                scale_fp8_panel(&panel);
            multiply_panel(&panel);
        }
    }
}

#define FLOAT_TYPES(X) X(TYPE_F32, f32) X(TYPE_F16, f16) X(TYPE_BF16, bf16) X(TYPE_FP8, fp8)

#define DEFINE_KERNELS(type, name)                                                                           \
    static void stream_##name(const Tile *tile) {                                                            \
        stream(type, tile);                                                                                  \
    }                                                                                                        \
    static void gemm_##name(const Tile *tile) {                                                              \
        gemm(type, tile);                                                                                    \
    }
FLOAT_TYPES(DEFINE_KERNELS)

/* Runs one of FP8's kernels on weights that have no scale, by giving them a scale of 1. */
static void run_with_unit_scale(void (*kernel)(const Tile *tile), const Tile *tile) {
    static const float one = 1;
    Matrix matrix = *tile->matrix;
    matrix.type = TYPE_FP8;
    matrix.planes[PLANE_SCALES] = (Plane){.data = (const uint8_t *)&one};
    matrix.scaling = (Scaling){.type = SCALE_F32, .row_shift = WHOLE_SHIFT, .column_shift = WHOLE_SHIFT};
    Tile scaled = *tile;
    scaled.matrix = &matrix;
    kernel(&scaled);
}

static void stream_f8_e4m3(const Tile *tile) {
    run_with_unit_scale(stream_fp8, tile);
}

static void gemm_f8_e4m3(const Tile *tile) {
    run_with_unit_scale(gemm_fp8, tile);
}

/* Returns the fewest tokens for which `gemm` beats `stream`, which converts the weights again for every
 * STREAM_TOKENS tokens. FP8 costs more to convert, so its threshold is lower. */
static uint32_t gemm_tokens(WeightType type) {
    if (LANES == 16)
        return type == TYPE_FP8 ? 9 : 13;
    return type == TYPE_FP8 ? 6 : 9;
}

void LEVEL_NAME(fill_float_products)(Kernels *kernels) {
#define SET_KERNELS(type, name)                                                                              \
    kernels->products[type] =                                                                                \
        (ProductKernels){.stream = stream_##name, .gemm = gemm_##name, .gemm_tokens = gemm_tokens(type)};
    FLOAT_TYPES(SET_KERNELS)
    kernels->products[TYPE_F8_E4M3] = (ProductKernels){
        .stream = stream_f8_e4m3, .gemm = gemm_f8_e4m3, .gemm_tokens = gemm_tokens(TYPE_FP8)};
}
