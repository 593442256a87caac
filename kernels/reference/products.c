/* What each weight type means, and products written straight from that. */
#include "kernels/reference/products.h"

#include <math.h>

#include "io/basics.h"
#include "kernels/blocks.h"

enum { GROUP = 16 };

/* Sixteen weights: value = scale * code - min. */
typedef struct {
    int8_t codes[GROUP];
    float scale, min;
} Group;

static float half_value(Half half) {
    return float_from_half(load_u16(&half));
}

static void unpack_q8_0(const void *data, int index, Group *group) {
    const BlockQ8_0 *block = data;
    group->scale = half_value(block->scale);
    memcpy(group->codes, block->codes + index * GROUP, GROUP);
}

static void unpack_q4_0(const void *data, int index, Group *group) {
    const BlockQ4_0 *block = data;
    group->scale = half_value(block->scale);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = (int8_t)(((block->nibbles[i] >> 4 * index) & 15) - 8);
}

static void unpack_q5_0(const void *data, int index, Group *group) {
    const BlockQ5_0 *block = data;
    int high = load_u16(block->high_bits + 2 * index);
    group->scale = half_value(block->scale);
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = (int8_t)(((block->nibbles[i] >> 4 * index) & 15) + ((high >> i) & 1) * 16 - 16);
}

static void unpack_k_nibbles(const HeaderK *header, const uint8_t *nibbles, int index, Group *group) {
    const uint8_t *packed = header->groups;
    int g = index / 2;
    int scale = g < 4 ? packed[g] & 63 : (packed[g + 4] & 15) | (packed[g - 4] >> 6) << 4;
    int min = g < 4 ? packed[g + 4] & 63 : packed[g + 4] >> 4 | (packed[g] >> 6) << 4;
    group->scale = half_value(header->scale) * (float)scale;
    group->min = half_value(header->min_scale) * (float)min;
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = (int8_t)((nibbles[g / 2 * 32 + index % 2 * GROUP + i] >> 4 * (g % 2)) & 15);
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
    int half = index / 8, at = index % 8 * GROUP;
    const uint8_t *low = block->nibbles + half * 64 + at % 64,
                  *high = block->high_pairs + half * 32 + at % 32;
    group->scale = half_value(block->scale) * (float)block->group_scales[index];
    for (int i = 0; i < GROUP; i++)
        group->codes[i] = (int8_t)(((low[i] >> at / 64 * 4) & 15) + ((high[i] >> at / 32 * 2) & 3) * 16 - 32);
}

static void (*const unpackers[TYPE_COUNT])(const void *block, int index, Group *group) = {
    [TYPE_Q8_0] = unpack_q8_0, [TYPE_Q4_0] = unpack_q4_0, [TYPE_Q5_0] = unpack_q5_0,
    [TYPE_Q4_K] = unpack_q4_k, [TYPE_Q5_K] = unpack_q5_k, [TYPE_Q6_K] = unpack_q6_k,
};

static Group matrix_group(const Matrix *matrix, size_t row, uint32_t column) {
    const TypeTraits *traits = type_traits(matrix->type);
    const uint8_t *block =
        matrix_row(matrix, row) + (size_t)(column / traits->block_values) * traits->block_bytes;
    Group group = {.min = 0};
    unpackers[matrix->type](block, (int)(column % traits->block_values / GROUP), &group);
    return group;
}

static float float_weight(WeightType type, const uint8_t *row, size_t column) {
    if (type == TYPE_F32)
        return float_from_bits(load_u32(row + 4 * column));
    uint16_t bits = load_u16(row + 2 * column);
    return type == TYPE_F16 ? float_from_half(bits) : float_from_bits((uint32_t)bits << 16);
}

void matrix_decode_row(const Matrix *matrix, size_t row, float *values) {
    if (type_encoding(matrix->type) == ENCODING_NONE) {
        for (uint32_t column = 0; column < matrix->columns; column++)
            values[column] = float_weight(matrix->type, matrix_row(matrix, row), column);
        return;
    }
    for (uint32_t column = 0; column < matrix->columns; column += GROUP) {
        Group group = matrix_group(matrix, row, column);
        for (int i = 0; i < GROUP; i++)
            values[column + i] = group.scale * (float)group.codes[i] - group.min;
    }
}

/* Returns the scale. The codes start as zeros. */
static float encode_span(int8_t *codes, const float *in, size_t count) {
    float largest = 0;
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(in[i]))
            return NAN;
        largest = fabsf(in[i]) > largest ? fabsf(in[i]) : largest;
    }
    if (largest < SMALLEST_ENCODED)
        return 0;
    float inverse = 127 / largest;
    for (size_t i = 0; i < count; i++)
        codes[i] = (int8_t)lrintf(in[i] * inverse);
    return largest / 127;
}

static int sum_codes(const int8_t *codes, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++)
        sum += codes[i];
    return sum;
}

void reference_encode(Strip *out, const float *in, size_t count, Encoding encoding) {
    size_t span = encoding == ENCODING_WIDE ? STRIP_VALUES : 32;
    for (size_t start = 0; start < count; start += STRIP_VALUES, out++) {
        memset(out, 0, sizeof *out);
        for (size_t at = 0; at < STRIP_VALUES && start + at < count; at += span) {
            float scale = encode_span(out->codes + at, in + start + at, min_u64(span, count - start - at));
            for (size_t g = at / 32; g < (at + span) / 32; g++) {
                out->groups[g].scale = scale;
                out->groups[g].sum = scale * (float)sum_codes(out->codes + 32 * g, 32);
            }
        }
        for (int g = 0; g < STRIP_VALUES / GROUP; g++)
            out->offsets[g] = -STRIP_CODE_OFFSET * sum_codes(out->codes + GROUP * g, GROUP);
    }
}

static void add_quantised_group(const Tile *tile, uint32_t r, uint32_t column) {
    Group group = matrix_group(tile->matrix, tile->first_row + r, column);
    uint32_t at = column % STRIP_VALUES;
    for (uint32_t t = 0; t < tile->tokens; t++) {
        const Strip *strip = (const Strip *)tile->inputs[t] + column / STRIP_VALUES;
        const int8_t *codes = strip->codes + at;
        int dot = 0, sum = strip->offsets[at / GROUP] / -STRIP_CODE_OFFSET;
        for (int i = 0; i < GROUP; i++)
            dot += group.codes[i] * codes[i];
        tile->out[t][r] += strip->groups[at / 32].scale * (group.scale * (float)dot - group.min * (float)sum);
    }
}

static void add_float_group(const Tile *tile, uint32_t r, uint32_t column) {
    const Matrix *matrix = tile->matrix;
    size_t count = min_u64(GROUP, matrix->columns - column);
    float weights[GROUP];
    for (size_t i = 0; i < count; i++)
        weights[i] = float_weight(matrix->type, matrix_row(matrix, tile->first_row + r), column + i);
    for (uint32_t t = 0; t < tile->tokens; t++) {
        const float *input = (const float *)tile->inputs[t] + column;
        float dot = 0;
        for (size_t i = 0; i < count; i++)
            dot += weights[i] * input[i];
        tile->out[t][r] += dot;
    }
}

void reference_product(const Tile *tile) {
    bool quantised = type_encoding(tile->matrix->type) != ENCODING_NONE;
    memset(tile->out, 0, tile->tokens * sizeof *tile->out);
    for (uint32_t r = 0; r < tile->rows; r++)
        for (uint32_t column = 0; column < tile->matrix->columns; column += GROUP)
            (quantised ? add_quantised_group : add_float_group)(tile, r, column);
}
