#include "kernels/self_test/samples.h"

#include <math.h>

#include "kernels/types/blocks.h"

/* Where a block keeps its 16-bit scales. */
static const struct {
    size_t offset, count;
} SCALES[TYPE_COUNT] = {
    [TYPE_F16] = {0, 1},
    [TYPE_Q8_0] = {0, 1},
    [TYPE_Q4_0] = {0, 1},
    [TYPE_Q5_0] = {0, 1},
    [TYPE_Q4_K] = {0, 2},
    [TYPE_Q5_K] = {0, 2},
    [TYPE_Q6_K] = {offsetof(BlockQ6_K, scale), 1},
    [TYPE_Q4_1] = {0, 2},
    [TYPE_Q5_1] = {0, 2},
    [TYPE_Q2_K] = {offsetof(BlockQ2_K, scale), 2},
    [TYPE_Q3_K] = {offsetof(BlockQ3_K, scale), 1},
    [TYPE_IQ4_NL] = {0, 1},
    [TYPE_IQ4_XS] = {0, 1},
    [TYPE_IQ3_S] = {0, 1},
    [TYPE_IQ3_XXS] = {0, 1},
    [TYPE_IQ2_S] = {0, 1},
    [TYPE_IQ2_XS] = {0, 1},
    [TYPE_IQ2_XXS] = {0, 1},
    [TYPE_IQ1_S] = {0, 1},
    [TYPE_Q2_0] = {0, 1},
};

static uint32_t sample_bits(uint64_t *seed) {
    *seed += 0x9e3779b97f4a7c15;
    uint64_t mixed = (*seed ^ *seed >> 30) * 0xbf58476d1ce4e5b9;
    return (uint32_t)((mixed ^ mixed >> 27) * 0x94d049bb133111eb >> 32);
}

static float sample_float(uint64_t *seed) {
    return (float)sample_bits(seed) * 0x1p-31f - 1;
}

void sample_floats(uint64_t *seed, float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = sample_float(seed);
}

static void sample_number(uint64_t *seed, ScaleType type, float largest, uint8_t *to) {
    float value = sample_float(seed) * largest;
    if (type == SCALE_F32_INVERSE)
        value = 1 / value;
    if (type == SCALE_F32_AMAX)
        value *= NVFP4_AMAX_DIVISOR;
    uint32_t bits = load_u32(&value);
    if (type == SCALE_F16)
        bits = half_from_float(value);
    else if (type == SCALE_BF16)
        bits >>= 16;
    else if (type == SCALE_E8M0)
        bits >>= 23;
    memcpy(to, &bits, scale_bytes(type));
}

/* Returns an E4M3 code as it is, unless it is the NaN. */
static uint8_t finite_e4m3(uint8_t code) {
    return (code & 127) == 127 ? code ^ 1 : code;
}

static void sample_block_scales(uint64_t *seed, WeightType type, uint8_t *block) {
    float largest = 1.f / 16 / (float)type_traits(type)->block_values;
    for (size_t i = 0; i < SCALES[type].count; i++)
        sample_number(seed, SCALE_F16, largest, block + SCALES[type].offset + i * sizeof(Half));
    if (type == TYPE_F32 || type == TYPE_BF16)
        sample_number(seed, type == TYPE_F32 ? SCALE_F32 : SCALE_BF16, largest, block);
    if (type == TYPE_MXFP4)
        sample_number(seed, SCALE_E8M0, largest, block);
    if (type == TYPE_FP8)
        *block = finite_e4m3(*block);
    /* These two have no scale to make their weights small, so the top bits of their exponents are cleared. */
    if (type == TYPE_F8_E4M3)
        *block &= 0x9f;
    if (type == TYPE_NVFP4)
        memcpy(block, &(uint32_t){sample_bits(seed) & 0x0f0f0f0f}, sizeof(uint32_t));
    if (type == TYPE_NVFP4_SCALED)
        memcpy(block, &(uint32_t){sample_bits(seed)}, sizeof(uint32_t));
    if (type == TYPE_IQ1_M) {
        /* The top nibble of the scale: either sign, and a modest exponent. */
        uint8_t *top = &((BlockIQ1_M *)block)->words[3][1];
        *top = (*top & 0x8f) | 0x10;
    }
}

static uint8_t *plane_row(const Matrix *matrix, uint32_t plane, size_t row) {
    return (uint8_t *)matrix->planes[plane].data + row * matrix->planes[plane].row_stride;
}

void sample_scales(uint64_t *seed, const Matrix *matrix) {
    const TypeTraits *traits = type_traits(matrix->type);
    for (uint32_t plane = 0; plane < traits->plane_count; plane++) {
        size_t step = matrix_plane_unit(matrix, plane);
        size_t bytes = matrix_plane_row_bytes(matrix, plane);
        for (size_t row = 0; row < matrix_plane_rows(matrix, plane); row++) {
            for (size_t at = 0; at < bytes; at += step) {
                if (plane == PLANE_CODES)
                    sample_block_scales(seed, matrix->type, plane_row(matrix, plane, row) + at);
                else if (plane_is_tiled(matrix->type, plane))
                    sample_number(seed, matrix->scaling.type, 0x1p-10f, plane_row(matrix, plane, row) + at);
                else
                    plane_row(matrix, plane, row)[at] = finite_e4m3((uint8_t)sample_bits(seed));
            }
        }
    }
}

void sample_weights(uint64_t *seed, const Matrix *matrix) {
    size_t bytes = type_row_bytes(matrix->type, matrix->columns);
    for (size_t row = 0; row < matrix->rows; row++)
        for (size_t at = 0; at < bytes; at++)
            plane_row(matrix, PLANE_CODES, row)[at] = (uint8_t)sample_bits(seed);
    sample_scales(seed, matrix);
}

Matrix sample_shape(WeightType type, size_t rows, size_t columns) {
    static const Scaling usual[TYPE_COUNT] = {
        [TYPE_AFFINE4] = {.type = SCALE_BF16, .column_shift = 6},
        [TYPE_AFFINE8] = {.type = SCALE_BF16, .column_shift = 6},
        [TYPE_INT4] = {.type = SCALE_BF16, .column_shift = 5},
        [TYPE_FP4] = {.type = SCALE_E8M0, .column_shift = 5},
        [TYPE_FP8] = {.type = SCALE_F32, .row_shift = 7, .column_shift = 7},
        [TYPE_NVFP4_SCALED] = {.type = SCALE_F32, .row_shift = WHOLE_SHIFT, .column_shift = WHOLE_SHIFT},
        [TYPE_NVFP4_PLANAR] = {.type = SCALE_F32_INVERSE,
                               .row_shift = WHOLE_SHIFT,
                               .column_shift = WHOLE_SHIFT},
    };
    return (Matrix){
        .type = type, .rows = (uint32_t)rows, .columns = (uint32_t)columns, .scaling = usual[type]};
}

double relative_error(const float *actual, const float *expected, size_t count) {
    double difference = 0;
    double magnitude = 0;
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(actual[i]) || !isfinite(expected[i]))
            return INFINITY;
        difference = fmax(difference, fabs((double)actual[i] - expected[i]));
        magnitude = fmax(magnitude, fabs((double)expected[i]));
    }
    return difference == 0 ? 0 : difference / magnitude;
}
