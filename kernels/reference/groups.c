#include "kernels/reference/groups.h"

#include <math.h>

#include "kernels/cpu/table.h"
#include "kernels/types/blocks.h"
#include "kernels/types/codebooks.h"

static float half_value(Half half) {
    return float_from_half(load_u16(&half));
}

/* Converts by way of a half: the same exponent and mantissa bits in a half give a number 256 times smaller.
 */
static float e4m3_magnitude(uint8_t bits) {
    return float_from_half((uint16_t)((bits & 127) << 7)) * 256;
}

static float float_from_e4m3(uint8_t bits) {
    if ((bits & 127) == 127)
        return NAN;
    return bits & 128 ? -e4m3_magnitude(bits) : e4m3_magnitude(bits);
}

/* Each unpack_TYPE function fills `group` with the sixteen weights of a block that start at index * GROUP.
 * kernels/types/blocks.h describes the layouts. */

static void unpack_q8_0(const void *data, int index, Group *group) {
    const BlockQ8_0 *block = data;
    group->scale = half_value(block->scale);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = (int)block->codes[index * GROUP + i];
}

static void unpack_q4_0(const void *data, int index, Group *group) {
    const BlockQ4_0 *block = data;
    group->scale = half_value(block->scale);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = ((block->nibbles[i] >> 4 * index) & 15) - 8;
}

static void unpack_q5_0(const void *data, int index, Group *group) {
    const BlockQ5_0 *block = data;
    int high = load_u16(block->high_bits + 2 * index);
    group->scale = half_value(block->scale);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = ((block->nibbles[i] >> 4 * index) & 15) + ((high >> i) & 1) * 16 - 16;
}

static void unpack_k_nibbles(const HeaderK *header, const uint8_t *nibbles, int index, Group *group) {
    const uint8_t *packed = header->groups;
    int g = index / 2;
    int scale = g < 4 ? packed[g] & 63 : (packed[g + 4] & 15) | (packed[g - 4] >> 6) << 4;
    int min = g < 4 ? packed[g + 4] & 63 : packed[g + 4] >> 4 | (packed[g] >> 6) << 4;
    group->scale = half_value(header->scale) * (float)scale;
    group->min = half_value(header->min_scale) * (float)min;
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = (nibbles[g / 2 * 32 + index % 2 * GROUP + i] >> 4 * (g % 2)) & 15;
}

static void unpack_q4_k(const void *data, int index, Group *group) {
    const BlockQ4_K *block = data;
    unpack_k_nibbles(&block->header, block->nibbles, index, group);
}

static void unpack_q5_k(const void *data, int index, Group *group) {
    const BlockQ5_K *block = data;
    unpack_k_nibbles(&block->header, block->nibbles, index, group);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] += ((block->high_bits[index % 2 * GROUP + i] >> index / 2) & 1) * 16;
}

static void unpack_q6_k(const void *data, int index, Group *group) {
    const BlockQ6_K *block = data;
    int half = index / 8;
    int at = index % 8 * GROUP;
    const uint8_t *low = block->nibbles + half * 64 + at % 64;
    const uint8_t *high = block->high_pairs + half * 32 + at % 32;
    group->scale = half_value(block->scale) * (float)block->group_scales[index];
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = ((low[i] >> at / 64 * 4) & 15) + ((high[i] >> at / 32 * 2) & 3) * 16 - 32;
}

/* Returns field `index` of a packed array, lowest bits first. `bits` divides 8. */
static int field(const uint8_t *bytes, int bits, int index) {
    return bytes[index * bits / 8] >> index * bits % 8 & ((1 << bits) - 1);
}

static void unpack_q4_1(const void *data, int index, Group *group) {
    const BlockQ4_1 *block = data;
    group->scale = half_value(block->scale);
    group->min = -half_value(block->bias);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = field(block->nibbles + i, 4, index);
}

static void unpack_q5_1(const void *data, int index, Group *group) {
    const BlockQ5_1 *block = data;
    group->scale = half_value(block->scale);
    group->min = -half_value(block->bias);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] =
            field(block->nibbles + i, 4, index) + field(block->high_bits, 1, index * GROUP + i) * 16;
}

/* Returns the low two bits of code `at` of a Q2_K or Q3_K block. */
static int k_pair(const uint8_t *pairs, int at) {
    return field(pairs + at / 128 * 32 + at % 32, 2, at / 32 % 4);
}

static void unpack_q2_k(const void *data, int index, Group *group) {
    const BlockQ2_K *block = data;
    group->scale = half_value(block->scale) * (float)(block->groups[index] & 15);
    group->min = half_value(block->min_scale) * (float)(block->groups[index] >> 4);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = k_pair(block->pairs, index * GROUP + i);
}

static void unpack_q3_k(const void *data, int index, Group *group) {
    const BlockQ3_K *block = data;
    int scale = field(block->group_nibbles + index % 8, 4, index / 8) +
                field(block->group_pairs + index % 4, 2, index / 4) * 16;
    group->scale = half_value(block->scale) * (float)(scale - 32);
    for (int i = 0, at = index * GROUP; i < GROUP; i++, at++)
        group->codes[i] = k_pair(block->pairs, at) + field(block->high_bits + at % 32, 1, at / 32) * 4 - 4;
}

static void unpack_q2_0(const void *data, int index, Group *group) {
    const BlockQ2_0 *block = data;
    group->scale = half_value(block->scale);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = field(block->pairs, 2, index * GROUP + i) - 1;
}

static const int fp4_levels[] = {FP4_LEVELS}, iq4_levels[] = {IQ4_LEVELS};

static void look_up_nibbles(const int *levels, const uint8_t *nibbles, int half, Group *group) {
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = levels[field(nibbles + i, 4, half)];
}

static void unpack_mxfp4(const void *data, int index, Group *group) {
    const BlockMXFP4 *block = data;
    group->scale = block->exponent ? power_of_two(block->exponent - 1) : power_of_two(0) / 2;
    look_up_nibbles(fp4_levels, block->nibbles, index, group);
}

static void unpack_nvfp4(const void *data, int index, Group *group) {
    const BlockNVFP4 *block = data;
    uint8_t scale = block->group_scales[index];
    group->scale = scale == NVFP4_ZERO_SCALE ? 0 : e4m3_magnitude(scale) / 2;
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = fp4_levels[field(block->nibbles[index] + i % 8, 4, i / 8)];
}

static void unpack_iq4_nl(const void *data, int index, Group *group) {
    const BlockIQ4_NL *block = data;
    group->scale = half_value(block->scale);
    look_up_nibbles(iq4_levels, block->nibbles, index, group);
}

static void unpack_iq4_xs(const void *data, int index, Group *group) {
    const BlockIQ4_XS *block = data;
    int g = index / 2;
    int scale = field(block->group_nibbles, 4, g) + field(block->group_pairs, 2, g) * 16;
    group->scale = half_value(block->scale) * (float)(scale - 32);
    look_up_nibbles(iq4_levels, block->nibbles + g * 16, index % 2, group);
}

static float odd_scale(Half scale, uint32_t group_scale) {
    return half_value(scale) * (float)(2 * group_scale + 1);
}

/* Completes seven sign bits with the eighth, which makes the number of set bits even. */
static uint32_t eight_signs(uint32_t seven) {
    return (seven & 127) | (uint32_t)__builtin_parity(seven & 127) << 7;
}

/* An octet is eight values, numbered within its block. */
static void set_octet(Group *group, int octet, uint64_t magnitudes, uint32_t signs) {
    for (int i = 0; i < 8; i++)
        group->codes[octet % 2 * 8 + i] = (int)(magnitudes >> 8 * i & 255) * (signs >> i & 1 ? -1 : 1);
}

static void unpack_iq3_s(const void *data, int index, Group *group) {
    const BlockIQ3_S *block = data;
    group->scale = odd_scale(block->scale, field(block->group_nibbles, 4, index / 2));
    for (int octet = 2 * index; octet < 2 * index + 2; octet++) {
        uint64_t magnitudes = 0;
        for (int i = 2 * octet; i < 2 * octet + 2; i++)
            magnitudes |= (uint64_t)codebook_iq3_s[block->indices[i] | field(block->index_bits, 1, i) << 8]
                          << i % 2 * 32;
        set_octet(group, octet, magnitudes, block->signs[octet]);
    }
}

static void unpack_iq3_xxs(const void *data, int index, Group *group) {
    const BlockIQ3_XXS *block = data;
    uint32_t word = load_u32(block->words[index / 2]);
    group->scale = odd_scale(block->scale, word >> 28) / 4;
    for (int octet = 2 * index; octet < 2 * index + 2; octet++) {
        const uint8_t *indices = block->indices + 2 * octet;
        set_octet(group, octet, codebook_iq3_xxs[indices[0]] | (uint64_t)codebook_iq3_xxs[indices[1]] << 32,
                  eight_signs(word >> octet % 4 * 7));
    }
}

static void unpack_iq2_s(const void *data, int index, Group *group) {
    const BlockIQ2_S *block = data;
    group->scale = odd_scale(block->scale, field(block->group_nibbles, 4, index)) / 8;
    for (int octet = 2 * index; octet < 2 * index + 2; octet++)
        set_octet(group, octet,
                  codebook_iq2_s[block->indices[octet] | field(block->index_pairs, 2, octet) << 8],
                  block->signs[octet]);
}

static void unpack_iq2_xs(const void *data, int index, Group *group) {
    const BlockIQ2_XS *block = data;
    group->scale = odd_scale(block->scale, field(block->group_nibbles, 4, index)) / 8;
    for (int octet = 2 * index; octet < 2 * index + 2; octet++) {
        uint32_t entry = load_u16(block->entries[octet]);
        set_octet(group, octet, codebook_iq2_xs[entry & 511], eight_signs(entry >> 9));
    }
}

static void unpack_iq2_xxs(const void *data, int index, Group *group) {
    const BlockIQ2_XXS *block = data;
    uint32_t word = load_u32(block->groups[index / 2].word);
    group->scale = odd_scale(block->scale, word >> 28) / 8;
    for (int octet = 2 * index; octet < 2 * index + 2; octet++)
        set_octet(group, octet, codebook_iq2_xxs[block->groups[index / 2].indices[octet % 4]],
                  eight_signs(word >> octet % 4 * 7));
}

/* The codes are in eighths, so that the shift of 1/8 up or down is a whole number. */
static void set_iq1_octet(Group *group, int octet, int entry, bool down) {
    for (int i = 0; i < 8; i++)
        group->codes[octet % 2 * 8 + i] =
            8 * ((int)(codebook_iq1[entry] >> 8 * i & 255) - 1) + (down ? -1 : 1);
}

static void unpack_iq1_m(const void *data, int index, Group *group) {
    const BlockIQ1_M *block = data;
    int scale = load_u16(block->words[index / 4]) >> index % 4 * 3 & 7;
    group->scale = float_from_half(iq1_m_scale(block)) * (float)(2 * scale + 1) / 8;
    for (int octet = 2 * index; octet < 2 * index + 2; octet++) {
        int nibble = field(block->index_nibbles, 4, octet);
        set_iq1_octet(group, octet, block->indices[octet] | (nibble & 7) << 8, nibble >> 3);
    }
}

static void unpack_iq1_s(const void *data, int index, Group *group) {
    const BlockIQ1_S *block = data;
    int word = load_u16(block->words[index / 2]);
    group->scale = odd_scale(block->scale, word >> 12 & 7) / 8;
    for (int octet = 2 * index; octet < 2 * index + 2; octet++)
        set_iq1_octet(group, octet, block->indices[octet] | (word >> octet % 4 * 3 & 7) << 8, word >> 15);
}

static void (*const unpackers[TYPE_COUNT])(const void *block, int index, Group *group) = {
    [TYPE_Q8_0] = unpack_q8_0,     [TYPE_Q4_0] = unpack_q4_0,          [TYPE_Q5_0] = unpack_q5_0,
    [TYPE_Q4_K] = unpack_q4_k,     [TYPE_Q5_K] = unpack_q5_k,          [TYPE_Q6_K] = unpack_q6_k,
    [TYPE_Q4_1] = unpack_q4_1,     [TYPE_Q5_1] = unpack_q5_1,          [TYPE_Q2_K] = unpack_q2_k,
    [TYPE_Q3_K] = unpack_q3_k,     [TYPE_MXFP4] = unpack_mxfp4,        [TYPE_IQ4_NL] = unpack_iq4_nl,
    [TYPE_IQ4_XS] = unpack_iq4_xs, [TYPE_IQ3_S] = unpack_iq3_s,        [TYPE_IQ3_XXS] = unpack_iq3_xxs,
    [TYPE_IQ2_S] = unpack_iq2_s,   [TYPE_IQ2_XS] = unpack_iq2_xs,      [TYPE_IQ2_XXS] = unpack_iq2_xxs,
    [TYPE_IQ1_M] = unpack_iq1_m,   [TYPE_IQ1_S] = unpack_iq1_s,        [TYPE_Q2_0] = unpack_q2_0,
    [TYPE_NVFP4] = unpack_nvfp4,   [TYPE_NVFP4_SCALED] = unpack_nvfp4,
};

/* Returns the scale or the bias that serves one weight. */
static float tile_value(const Matrix *matrix, uint32_t plane, size_t row, size_t column) {
    Plane values = matrix->planes[plane];
    return scale_at(matrix->scaling.type, values.data + scaling_row(matrix->scaling, row) * values.row_stride,
                    column >> matrix->scaling.column_shift);
}

static Group planar_group(const Matrix *matrix, size_t row, uint32_t column) {
    WeightType type = matrix->type;
    const uint8_t *codes = matrix_row(matrix, row) + (type == TYPE_AFFINE8 ? column : column / 2);
    Group group = {.scale = tile_value(matrix, PLANE_SCALES, row, column) * (type == TYPE_FP4 ? 0.5f : 1)};
    if (type == TYPE_AFFINE4 || type == TYPE_AFFINE8)
        group.min = -tile_value(matrix, PLANE_BIASES, row, column);
    for (int i = 0; i < GROUP; i++) {
        int code = field(codes, type == TYPE_AFFINE8 ? 8 : 4, i);
        if (type == TYPE_FP4)
            code = fp4_levels[code];
        else if (type == TYPE_INT4)
            code -= 8;
        group.codes[i] = code;
    }
    return group;
}

static Group planar_nvfp4_group(const Matrix *matrix, size_t row, uint32_t column) {
    Plane scales = matrix->planes[PLANE_GROUP_SCALES];
    Group group = {.scale = float_from_e4m3(scales.data[row * scales.row_stride + column / NVFP4_GROUP]) / 2};
    for (int i = 0; i < GROUP; i++)
        group.codes[i] = fp4_levels[field(matrix_row(matrix, row) + column / 2, 4, i)];
    return group;
}

static Group block_group(const Matrix *matrix, size_t row, uint32_t column) {
    const TypeTraits *traits = type_traits(matrix->type);
    const uint8_t *block =
        matrix_row(matrix, row) + (size_t)(column / traits->block_values) * traits->block_bytes;
    Group group = {.min = 0};
    unpackers[matrix->type](block, (int)(column % traits->block_values / GROUP), &group);
    return group;
}

Group matrix_group(const Matrix *matrix, size_t row, uint32_t column) {
    if (type_traits(matrix->type)->plane_count == 1)
        return block_group(matrix, row, column);
    if (!type_scales_whole_rows(matrix->type))
        return planar_group(matrix, row, column);
    Group group = matrix->type == TYPE_NVFP4_PLANAR ? planar_nvfp4_group(matrix, row, column)
                                                    : block_group(matrix, row, column);
    group.scale *= tile_value(matrix, PLANE_SCALES, row, column);
    return group;
}

float matrix_float(const Matrix *matrix, size_t row, size_t column) {
    const uint8_t *values = matrix_row(matrix, row);
    if (matrix->type == TYPE_FP8)
        return float_from_e4m3(values[column]) * tile_value(matrix, PLANE_SCALES, row, column);
    if (matrix->type == TYPE_F8_E4M3)
        return float_from_e4m3(values[column]);
    if (matrix->type == TYPE_F32)
        return scale_at(SCALE_F32, values, column);
    return scale_at(matrix->type == TYPE_F16 ? SCALE_F16 : SCALE_BF16, values, column);
}
