/* Products of quantised weights and 8-bit inputs.
 *
 * `stream` keeps columns in the lanes and walks each row as it lies. `gemm` first transposes a panel of
 * rows into the workspace, so that each lane is a row and an input is one broadcast; that panel stays
 * in the first-level cache while all the tokens pass over it. */
#include "kernels/simd/q4_k.h"
#include "kernels/simd/unpack.h"

enum { PANEL_STRIPS = LANES == 16 ? 2 : 4, MAX_STRIP_BYTES = 8 * sizeof(BlockQ8_0) };

_Static_assert(PANEL_STRIPS * sizeof(PanelStrip) <= TILE_WORKSPACE_BYTES, "a panel fits the workspace");

/* A row of QUANTISED_TYPES. It is always a constant, so its functions are inlined. */
typedef struct {
    WeightType type;
    size_t strip_bytes;
    int bits;
    Shape shape;
    Words (*codes)(const uint8_t *strip, int at);
    Floats (*factors)(const uint8_t *strip, int part);
} Format;

/* Where a row ends inside a strip, the rest is made of zeroed blocks, whose values are zero. */
static const uint8_t *pad_strip(uint8_t padded[MAX_STRIP_BYTES], const uint8_t *strip, size_t bytes) {
    memset(padded, 0, MAX_STRIP_BYTES);
    return memcpy(padded, strip, bytes);
}

typedef struct {
    Floats products[2], corrections;
} RowSums;

INLINE void stream_strip(Format format, RowSums *sums, const uint8_t *weights, const Strip *input) {
    Floats factors[FACTORS / LANES];
    UNROLL
    for (int part = 0; part < FACTORS / LANES; part++) {
        if (format.shape == SHAPE_SIXTEENS) {
            factors[part] = format.factors(weights, part) * input->groups[0].scale;
            Floats offsets = floats_from_ints((Ints)words_load(input->offsets + part * LANES));
            sums->corrections = floats_fma(factors[part], offsets, sums->corrections);
        } else {
            /* Even lanes get scale * scale, and odd ones min * sum. */
            factors[part] = format.factors(weights, part) * floats_load(input->groups + part * LANES / 2);
            sums->corrections += factors[part];
        }
    }
    /* Where a vector of codes has one scale, a load from memory spreads it and spares a shuffle. */
    bool one_scale = VECTOR_BYTES <= (format.shape == SHAPE_SIXTEENS ? 16 : 32);
    if (one_scale)
        __asm__("" : "+m"(factors));
    UNROLL
    for (int at = 0; at < STRIP_VALUES; at += VECTOR_BYTES) {
        Ints dots =
            dot_step((Ints){0}, format.codes(weights, at), words_load(input->codes + at), format.bits);
        Words index = format.shape == SHAPE_SIXTEENS ? run_numbers(at, 16) : run_numbers(at, 32) * 2;
        Floats scales = one_scale ? floats_splat(factors[at / 16 / LANES][index[0] % LANES])
                                  : floats_spread(factors[at / 16 / LANES], (Ints)(index % LANES));
        Floats *sum = &sums->products[at / VECTOR_BYTES % 2];
        *sum = floats_fma(floats_from_ints(dot_finish(dots)), scales, *sum);
    }
}

INLINE void stream(Format format, const Tile *tile) {
#if defined(LEVEL_AVX512)
    if (format.type == TYPE_Q4_K && tile->matrix->columns <= MAX_REGROUPED_COLUMNS) {
        stream_q4_k_regrouped(tile);
        return;
    }
#endif
    size_t strips = tile->matrix->columns / STRIP_VALUES;
    size_t tail_bytes = tile->matrix->columns % STRIP_VALUES * format.strip_bytes / STRIP_VALUES;
    Floats signs = format.shape == SHAPE_SIXTEENS ? floats_splat(1) : floats_from_ints(-(lane_numbers() & 1));
    for (uint32_t r = 0; r < tile->rows; r++) {
        for (uint32_t t = 0; t < tile->tokens; t++) {
            const uint8_t *weights = matrix_row(tile->matrix, tile->first_row + r);
            const Strip *input = tile->inputs[t];
            RowSums sums = {0};
            for (size_t s = 0; s < strips; s++, weights += format.strip_bytes) {
                UNROLL
                for (size_t line = 0; line < format.strip_bytes; line += CACHE_LINE)
                    prefetch_near(weights, STREAM_AHEAD + line);
                stream_strip(format, &sums, weights, input + s);
            }
            if (format.shape == SHAPE_NARROW && tail_bytes) {
                for (size_t line = 0; line < tail_bytes; line += CACHE_LINE)
                    prefetch_near(weights, STREAM_AHEAD + line);
                stream_strip(format, &sums, pad_strip(tile->workspace, weights, tail_bytes), input + strips);
            }
            tile->out[t][r] =
                floats_sum(floats_fma(sums.corrections, signs, sums.products[0] + sums.products[1]));
        }
    }
}

/* Fills vector `v` of a panel's strip from one strip of each of LANES rows. */
INLINE void pack(Format format, PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {
    if (format.type == TYPE_Q4_K) {
        pack_q4_k_directly(panel, v, rows);
        return;
    }
    Words block[LANES];
    UNROLL
    for (int at = 0; at < STRIP_VALUES; at += VECTOR_BYTES) {
        UNROLL
        for (int r = 0; r < LANES; r++)
            block[r] = format.codes(rows[r], at);
        words_transpose(block);
        UNROLL
        for (int i = 0; i < LANES; i++)
            panel->codes[at / 4 + i][v] = block[i];
    }
    UNROLL
    for (int part = 0; part < FACTORS / LANES; part++) {
        UNROLL
        for (int r = 0; r < LANES; r++)
            block[r] = (Words)format.factors(rows[r], part);
        words_transpose(block);
        UNROLL
        for (int i = 0; i < LANES; i++)
            panel->factors[part * LANES + i][v] = (Floats)block[i];
    }
}

/* The integer dot products of group `g`. */
INLINE void dot_group(int bits, Shape shape, int tokens, Ints dots[][PANEL_VECTORS], const PanelStrip *panel,
                      const Strip *const *inputs, size_t g) {
    int quads = shape == SHAPE_SIXTEENS ? 4 : 8, run = dot_run(bits) < quads ? dot_run(bits) : quads;
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
        dots[t][v] = (Ints)words_splat(shape == SHAPE_SIXTEENS ? inputs[t]->offsets[g] : 0);
    UNROLL
    for (int first = 0; first < quads; first += run) {
        Ints partials[CODE_TOKENS][PANEL_VECTORS];
        FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
            partials[t][v] = PARTIALS_ARE_SUMS ? dots[t][v] : (Ints){0};
        UNROLL
        for (int i = 0; i < run; i++) {
            size_t quad = g * quads + first + i;
            FOR_BLOCK (t, tokens, v, PANEL_VECTORS) {
                Words input = words_splat(load_u32(inputs[t]->codes + 4 * quad));
                partials[t][v] = dot_step(partials[t][v], panel->codes[quad][v], input, bits);
                PIN(partials[t][v]);
            }
        }
        FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
            dots[t][v] = dot_finish(partials[t][v]) + (PARTIALS_ARE_SUMS ? (Ints){0} : dots[t][v]);
    }
}

/* Adds one strip's products to out[t][0 to PANEL_ROWS]. */
INLINE void multiply_strip(int bits, Shape shape, int tokens, float *out, const PanelStrip *panel,
                           const Strip *const *inputs, Prefetcher *ahead) {
    Floats sums[CODE_TOKENS][PANEL_VECTORS];
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
        sums[t][v] = (Floats){0};
    size_t groups = shape == SHAPE_SIXTEENS ? 16 : 8;
    for (size_t g = 0; g < groups; g++) {
        if (g % (groups / 4) == 0)
            prefetcher_tick(ahead);
        Ints dots[CODE_TOKENS][PANEL_VECTORS];
        dot_group(bits, shape, tokens, dots, panel, inputs, g);
        FOR_BLOCK (t, tokens, v, PANEL_VECTORS) {
            Floats scale = panel->factors[g * (FACTORS / groups)][v];
            if (shape == SHAPE_NARROW)
                scale *= inputs[t]->groups[g].scale;
            sums[t][v] = floats_fma(floats_from_ints(dots[t][v]), scale, sums[t][v]);
        }
    }
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS) {
        Floats before = floats_load(out + t * TILE_ROWS + v * LANES);
        sums[t][v] = shape == SHAPE_NARROW
                         ? sums[t][v] + before
                         : floats_fma(sums[t][v], floats_splat(inputs[t]->groups[0].scale), before);
    }
    if (shape != SHAPE_SIXTEENS && (bits < 8 || BYTE_CODE_OFFSET != 0)) {
        for (size_t g = 0; g < groups; g++)
            FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
                sums[t][v] = floats_fma(-panel->factors[2 * g + 1][v], floats_splat(inputs[t]->groups[g].sum),
                                        sums[t][v]);
    }
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
        floats_store(out + t * TILE_ROWS + v * LANES, sums[t][v]);
}

/* Some strips of some rows of a tile, unpacked in its workspace. */
typedef struct {
    const Tile *tile;
    size_t row, first_strip, strips;
    Prefetcher ahead;
} Panel;

INLINE void multiply_tokens(int bits, Shape shape, int tokens, Panel *panel, size_t first) {
    const Tile *tile = panel->tile;
    Prefetcher ahead = panel->ahead;
    for (size_t s = 0; s < panel->strips; s++) {
        const Strip *inputs[CODE_TOKENS];
        UNROLL
        for (int t = 0; t < tokens; t++)
            inputs[t] = (const Strip *)tile->inputs[first + t] + panel->first_strip + s;
        multiply_strip(bits, shape, tokens, &tile->out[first][panel->row],
                       (const PanelStrip *)tile->workspace + s, inputs, &ahead);
    }
    panel->ahead = ahead;
}

INLINE void multiply_panel(int bits, Shape shape, Panel *panel) {
    for (size_t first = 0, left = panel->tile->tokens; left;) {
        size_t tokens = block_size(left, CODE_TOKENS);
        if (tokens == CODE_TOKENS)
            multiply_tokens(bits, shape, CODE_TOKENS, panel, first);
        else if (tokens == 4)
            multiply_tokens(bits, shape, 4, panel, first);
        else if (tokens == 3)
            multiply_tokens(bits, shape, 3, panel, first);
        else if (tokens == 2)
            multiply_tokens(bits, shape, 2, panel, first);
        else
            multiply_tokens(bits, shape, 1, panel, first);
        first += tokens;
        left -= tokens;
    }
}

typedef void PackFunction(PanelStrip *panel, int v, const uint8_t *const rows[LANES]);

static void pack_panel(Panel *panel, size_t strip_bytes, PackFunction *pack_rows) {
    const Tile *tile = panel->tile;
    size_t row_bytes = tile->matrix->columns * strip_bytes / STRIP_VALUES;
    uint8_t padded[LANES][MAX_STRIP_BYTES];
    for (int v = 0; v < PANEL_VECTORS; v++) {
        /* Lanes past the last row repeat it. */
        const uint8_t *rows[LANES];
        size_t offset = panel->first_strip * strip_bytes;
        for (int r = 0; r < LANES; r++)
            rows[r] = matrix_row(tile->matrix,
                                 tile->first_row + min_u64(panel->row + v * LANES + r, tile->rows - 1)) +
                      offset;
        for (size_t s = 0; s < panel->strips; s++, offset += strip_bytes) {
            for (int r = 0; offset + strip_bytes > row_bytes && r < LANES; r++)
                rows[r] = pad_strip(padded[r], rows[r], row_bytes - offset);
            prefetcher_tick(&panel->ahead);
            pack_rows((PanelStrip *)tile->workspace + s, v, rows);
            for (int r = 0; r < LANES; r++)
                rows[r] += strip_bytes;
        }
    }
}

static void gemm(const Tile *tile, size_t strip_bytes, PackFunction *pack_rows, void (*multiply)(Panel *)) {
    size_t strips = divide_up(tile->matrix->columns, STRIP_VALUES);
    size_t ticks = divide_up(tile->rows, PANEL_ROWS) * strips *
                   (PANEL_VECTORS + 4 * divide_up(tile->tokens, CODE_TOKENS));
    Panel panel = {tile, .ahead = prefetcher_start(tile->upcoming, tile->upcoming_bytes, ticks)};
    memset(tile->out, 0, tile->tokens * sizeof *tile->out);
    for (panel.row = 0; panel.row < tile->rows; panel.row += PANEL_ROWS) {
        for (panel.first_strip = 0; panel.first_strip < strips; panel.first_strip += PANEL_STRIPS) {
            panel.strips = min_u64(PANEL_STRIPS, strips - panel.first_strip);
            pack_panel(&panel, strip_bytes, pack_rows);
            multiply(&panel);
        }
    }
}

#define DEFINE_KERNELS(type, name, bytes, bits, shape)                                                       \
    _Static_assert((bytes) <= MAX_STRIP_BYTES, "a strip fits its padding");                                  \
    static void stream_##name(const Tile *tile) {                                                            \
        stream((Format){type, bytes, bits, shape, codes_##name, factors_##name}, tile);                      \
    }                                                                                                        \
    static void pack_##name(PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {                    \
        pack((Format){type, bytes, bits, shape, codes_##name, factors_##name}, panel, v, rows);              \
    }                                                                                                        \
    static void multiply_##name(Panel *panel) {                                                              \
        multiply_panel(bits, shape, panel);                                                                  \
    }                                                                                                        \
    static void gemm_##name(const Tile *tile) {                                                              \
        gemm(tile, bytes, pack_##name, multiply_##name);                                                     \
    }
QUANTISED_TYPES(DEFINE_KERNELS)

void LEVEL_NAME(fill_quantised_products)(Kernels *kernels) {
#define SET_KERNELS(type, name, ...)                                                                         \
    kernels->products[type] = (ProductKernels){stream_##name, gemm_##name, CODE_GEMM_TOKENS};
    QUANTISED_TYPES(SET_KERNELS)
}
