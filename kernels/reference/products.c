/* Matrix products and the encoding of their inputs, in plain C over the decoders of groups.h. */
#include "kernels/reference/products.h"

#include <math.h>

#include "io/base/basics.h"
#include "kernels/reference/groups.h"
#include "kernels/types/blocks.h"

void matrix_decode_row(const Matrix *matrix, size_t row, float *values) {
    if (type_encoding(matrix->type) == ENCODING_NONE) {
        for (uint32_t column = 0; column < matrix->columns; column++)
            values[column] = matrix_float(matrix, row, column);
        return;
    }
    for (uint32_t column = 0; column < matrix->columns; column += GROUP) {
        Group group = matrix_group(matrix, row, column);
        for (int i = 0; i < GROUP; i++)
            values[column + i] = group.scale * (float)group.codes[i] - group.min;
    }
}

/* Quantises the values that share one scale, and returns that scale. The caller has zeroed the codes. */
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
        int dot = 0;
        int sum = strip->offsets[at / GROUP] / -STRIP_CODE_OFFSET;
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
        weights[i] = matrix_float(matrix, tile->first_row + r, column + i);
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
    for (uint32_t r = 0; r < tile->rows; r++) {
        for (uint32_t column = 0; column < tile->matrix->columns; column += GROUP) {
            if (quantised)
                add_quantised_group(tile, r, column);
            else
                add_float_group(tile, r, column);
        }
    }
}
