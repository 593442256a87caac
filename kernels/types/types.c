/* The table of weight types, and the sizes and addresses of a matrix's planes. */
#include "kernels/types/types.h"

#include "io/base/basics.h"
#include "kernels/types/blocks.h"

/* Describes a type whose blocks hold `values` weights in `bytes` bytes of the first of its `planes`. */
#define TYPE_ROW(type_name, values, bytes, planes, input_encoding)                                           \
    {                                                                                                        \
        .traits = {.name = (type_name),                                                                      \
                   .block_values = (values),                                                                 \
                   .block_bytes = (bytes),                                                                   \
                   .plane_count = (planes)},                                                                 \
        .encoding = (input_encoding)                                                                         \
    }

static const struct {
    TypeTraits traits;
    Encoding encoding;
} types[TYPE_COUNT] = {
    [TYPE_F32] = TYPE_ROW("F32", 1, 4, 1, ENCODING_NONE),
    [TYPE_F16] = TYPE_ROW("F16", 1, 2, 1, ENCODING_NONE),
    [TYPE_BF16] = TYPE_ROW("BF16", 1, 2, 1, ENCODING_NONE),
    [TYPE_Q8_0] = TYPE_ROW("Q8_0", 32, sizeof(BlockQ8_0), 1, ENCODING_NARROW),
    [TYPE_Q4_0] = TYPE_ROW("Q4_0", 32, sizeof(BlockQ4_0), 1, ENCODING_NARROW),
    [TYPE_Q5_0] = TYPE_ROW("Q5_0", 32, sizeof(BlockQ5_0), 1, ENCODING_NARROW),
    [TYPE_Q4_K] = TYPE_ROW("Q4_K", 256, sizeof(BlockQ4_K), 1, ENCODING_WIDE),
    [TYPE_Q5_K] = TYPE_ROW("Q5_K", 256, sizeof(BlockQ5_K), 1, ENCODING_WIDE),
    [TYPE_Q6_K] = TYPE_ROW("Q6_K", 256, sizeof(BlockQ6_K), 1, ENCODING_WIDE),
    [TYPE_Q4_1] = TYPE_ROW("Q4_1", 32, sizeof(BlockQ4_1), 1, ENCODING_NARROW),
    [TYPE_Q5_1] = TYPE_ROW("Q5_1", 32, sizeof(BlockQ5_1), 1, ENCODING_NARROW),
    [TYPE_Q2_K] = TYPE_ROW("Q2_K", 256, sizeof(BlockQ2_K), 1, ENCODING_WIDE),
    [TYPE_Q3_K] = TYPE_ROW("Q3_K", 256, sizeof(BlockQ3_K), 1, ENCODING_WIDE),
    [TYPE_MXFP4] = TYPE_ROW("MXFP4", 32, sizeof(BlockMXFP4), 1, ENCODING_NARROW),
    [TYPE_IQ4_NL] = TYPE_ROW("IQ4_NL", 32, sizeof(BlockIQ4_NL), 1, ENCODING_NARROW),
    [TYPE_IQ4_XS] = TYPE_ROW("IQ4_XS", 256, sizeof(BlockIQ4_XS), 1, ENCODING_WIDE),
    [TYPE_IQ3_S] = TYPE_ROW("IQ3_S", 256, sizeof(BlockIQ3_S), 1, ENCODING_WIDE),
    [TYPE_IQ3_XXS] = TYPE_ROW("IQ3_XXS", 256, sizeof(BlockIQ3_XXS), 1, ENCODING_WIDE),
    [TYPE_IQ2_S] = TYPE_ROW("IQ2_S", 256, sizeof(BlockIQ2_S), 1, ENCODING_WIDE),
    [TYPE_IQ2_XS] = TYPE_ROW("IQ2_XS", 256, sizeof(BlockIQ2_XS), 1, ENCODING_WIDE),
    [TYPE_IQ2_XXS] = TYPE_ROW("IQ2_XXS", 256, sizeof(BlockIQ2_XXS), 1, ENCODING_WIDE),
    [TYPE_IQ1_M] = TYPE_ROW("IQ1_M", 256, sizeof(BlockIQ1_M), 1, ENCODING_WIDE),
    [TYPE_IQ1_S] = TYPE_ROW("IQ1_S", 256, sizeof(BlockIQ1_S), 1, ENCODING_WIDE),
    [TYPE_Q2_0] = TYPE_ROW("Q2_0", 64, sizeof(BlockQ2_0), 1, ENCODING_NARROW),
    [TYPE_NVFP4] = TYPE_ROW("NVFP4", 64, sizeof(BlockNVFP4), 1, ENCODING_WIDE),
    [TYPE_F8_E4M3] = TYPE_ROW("F8_E4M3", 1, 1, 1, ENCODING_NONE),
    [TYPE_AFFINE4] = TYPE_ROW("AFFINE4", 32, 16, 3, ENCODING_NARROW),
    [TYPE_AFFINE8] = TYPE_ROW("AFFINE8", 32, 32, 3, ENCODING_NARROW),
    [TYPE_INT4] = TYPE_ROW("INT4", 32, 16, 2, ENCODING_NARROW),
    [TYPE_FP4] = TYPE_ROW("FP4", 32, 16, 2, ENCODING_NARROW),
    [TYPE_FP8] = TYPE_ROW("FP8", 1, 1, 2, ENCODING_NONE),
    [TYPE_NVFP4_SCALED] = TYPE_ROW("NVFP4_SCALED", 64, sizeof(BlockNVFP4), 2, ENCODING_WIDE),
    [TYPE_NVFP4_PLANAR] = TYPE_ROW("NVFP4_PLANAR", 32, 16, 3, ENCODING_WIDE),
};

const TypeTraits *type_traits(WeightType type) {
    return &types[type].traits;
}

Encoding type_encoding(WeightType type) {
    return types[type].encoding;
}

bool type_from_name(const char *name, WeightType *type) {
    for (WeightType candidate = 0; candidate < TYPE_COUNT; candidate++) {
        if (strcmp(name, types[candidate].traits.name) == 0) {
            *type = candidate;
            return true;
        }
    }
    return false;
}

size_t type_row_bytes(WeightType type, size_t columns) {
    return columns / types[type].traits.block_values * types[type].traits.block_bytes;
}

size_t matrix_plane_rows(const Matrix *matrix, uint32_t plane) {
    if (!plane_is_tiled(matrix->type, plane))
        return matrix->rows;
    return scaling_row(matrix->scaling, matrix->rows - 1) + 1;
}

size_t matrix_plane_row_bytes(const Matrix *matrix, uint32_t plane) {
    if (plane == PLANE_CODES)
        return type_row_bytes(matrix->type, matrix->columns);
    if (!plane_is_tiled(matrix->type, plane))
        return matrix->columns / NVFP4_GROUP;
    return divide_up(matrix->columns, (size_t)1 << matrix->scaling.column_shift) *
           scale_bytes(matrix->scaling.type);
}

size_t matrix_plane_unit(const Matrix *matrix, uint32_t plane) {
    if (plane == PLANE_CODES)
        return types[matrix->type].traits.block_bytes;
    return plane_is_tiled(matrix->type, plane) ? scale_bytes(matrix->scaling.type) : 1;
}

size_t matrix_bytes(const Matrix *matrix) {
    size_t bytes = 0;
    for (uint32_t plane = 0; plane < types[matrix->type].traits.plane_count; plane++)
        bytes += matrix_plane_rows(matrix, plane) * matrix_plane_row_bytes(matrix, plane);
    return bytes;
}

Matrix matrix_rows(const Matrix *matrix, size_t first, size_t count) {
    Matrix part = *matrix;
    part.rows = (uint32_t)count;
    part.planes[PLANE_CODES].data += first * part.planes[PLANE_CODES].row_stride;
    for (uint32_t plane = PLANE_SCALES; plane < types[matrix->type].traits.plane_count; plane++) {
        size_t row = plane_is_tiled(matrix->type, plane) ? scaling_row(matrix->scaling, first) : first;
        part.planes[plane].data += row * part.planes[plane].row_stride;
        part.scaling.skipped_rows =
            (first + matrix->scaling.skipped_rows) % ((size_t)1 << matrix->scaling.row_shift);
    }
    return part;
}

void matrix_place(Matrix *matrix, const uint8_t *data) {
    for (uint32_t plane = 0; plane < types[matrix->type].traits.plane_count; plane++) {
        matrix->planes[plane] = (Plane){.data = data, .row_stride = matrix_plane_row_bytes(matrix, plane)};
        data += matrix_plane_rows(matrix, plane) * matrix->planes[plane].row_stride;
    }
}
