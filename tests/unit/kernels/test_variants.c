/* Each vector kernel against the plain C one. Attention and the row kernels are checked at every level
 * through the device, against double precision. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu/table.h"
#include "kernels/types/blocks.h"
#include "tests/unit/kernels/harness.h"

static Kernels kernels_of(CpuLevel level) {
    Kernels kernels;
    kernels_init(&kernels, level);
    return kernels;
}

static size_t strip_bytes(size_t columns) {
    return divide_up(columns, STRIP_VALUES) * sizeof(Strip);
}

static const void *input_for(const Matrix *matrix, const float *values) {
    Encoding encoding = type_encoding(matrix->type);
    if (encoding == ENCODING_NONE)
        return values;
    Strip *strips = guarded(strip_bytes(matrix->columns));
    kernels_of(CPU_REFERENCE).encode(strips, values, matrix->columns, encoding);
    return strips;
}

/* The results without the padding of their rows. */
static float *run_tile(void (*kernel)(const Tile *), Tile tile) {
    tile.out = guarded(tile.tokens * sizeof *tile.out);
    kernel(&tile);
    float *packed = tile.out[0];
    for (size_t t = 0; t < tile.tokens; t++)
        memmove(packed + t * tile.rows, tile.out[t], tile.rows * sizeof *packed);
    return packed;
}

static void compare_products(CpuLevel level, const Matrix *matrix, const void *const *inputs, uint32_t tokens,
                             double tolerance) {
    ProductKernels variant = kernels_of(level).products[matrix->type];
    /* The tile ends with the matrix, so that a read past its last row faults. */
    Tile tile = {matrix, 1, matrix->rows - 1, tokens, inputs, .workspace = guarded(TILE_WORKSPACE_BYTES)};
    const float *expected = run_tile(kernels_of(CPU_REFERENCE).products[matrix->type].stream, tile);
    assert_close(run_tile(variant.stream, tile), expected, (size_t)tokens * tile.rows, tolerance);
    assert_close(run_tile(variant.gemm, tile), expected, (size_t)tokens * tile.rows, tolerance);
}

static void products_match_on_ragged_shapes(CpuLevel level) {
    static const struct {
        uint32_t rows, columns, tokens;
    } shapes[] = {{32, 256, 1},   {1, 1, 13},    {3, 7, 3},     {17, 33, 2},
                  {31, 130, 4},   {16, 257, 5},  {9, 481, 7},   {32, 768, 8},
                  {15, 1313, 11}, {32, 2304, 6}, {2, 49408, 1}, {5, 96, TILE_TOKENS}};
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            Matrix matrix = random_matrix(type, shapes[i].rows + 1,
                                          round_up(shapes[i].columns, type_traits(type)->block_values));
            const void *inputs[TILE_TOKENS];
            for (size_t t = 0; t < shapes[i].tokens; t++)
                inputs[t] = t < 13 ? input_for(&matrix, random_floats(matrix.columns)) : inputs[t % 13];
            compare_products(level, &matrix, inputs, shapes[i].tokens, ROUNDING_TOLERANCE);
        }
    }
}

static void products_match_under_every_scaling(CpuLevel level) {
    static const uint32_t column_shifts[] = {5, 6, 7, 8, 9, WHOLE_SHIFT},
                          row_shifts[] = {0, 2, 7, WHOLE_SHIFT};
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        const TypeTraits *traits = type_traits(type);
        for (uint32_t i = 0; traits->plane_count > 1 && i < 4 * COUNT_OF(column_shifts); i++) {
            Matrix matrix = sample_shape(type, 20, round_up(520 + 29 * i, traits->block_values));
            uint32_t row_shift = row_shifts[(i + i / 4) % 4];
            matrix.scaling =
                (Scaling){i % 4, row_shift, column_shifts[i / 4], row_shift ? 123 % (1u << row_shift) : 0};
            if (type_scales_whole_rows(type))
                matrix.scaling.column_shift = WHOLE_SHIFT;
            matrix = random_scaled_matrix(matrix);
            const void *inputs[] = {input_for(&matrix, random_floats(matrix.columns)),
                                    input_for(&matrix, random_floats(matrix.columns))};
            for (uint32_t tokens = 1; tokens <= COUNT_OF(inputs); tokens++)
                compare_products(level, &matrix, inputs, tokens, ROUNDING_TOLERANCE);
        }
    }
}

static void no_type_falls_back_to_the_reference(CpuLevel level) {
    Kernels variant = kernels_of(level), reference = kernels_of(CPU_REFERENCE);
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        assert_true(variant.products[type].stream != reference.products[type].stream);
        assert_true(variant.products[type].gemm != reference.products[type].gemm);
    }
}

/* Narrow sums overflow only when the largest codes meet the largest inputs. */
static void products_survive_extreme_codes(CpuLevel level) {
    static const uint8_t fills[] = {0xff, 0x80, 0x7f, 0x77};
    float values[2][STRIP_VALUES];
    for (size_t i = 0; i < STRIP_VALUES; i++) {
        values[0][i] = 1;
        values[1][i] = -1;
    }
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        for (size_t i = 0; type_encoding(type) != ENCODING_NONE && i < COUNT_OF(fills); i++) {
            Matrix matrix = sample_shape(type, 2, STRIP_VALUES);
            matrix_place(&matrix, memset(guarded(matrix_bytes(&matrix)), fills[i], matrix_bytes(&matrix)));
            sample_scales(&(uint64_t){i}, &matrix);
            /* In NVFP4 these two fills add up to zero, beside which any rounding is infinitely large. */
            bool is_nvfp4 = type == TYPE_NVFP4 || type_scales_whole_rows(type);
            if (is_nvfp4 && (fills[i] == 0x80 || fills[i] == 0x7f))
                continue;
            const void *inputs[] = {input_for(&matrix, values[0]), input_for(&matrix, values[1])};
            /* Where an offset cancels most of each code, rounding counts for more. */
            compare_products(level, &matrix, inputs, 2, 1e-3);
        }
    }
}

static void encodings_are_identical(CpuLevel level) {
    static const float oddities[] = {0, 1e-42f, 3e-36f, 1e6f, FLT_MAX, INFINITY, NAN};
    for (Encoding encoding = 0; encoding < ENCODING_NONE; encoding++) {
        for (size_t i = 0; i < COUNT_OF(oddities); i++) {
            size_t count = 512 + 32 * i;
            float *values = random_floats(count);
            memset(values, 0, STRIP_VALUES * sizeof *values);
            values[37] = values[300] = oddities[i];
            Strip *expected = guarded(strip_bytes(count)), *actual = guarded(strip_bytes(count));
            kernels_of(CPU_REFERENCE).encode(expected, values, count, encoding);
            kernels_of(level).encode(actual, values, count, encoding);
            assert_memory_equal(actual, expected, strip_bytes(count));
        }
    }
}

/* The processor's own conversion is the check on the plain C one, at and around every tie. */
static void halves_are_identical(CpuLevel level) {
    size_t count = (size_t)0x7c01 * 8 + 3;
    float *values = random_floats(count);
    for (size_t i = 0; i + 3 < count; i++) {
        static const int32_t nudges[] = {0, 0xfff, 0x1000, 0x1001};
        float exact = float_from_half((uint16_t)(i / 8));
        float near = i / 8 < 0x400 ? exact + (float)nudges[i % 4] * 0x1p-37f
                                   : float_from_bits(load_u32(&exact) + (isinf(exact) ? 0 : nudges[i % 4]));
        values[i] = i & 4 ? -near : near;
    }
    uint16_t *expected = guarded(count * sizeof *expected), *actual = guarded(count * sizeof *actual);
    kernels_of(CPU_REFERENCE).to_halves(expected, values, count);
    kernels_of(level).to_halves(actual, values, count);
    assert_memory_equal(actual, expected, count * sizeof *actual);
    for (size_t half = 0; half <= 0x7c00; half++)
        assert_int_equal(actual[8 * half], half);
}

static void activations_match_over_the_whole_range(CpuLevel level) {
    enum { COUNT = 4001 };
    float *in = random_floats(COUNT), *gate = random_floats(COUNT);
    float *expected = random_floats(COUNT), *actual = random_floats(COUNT);
    for (size_t i = 0; i < COUNT; i++)
        gate[i] *= i % 100 == 0 ? 1e30f : i % 2 ? 120 : 4;
    for (ActivationFunction function = 0; function < ACTIVATION_COUNT; function++) {
        for (int bounded = 0; bounded < 2; bounded++) {
            Activation activation = {
                .function = function, .limit = 0.5f * (float)bounded, .offset = (float)bounded};
            if (function == ACTIVATION_SITU) {
                activation.gate_cap = 4;
                activation.value_cap = 2 * (float)bounded;
            }
            kernels_of(CPU_REFERENCE).activate(expected, in, gate, COUNT, activation);
            kernels_of(level).activate(actual, in, gate, COUNT, activation);
            float slack = function == ACTIVATION_SILU ? 1e-35f : 2e-6f;
            for (size_t i = 0; i < COUNT; i++)
                assert_true(fabsf(actual[i] - expected[i]) <= 1e-6f * fabsf(expected[i]) + slack);
            kernels_of(level).activate(actual, (const float[]){1, NAN}, (const float[]){NAN, 1}, 2,
                                       activation);
            assert_true(isnan(actual[0]) && isnan(actual[1]));
        }
    }
    kernels_of(level).activate(actual, in, (const float[]){INFINITY, -INFINITY}, 2, (Activation){0});
    assert_false(isfinite(actual[0]) || isfinite(actual[1]));
}

int main(void) {
    static const LevelTest tests[] = {
        LEVEL_TEST(products_match_on_ragged_shapes),
        LEVEL_TEST(products_match_under_every_scaling),
        LEVEL_TEST(no_type_falls_back_to_the_reference),
        LEVEL_TEST(products_survive_extreme_codes),
        LEVEL_TEST(encodings_are_identical),
        LEVEL_TEST(halves_are_identical),
        LEVEL_TEST(activations_match_over_the_whole_range),
    };
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE + 1);
}
