/* Products for the integer and FP4 types that keep their scales in planes of their own. The scales' type and
 * the size of a group vary at run time, so that one kernel serves them all. */
#include "kernels/simd/nibble_levels.h"
#include "kernels/simd/panel.h"

#define PLANAR_TYPES(X)                                                                                      \
    X(TYPE_AFFINE4, affine4, STRIP_VALUES / 2, 4, SHAPE_NARROW, codes_of_nibbles)                            \
    X(TYPE_AFFINE8, affine8, STRIP_VALUES, 8, SHAPE_BIASED, codes_of_bytes)                                  \
    X(TYPE_INT4, int4, STRIP_VALUES / 2, 4, SHAPE_NARROW, codes_of_nibbles)                                  \
    X(TYPE_FP4, fp4, STRIP_VALUES / 2, 5, SHAPE_NARROW, codes_of_fp4)

enum {
    GROUPS = 8, /* of 32 codes, in a strip */
    GROUPS_PER_LOAD = LANES < 8 ? LANES : 8,
    SCALES_AHEAD =
        STREAM_AHEAD / 8, /* scales are read more slowly than codes, so they are prefetched less far */
    /* A strip's scales are loaded as whole vectors, which reach this far. */
    SCALES_REACH = 64,
};

INLINE Words codes_of_bytes(const uint8_t *strip, int at) {
    return words_load(strip + at) ^ (128 - BYTE_CODE_OFFSET) * 0x01010101u;
}

INLINE Words codes_of_fp4(const uint8_t *strip, int at) {
    return codes_from_fp4(codes_of_nibbles(strip, at));
}

INLINE bool has_biases(WeightType type) {
    return type == TYPE_AFFINE4 || type == TYPE_AFFINE8;
}

INLINE Floats load_scales(ScaleType type, const uint8_t *from) {
    if (type == SCALE_BF16)
        return floats_load_bf16(from);
    if (type == SCALE_E8M0)
        return (Floats)(bytes_pick(from, (Words)lane_numbers() | 0x80808000) << 23);
    return type == SCALE_F16 ? floats_load_f16(from) : floats_load(from);
}

/* The facts about a matrix's planes that are the same for every row. */
typedef struct {
    ScaleType type;
    uint32_t shift; /* a group's number, shifted right by this, is the number of its scale */
    size_t scale_bytes;
    size_t groups;                    /* of 32 codes, in a row */
    const uint8_t *ends[PLANE_COUNT]; /* just past each plane's last byte */
} PlaneReader;

INLINE PlaneReader reader_of(WeightType type, const Matrix *matrix) {
    Scaling scaling = matrix->scaling;
    PlaneReader reader = {.type = scaling.type,
                          .shift = scaling.column_shift - LEAST_COLUMN_SHIFT,
                          .scale_bytes = scale_bytes(scaling.type),
                          .groups = matrix->columns / 32};
    size_t row_bytes = (((reader.groups - 1) >> reader.shift) + 1) * reader.scale_bytes;
    reader.ends[PLANE_CODES] =
        matrix_row(matrix, matrix->rows - 1) + matrix->columns / (type == TYPE_AFFINE8 ? 1 : 2);
    for (int plane = PLANE_SCALES; plane <= (has_biases(type) ? PLANE_BIASES : PLANE_SCALES); plane++)
        reader.ends[plane] = matrix->planes[plane].data +
                             scaling_row(scaling, matrix->rows - 1) * matrix->planes[plane].row_stride +
                             row_bytes;
    return reader;
}

typedef struct {
    const uint8_t *scales, *biases;
} ScaleRow;

INLINE ScaleRow scale_row(WeightType type, const Matrix *matrix, size_t row) {
    const Plane *planes = matrix->planes;
    row = scaling_row(matrix->scaling, row);
    return (ScaleRow){planes[PLANE_SCALES].data + row * planes[PLANE_SCALES].row_stride,
                      has_biases(type) ? planes[PLANE_BIASES].data + row * planes[PLANE_BIASES].row_stride
                                       : NULL};
}

/* Returns an address from which `reach` bytes can be loaded. A load may run on into the next rows, but one
 * that would pass the plane's `end` gets a zero-padded copy. */
INLINE const uint8_t *safe_to_load(uint8_t padded[MAX_STRIP_BYTES], const uint8_t *from, size_t reach,
                                   const uint8_t *end) {
    if (end - from < (ptrdiff_t)reach)
        from = pad_strip(padded, from, from < end ? (size_t)(end - from) : 0);
    return from;
}

/* Loads a strip's (scale, min) pairs. Those past the row's end are zero. `careful` must be set for rows so
 * near the end of a plane that a whole vector might leave it. */
INLINE void load_factors(WeightType type, const PlaneReader *reader, ScaleRow row, size_t strip, bool careful,
                         Floats factors[FACTORS / LANES]) {
    Ints odd = -(lane_numbers() & 1);
    UNROLL
    for (int first = 0; first < GROUPS; first += GROUPS_PER_LOAD) {
        size_t group = strip * GROUPS + first;
        size_t offset = (min_u64(group, reader->groups - 1) >> reader->shift) * reader->scale_bytes;
        uint8_t padded[MAX_STRIP_BYTES];
        const uint8_t *from = row.scales + offset;
        Floats scales = load_scales(
            reader->type,
            careful ? safe_to_load(padded, from, SCALES_REACH, reader->ends[PLANE_SCALES]) : from);
        Floats mins = {0};
        if (has_biases(type)) {
            from = row.biases + offset;
            mins = -load_scales(reader->type,
                                careful ? safe_to_load(padded, from, SCALES_REACH, reader->ends[PLANE_BIASES])
                                        : from);
        }
        if (type == TYPE_AFFINE8 && BYTE_CODE_OFFSET == 0)
            mins -= scales * 128;
        UNROLL
        for (int i = 0; i < 2 * GROUPS_PER_LOAD / LANES; i++) {
            Ints groups = (lane_numbers() + i * LANES) / 2;
            Ints index = groups >> reader->shift;
            Floats pairs = floats_pick(scales, index);
            if (has_biases(type))
                pairs = floats_select(odd, floats_pick(mins, index), pairs);
            else if (type == TYPE_FP4)
                pairs *= floats_select(odd, floats_splat(0.5f * FP4_CODE_OFFSET), floats_splat(0.5f));
            else
                pairs *= floats_select(odd, floats_splat(8), floats_splat(1));
            factors[2 * first / LANES + i] =
                (Floats)((Ints)pairs & (groups < (int32_t)(reader->groups - group)));
        }
    }
}

INLINE void read_strips(Format format, const PlaneReader *reader, const uint8_t *codes, ScaleRow row,
                        StripConsumer *consumer, bool careful) {
    for (size_t s = 0; s * GROUPS < reader->groups; s++) {
        const uint8_t *strip = codes + s * format.strip_bytes;
        UNROLL
        for (size_t line = 0; line < format.strip_bytes; line += CACHE_LINE)
            prefetch_near(strip, STREAM_AHEAD + line);
        size_t ahead = (s * GROUPS >> reader->shift) * reader->scale_bytes + SCALES_AHEAD;
        prefetch_near(row.scales, ahead);
        if (has_biases(format.type))
            prefetch_near(row.biases, ahead);
        Floats factors[FACTORS / LANES];
        load_factors(format.type, reader, row, s, careful, factors);
        uint8_t padded[MAX_STRIP_BYTES];
        if (careful)
            strip = safe_to_load(padded, strip, format.strip_bytes, reader->ends[PLANE_CODES]);
        consume_strip(format, consumer, strip, factors);
    }
}

/* The context is the matrix's PlaneReader. */
INLINE void read_planes(Format format, const Matrix *matrix, size_t number, const void *context,
                        StripConsumer *consumer) {
    const PlaneReader *reader = context;
    ptrdiff_t code_reach = (ptrdiff_t)(divide_up(reader->groups, GROUPS) * format.strip_bytes);
    ptrdiff_t scale_reach =
        (ptrdiff_t)((reader->groups >> reader->shift) * reader->scale_bytes + SCALES_REACH);
    const uint8_t *codes = matrix_row(matrix, number);
    ScaleRow row = scale_row(format.type, matrix, number);
    bool near_end = reader->ends[PLANE_CODES] - codes < code_reach ||
                    reader->ends[PLANE_SCALES] - row.scales < scale_reach ||
                    (has_biases(format.type) && reader->ends[PLANE_BIASES] - row.biases < scale_reach);
    /* Each call has a constant, so that the usual one is compiled without the checks. */
    if (near_end)
        read_strips(format, reader, codes, row, consumer, true);
    else
        read_strips(format, reader, codes, row, consumer, false);
}

INLINE void stream_planes(Format format, const Tile *tile) {
    PlaneReader reader = reader_of(format.type, tile->matrix);
    stream_rows(format, read_planes, &reader, tile);
}

INLINE void pack_planes(WeightType type, PanelStrip *panel, int v, const Matrix *matrix,
                        const size_t rows[LANES], size_t strip) {
    PlaneReader reader = reader_of(type, matrix);
    Words blocks[STRIP_VECTORS][LANES];
    for (int r = 0; r < LANES; r++) {
        Floats factors[FACTORS / LANES];
        load_factors(type, &reader, scale_row(type, matrix, rows[r]), strip, true, factors);
        UNROLL
        for (int part = 0; part < FACTORS / LANES; part++)
            blocks[CODE_VECTORS + part][r] = (Words)factors[part];
    }
    LEVEL_NAME(transpose_into_panel)(panel, v, blocks, CODE_VECTORS, CODE_VECTORS + FACTORS / LANES);
}

#define DEFINE_KERNELS(type, name, bytes, bits, shape, codes)                                                \
    static void stream_##name(const Tile *tile) {                                                            \
        stream_planes(FORMAT(type, bytes, bits, shape, codes, NULL), tile);                                  \
    }                                                                                                        \
    static void pack_##name(PanelStrip *panel, int v, const uint8_t *const rows[LANES]) {                    \
        pack_by_rows(FORMAT(type, bytes, bits, shape, codes, NULL), panel, v, rows);                         \
    }                                                                                                        \
    static void pack_planes_##name(PanelStrip *panel, int v, const Matrix *matrix, const size_t rows[LANES], \
                                   size_t strip) {                                                           \
        pack_planes(type, panel, v, matrix, rows, strip);                                                    \
    }                                                                                                        \
    static void gemm_##name(const Tile *tile) {                                                              \
        LEVEL_NAME(multiply_in_panels)                                                                       \
        (tile, &PANEL_PACKER(bytes, bits, shape, pack_##name, pack_planes_##name));                          \
    }
PLANAR_TYPES(DEFINE_KERNELS)

void LEVEL_NAME(fill_planar_products)(Kernels *kernels) {
    PLANAR_TYPES(SET_PRODUCTS)
}
