/* Products for NVFP4, in GGUF's blocks and in the planes of a safetensors checkpoint. It has a scale for each
 * 16 weights, as Q6_K has, so its levels become six-bit codes and share that type's multiplication. The scale
 * of the whole tensor is applied to the finished sums. */
#include "kernels/simd/fields.h"
#include "kernels/simd/nibble_levels.h"
#include "kernels/simd/panel.h"

enum {
    CODE_BITS = 6,
    STRIP_SCALES = STRIP_VALUES / NVFP4_GROUP,
    PLANAR_STRIP_BYTES = STRIP_VALUES / 2,
};

/* The levels are twice the E2M1 numbers, so the factors are half the scales. */
INLINE Words codes_from_e2m1(Words nibbles) {
    Levels levels = (Levels){FP4_LEVELS} + (1 << (CODE_BITS - 1));
    return bytes_pick(&levels, nibbles);
}

/* Returns half the magnitude of the E4M3 number in each lane. A subnormal one counts units of 2^-9. The
 * others move into a float's fields, where the exponent has another bias. */
INLINE Floats halved_magnitudes(Words scales) {
    Words bits = scales & 127;
    Floats normal = (Floats)((bits << 20) + ((127 - 7 - 1) << 23));
    return floats_select((Ints)bits < 8, floats_from_words(bits) * 0x1p-10f, normal);
}

static void apply_tensor_scale(const Tile *tile) {
    Scaling scaling = tile->matrix->scaling;
    Plane plane = tile->matrix->planes[PLANE_SCALES];
    float scales[TILE_ROWS];
    for (uint32_t r = 0; r < tile->rows; r++) {
        size_t row = scaling_row(scaling, tile->first_row + r);
        scales[r] = scale_at(scaling.type, plane.data + row * plane.row_stride, 0);
    }
    for (uint32_t t = 0; t < tile->tokens; t++) {
        for (uint32_t r = 0; r < tile->rows; r += LANES) {
            size_t left = tile->rows - r;
            float *out = tile->out[t] + r;
            floats_store_some(out, floats_load_some(out, left) * floats_load_some(scales + r, left), left);
        }
    }
}

/* GGUF's blocks */

/* Each group's eight bytes are taken twice: first for their low nibbles, and then for their high ones. */
INLINE Words codes_nvfp4(const uint8_t *strip, int at) {
    const uint8_t *nibbles = strip + at / 64 * sizeof(BlockNVFP4) + offsetof(BlockNVFP4, nibbles);
    Words two_groups = bytes_of_doubled_runs(nibbles, 16, at % 64);
    Words lanes = (Words)lane_numbers();
    Words first_bytes = run_numbers(at, NVFP4_GROUP) % 2 * 8 + lanes % 2 * 4;
    Words bytes = bytes_shuffle(two_groups, first_bytes * EACH_BYTE + 0x03020100);
    return codes_from_e2m1(bytes >> (lanes / 2 % 2 * 4) & LOW_NIBBLES);
}

INLINE Floats factors_nvfp4(const uint8_t *strip, int part) {
    FourWords gathered = {0};
    UNROLL
    for (int i = 0; i < 4; i++)
        gathered[i] = load_u32(strip + i * sizeof(BlockNVFP4));
    Words scales = lanes_pick((const uint8_t *)&gathered, factor_numbers(part));
    return floats_select((Ints)scales == NVFP4_ZERO_SCALE, floats_splat(0), halved_magnitudes(scales));
}

DEFINE_PRODUCTS(stream_blocks, pack_by_rows, TYPE_NVFP4, nvfp4, 4 * sizeof(BlockNVFP4), CODE_BITS,
                SHAPE_SIXTEENS)

static void stream_scaled(const Tile *tile) {
    stream_nvfp4(tile);
    apply_tensor_scale(tile);
}

static void gemm_scaled(const Tile *tile) {
    gemm_nvfp4(tile);
    apply_tensor_scale(tile);
}

/* A checkpoint's planes */

INLINE Words codes_planar(const uint8_t *strip, int at) {
    return codes_from_e2m1(codes_of_nibbles(strip, at));
}

/* This takes a strip's scales, in place of its codes. They are true E4M3 numbers, with a sign and a NaN. */
INLINE Floats factors_planar(const uint8_t *strip_scales, int part) {
    Words scales = lanes_pick(strip_scales, factor_numbers(part));
    Floats factors = (Floats)((Words)halved_magnitudes(scales) | (scales & 128) << 24);
    return floats_select((Ints)(scales & 127) == 127, floats_splat(NAN), factors);
}

#define PLANAR_FORMAT(read_factors)                                                                          \
    FORMAT(TYPE_NVFP4_PLANAR, PLANAR_STRIP_BYTES, CODE_BITS, SHAPE_SIXTEENS, codes_planar, read_factors)

INLINE const uint8_t *group_scales(const Matrix *matrix, size_t row) {
    Plane plane = matrix->planes[PLANE_GROUP_SCALES];
    return plane.data + row * plane.row_stride;
}

INLINE void read_planar(Format format, const Matrix *matrix, size_t row, const void *context,
                        StripConsumer *consumer) {
    (void)context;
    const uint8_t *codes = matrix_row(matrix, row);
    const uint8_t *scales = group_scales(matrix, row);
    size_t left = matrix->columns;
    for (; left >= STRIP_VALUES; left -= STRIP_VALUES) {
        UNROLL
        for (size_t line = 0; line < PLANAR_STRIP_BYTES; line += CACHE_LINE)
            prefetch_near(codes, STREAM_AHEAD + line);
        prefetch_near(scales, STREAM_AHEAD * STRIP_SCALES / PLANAR_STRIP_BYTES);
        consume_block(format, consumer, scales, codes);
        codes += PLANAR_STRIP_BYTES;
        scales += STRIP_SCALES;
    }
    if (left > 0) {
        uint8_t padded_codes[MAX_STRIP_BYTES];
        uint8_t padded_scales[STRIP_SCALES] = {0};
        memcpy(padded_scales, scales, left / NVFP4_GROUP);
        consume_block(format, consumer, padded_scales, pad_strip(padded_codes, codes, left / 2));
    }
}

static void stream_planar(const Tile *tile) {
    stream_rows(PLANAR_FORMAT(factors_planar), read_planar, NULL, tile);
    apply_tensor_scale(tile);
}

static void pack_planar_codes(PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {
    pack_by_rows(PLANAR_FORMAT(NULL), panel, v, rows);
}

static void pack_planar_scales(PanelStrip *panel, int v, const Matrix *matrix, const size_t rows[LANES],
                               size_t strip) {
    size_t first = strip * STRIP_SCALES;
    size_t left = matrix->columns / NVFP4_GROUP - first;
    Words blocks[STRIP_VECTORS][LANES];
    for (int r = 0; r < LANES; r++) {
        const uint8_t *scales = group_scales(matrix, rows[r]) + first;
        uint8_t padded[STRIP_SCALES] = {0};
        if (left < STRIP_SCALES)
            scales = memcpy(padded, scales, left);
        UNROLL
        for (int part = 0; part < FACTORS / LANES; part++)
            blocks[CODE_VECTORS + part][r] = (Words)factors_planar(scales, part);
    }
    LEVEL_NAME(transpose_into_panel)(panel, v, blocks, CODE_VECTORS, CODE_VECTORS + FACTORS / LANES);
}

static void gemm_planar(const Tile *tile) {
    PanelPacker packer =
        PANEL_PACKER(PLANAR_STRIP_BYTES, CODE_BITS, SHAPE_SIXTEENS, pack_planar_codes, pack_planar_scales);
    LEVEL_NAME(multiply_in_panels)(tile, &packer);
    apply_tensor_scale(tile);
}

#define NVFP4_TYPES(X) X(TYPE_NVFP4, nvfp4, ) X(TYPE_NVFP4_SCALED, scaled, ) X(TYPE_NVFP4_PLANAR, planar, )

void LEVEL_NAME(fill_nvfp4_products)(Kernels *kernels) {
    NVFP4_TYPES(SET_PRODUCTS)
}
