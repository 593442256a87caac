/* Packs and multiplies the panels that panel.h describes. Only the packing differs from type to type. */
#include "kernels/simd/panel.h"

/* A panel has as many strips as fit the first-level cache. AVX-512's strips have twice as many rows as
 * AVX2's. */
enum { PANEL_STRIPS = LANES == 16 ? 2 : 4 };

_Static_assert(PANEL_STRIPS * sizeof(PanelStrip) <= TILE_WORKSPACE_BYTES, "a panel fits the workspace");

void LEVEL_NAME(transpose_into_panel)(PanelStrip *panel, int v, Words (*blocks)[LANES], int first, int end) {
    for (int b = first; b < end; b++) {
        Words block[LANES];
        UNROLL
        for (int r = 0; r < LANES; r++)
            block[r] = blocks[b][r];
        words_transpose(block);
        uint8_t *to = (uint8_t *)panel + (b * LANES * PANEL_VECTORS + v) * sizeof(Words);
        UNROLL
        for (int i = 0; i < LANES; i++)
            memcpy(to + i * PANEL_VECTORS * sizeof(Words), &block[i], sizeof(Words));
    }
}

/* Returns whether each scale is followed by a min that must be subtracted. Signed 8-bit codes need none. */
INLINE bool has_paired_mins(int bits, BlockShape shape) {
    return !has_sixteens(shape) && (bits < 8 || BYTE_CODE_OFFSET != 0 || shape == SHAPE_BIASED);
}

/* Computes the integer dot products of group `g`. A quad is the four codes that one lane holds. */
INLINE void dot_group(int bits, BlockShape shape, int tokens, Ints dots[][PANEL_VECTORS],
                      const PanelStrip *panel, const Strip *const *inputs, size_t g) {
    int quads = has_sixteens(shape) ? 4 : 8;
    int run = dot_run(bits) < quads ? dot_run(bits) : quads;
    /* SHAPE_SIXTEENS starts from the correction for its codes' offset, which is twice as large with 7
     * bits. */
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
        dots[t][v] =
            (Ints)words_splat(shape == SHAPE_SIXTEENS ? inputs[t]->offsets[g] : 0) * (bits == 7 ? 2 : 1);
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
INLINE void multiply_strip(int bits, BlockShape shape, int tokens, float *out, const PanelStrip *panel,
                           const Strip *const *inputs, Prefetcher *ahead) {
    Floats sums[CODE_TOKENS][PANEL_VECTORS];
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
        sums[t][v] = (Floats){0};
    size_t groups = has_sixteens(shape) ? 16 : 8;
    for (size_t g = 0; g < groups; g++) {
        if (g % (groups / 4) == 0)
            prefetcher_tick(ahead);
        Ints dots[CODE_TOKENS][PANEL_VECTORS];
        dot_group(bits, shape, tokens, dots, panel, inputs, g);
        FOR_BLOCK (t, tokens, v, PANEL_VECTORS) {
            Floats scale = panel->factors[g * (FACTORS / groups)][v];
            if (is_narrow(shape))
                scale *= inputs[t]->groups[g].scale;
            sums[t][v] = floats_fma(floats_from_ints(dots[t][v]), scale, sums[t][v]);
        }
    }
    for (size_t g = 0; shape == SHAPE_SIXTEENS_WITH_MINS && g < groups; g++)
        FOR_BLOCK (t, tokens, v, PANEL_VECTORS)
            sums[t][v] = floats_fma(panel->factors[FACTORS + g][v] * (1.f / STRIP_CODE_OFFSET),
                                    floats_from_ints((Ints)words_splat(inputs[t]->offsets[g])), sums[t][v]);
    FOR_BLOCK (t, tokens, v, PANEL_VECTORS) {
        Floats before = floats_load(out + t * TILE_ROWS + v * LANES);
        sums[t][v] = is_narrow(shape)
                         ? sums[t][v] + before
                         : floats_fma(sums[t][v], floats_splat(inputs[t]->groups[0].scale), before);
    }
    if (has_paired_mins(bits, shape)) {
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

INLINE void multiply_tokens(int bits, BlockShape shape, int tokens, Panel *panel, size_t first) {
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

INLINE void multiply_panel(int bits, BlockShape shape, Panel *panel) {
    size_t first = 0;
    size_t left = panel->tile->tokens;
    while (left > 0) {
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

/* Types with the same bits and shape share their multiplication, which is most of the code. */
/* clang-format off */
#define CODINGS(X) \
    X(4, SHAPE_NARROW) X(5, SHAPE_NARROW) X(8, SHAPE_NARROW) X(8, SHAPE_BIASED) \
    X(4, SHAPE_WIDE) X(5, SHAPE_WIDE) X(7, SHAPE_WIDE) X(8, SHAPE_WIDE) \
    X(6, SHAPE_SIXTEENS) X(7, SHAPE_SIXTEENS) X(4, SHAPE_SIXTEENS_WITH_MINS)
/* clang-format on */

#define DEFINE_MULTIPLY(bits, shape)                                                                         \
    static void multiply_##bits##_##shape(Panel *panel) {                                                    \
        multiply_panel(bits, shape, panel);                                                                  \
    }
CODINGS(DEFINE_MULTIPLY)

typedef void Multiply(Panel *panel);

static Multiply *multiply_for(int bits, BlockShape shape) {
    /* Where partial sums cannot overflow, the number of bits makes no difference, so these types share the
     * 4-bit kernels. The compiler drops the variants that this leaves unreachable. */
    if (PARTIALS_ARE_SUMS && has_paired_mins(bits, shape))
        return is_narrow(shape) ? multiply_4_SHAPE_NARROW : multiply_4_SHAPE_WIDE;
#define PICK_MULTIPLY(these_bits, this_shape)                                                                \
    if (!(PARTIALS_ARE_SUMS && has_paired_mins(these_bits, this_shape)) && bits == (these_bits) &&           \
        shape == (this_shape))                                                                               \
        return multiply_##these_bits##_##this_shape;
    CODINGS(PICK_MULTIPLY)
    __builtin_trap(); /* a type's coding is missing from the list */
}

static void pack_panel(Panel *panel, const PanelPacker *packer) {
    const Tile *tile = panel->tile;
    size_t strip_bytes = packer->strip_bytes;
    size_t row_bytes = tile->matrix->columns * strip_bytes / STRIP_VALUES;
    uint8_t padded[LANES][MAX_STRIP_BYTES];
    for (int v = 0; v < PANEL_VECTORS; v++) {
        /* Lanes past the last row repeat it. */
        const uint8_t *rows[LANES];
        size_t numbers[LANES];
        size_t offset = panel->first_strip * strip_bytes;
        for (int r = 0; r < LANES; r++) {
            numbers[r] = tile->first_row + min_u64(panel->row + v * LANES + r, tile->rows - 1);
            rows[r] = matrix_row(tile->matrix, numbers[r]) + offset;
        }
        for (size_t s = 0; s < panel->strips; s++, offset += strip_bytes) {
            /* A row that ends inside this strip is read from a padded copy. */
            for (int r = 0; offset + strip_bytes > row_bytes && r < LANES; r++)
                rows[r] = pad_strip(padded[r], rows[r], row_bytes - offset);
            prefetcher_tick(&panel->ahead);
            PanelStrip *strip = (PanelStrip *)tile->workspace + s;
            packer->pack(strip, v, rows);
            if (packer->pack_planes)
                packer->pack_planes(strip, v, tile->matrix, numbers, panel->first_strip + s);
            for (int r = 0; r < LANES; r++)
                rows[r] += strip_bytes;
        }
    }
}

void LEVEL_NAME(multiply_in_panels)(const Tile *tile, const PanelPacker *packer) {
    Multiply *multiply = multiply_for(packer->bits, packer->shape);
    size_t strips = divide_up(tile->matrix->columns, STRIP_VALUES);
    size_t ticks = divide_up(tile->rows, PANEL_ROWS) * strips *
                   (PANEL_VECTORS + 4 * divide_up(tile->tokens, CODE_TOKENS));
    Panel panel = {.tile = tile, .ahead = prefetcher_start(tile->upcoming, tile->upcoming_bytes, ticks)};
    memset(tile->out, 0, tile->tokens * sizeof *tile->out);
    for (panel.row = 0; panel.row < tile->rows; panel.row += PANEL_ROWS) {
        for (panel.first_strip = 0; panel.first_strip < strips; panel.first_strip += PANEL_STRIPS) {
            panel.strips = min_u64(PANEL_STRIPS, strips - panel.first_strip);
            pack_panel(&panel, packer);
            multiply(&panel);
        }
    }
}
