/* Matrix products. */
#include <math.h>
#include <string.h>

#include "tests/gpu/kernels/agreement.h"

typedef struct {
    Matrix shape;
    uint32_t tokens;
} ProductTest;

/* Values that no encoding of either device rounds, so that a wrong weight cannot hide in that rounding. */
static Operand exact_input(Harness *harness, size_t rows, size_t columns) {
    float *values = harness_host_memory(harness, rows * columns * sizeof *values);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < columns; i++)
            values[row * columns + i] =
                ldexpf(i % 32 == row % 32 ? 127 : (float)harness_random(harness, 255) - 127,
                       -5 - (int)((row + i / 256) % 3));
    return harness_operand(harness, harness_buffer_of(harness, values, rows, columns));
}

static void multiply(Harness *harness, Operand input, const Matrix *weights) {
    Device *device = harness_device(harness);
    Product product = {.weights = weights,
                       .out = harness_buffer_of(harness, NULL, input.values.rows, weights->rows)};
    device->ops->multiply(device, &input, &product, 1);
}

static void exact_test(Harness *harness, const void *setting) {
    const ProductTest *test = setting;
    Operand input = exact_input(harness, test->tokens, test->shape.columns);
    multiply(harness, input, harness_matrix(harness, test->shape));
}

/* With many tokens the weights are rounded to halves, unless the tiles can hold them as they are. */
static void check_exact(Matrix shape, uint32_t tokens) {
    bool rounds = tokens > GPU_MOST_GEMV_TOKENS && shape.type != TYPE_F32 && shape.type != TYPE_F16;
    assert_devices_agree(exact_test, (&(ProductTest){shape, tokens}),
                         rounds ? HALF_TOLERANCE : ROUNDING_TOLERANCE);
}

static void check_every_type(uint32_t rows, uint32_t least_columns, uint32_t tokens) {
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        assert_true(test_gpu()->ops->has_weight_type(type));
        check_exact(sample_shape(type, rows, round_up(least_columns, type_traits(type)->block_values)),
                    tokens);
    }
}

static void every_type_with_one_token(void **state) {
    (void)state;
    check_every_type(1, 1, 1);
    check_every_type(37, 1112, 1);
}

static void every_type_with_a_few_tokens(void **state) {
    (void)state;
    check_every_type(11, 1112, 3);
    check_every_type(9, 77, 7);
}

static void every_type_with_many_tokens(void **state) {
    (void)state;
    check_every_type(19, 280, 9);
    check_every_type(131, 77, 17);
    static const WeightType types[] = {TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_Q8_0};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        check_exact(sample_shape(types[i], 140, 96), 115);
}

static void every_scaling(void **state) {
    (void)state;
    for (WeightType type = TYPE_AFFINE4; type <= TYPE_FP8; type++) {
        for (ScaleType scale = SCALE_F32; scale <= SCALE_E8M0; scale++) {
            Matrix shape = sample_shape(type, 13, 160);
            shape.scaling =
                scale == SCALE_F16 ? (Scaling){scale, 0, WHOLE_SHIFT, 0} : (Scaling){scale, 2, 6, 3};
            check_exact(shape, 1);
            check_exact(shape, 9);
        }
    }
    for (WeightType type = TYPE_NVFP4_SCALED; type <= TYPE_NVFP4_PLANAR; type++) {
        for (ScaleType scale = SCALE_F32; scale <= SCALE_F32_AMAX; scale++) {
            Matrix shape = sample_shape(type, 13, 192);
            shape.scaling =
                (Scaling){.type = scale, .row_shift = 2, .column_shift = WHOLE_SHIFT, .skipped_rows = 3};
            check_exact(shape, 1);
            check_exact(shape, 9);
        }
    }
}

/* Magnitudes vary from one run of 32 to the next. The whole is far outside a half's range, above or below. */
static void rounding_test(Harness *harness, const void *setting) {
    const ProductTest *test = setting;
    size_t columns = test->shape.columns;
    for (int exponent = -40; exponent <= 40; exponent += 80) {
        float *values = harness_floats(harness, test->tokens * columns);
        for (size_t i = 0; i < test->tokens * columns; i++)
            values[i] = i / 32 == 1 ? 0 : ldexpf(values[i], exponent + (int)(i / 32 % 3));
        Operand input = harness_operand(harness, harness_buffer_of(harness, values, test->tokens, columns));
        multiply(harness, input, harness_matrix(harness, test->shape));
    }
}

static void inputs_of_any_magnitude(void **state) {
    (void)state;
    /* For this type both devices round to the same codes. */
    assert_devices_agree(rounding_test, (&(ProductTest){sample_shape(TYPE_Q4_1, 20, 1056), 3}),
                         ROUNDING_TOLERANCE);
    assert_devices_agree(rounding_test, (&(ProductTest){sample_shape(TYPE_F32, 20, 1056), 12}),
                         ROUNDING_TOLERANCE);
    assert_devices_agree(rounding_test, (&(ProductTest){sample_shape(TYPE_F16, 20, 1056), 12}),
                         HALF_TOLERANCE);
    assert_devices_agree(rounding_test, (&(ProductTest){sample_shape(TYPE_BF16, 20, 1056), 12}),
                         BYTE_TOLERANCE);
    assert_devices_agree(rounding_test, (&(ProductTest){sample_shape(TYPE_Q2_K, 20, 512), 2}),
                         BYTE_TOLERANCE);
}

static void damage_test(Harness *harness, const void *setting) {
    const ProductTest *test = setting;
    Operand input = exact_input(harness, test->tokens, test->shape.columns);
    harness_poke(harness, input.values, 0, 40, NAN);
    harness_poke(harness, input.values, 2, 255, -INFINITY);
    Matrix weights = *harness_matrix(harness, test->shape);
    if (weights.type == TYPE_FP8) {
        uint8_t *codes = harness_host_memory(harness, (size_t)weights.rows * weights.columns);
        for (size_t i = 0; i < (size_t)weights.rows * weights.columns; i++)
            codes[i] = i == 3 || i == 518 ? 0xff : i % 127;
        weights.planes[PLANE_CODES].data =
            (uint8_t *)harness_memory(harness, codes, (size_t)weights.rows * weights.columns);
    }
    multiply(harness, input, &weights);
}

static void damage_is_never_a_number(void **state) {
    (void)state;
    static const WeightType types[] = {TYPE_F32, TYPE_BF16, TYPE_FP8, TYPE_Q8_0, TYPE_Q4_K};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        for (uint32_t tokens = 4; tokens <= 12; tokens += 8)
            assert_devices_agree(damage_test, (&(ProductTest){sample_shape(types[i], 5, 256), tokens}),
                                 HALF_TOLERANCE);
}

/* The gate and the weights are the even and odd rows of one matrix, and the input starts at an odd value. */
static void activation_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const ProductTest *test = setting;
    Buffer wide = harness_buffer(harness, test->tokens, test->shape.columns + 4);
    device->ops->scale(device, wide, 16);
    Operand input = harness_operand(harness, buffer_columns(wide, 1, test->shape.columns));
    Matrix gate = *harness_matrix(harness, test->shape);
    gate.rows /= 2;
    gate.planes[PLANE_CODES].row_stride *= 2;
    Matrix weights = gate;
    weights.planes[PLANE_CODES].data += gate.planes[PLANE_CODES].row_stride / 2;
    for (ActivationFunction function = ACTIVATION_SILU; function < ACTIVATION_COUNT; function++) {
        Product product = {.weights = &weights,
                           .gate = &gate,
                           .activation = {.function = function,
                                          .limit = function % 2 ? 1.5f : 0,
                                          .offset = 1,
                                          .gate_cap = 4,
                                          .value_cap = function == ACTIVATION_SITU ? 2 : 0}};
        product.bias = harness_buffer(harness, 1, gate.rows);
        product.gate_bias = harness_buffer(harness, 1, gate.rows);
        product.out = harness_buffer_of(harness, NULL, test->tokens, gate.rows);
        device->ops->multiply(device, &input, &product, 1);
    }
    Product squared = {.weights = &weights,
                       .activation.function = ACTIVATION_RELU,
                       .out = harness_buffer_of(harness, NULL, test->tokens, gate.rows)};
    device->ops->multiply(device, &input, &squared, 1);
}

static void gates_biases_and_activations(void **state) {
    (void)state;
    assert_devices_agree(activation_test, (&(ProductTest){sample_shape(TYPE_F32, 14, 40), 2}),
                         ROUNDING_TOLERANCE);
    assert_devices_agree(activation_test, (&(ProductTest){sample_shape(TYPE_F32, 134, 40), 10}),
                         ROUNDING_TOLERANCE);
    assert_devices_agree(activation_test, (&(ProductTest){sample_shape(TYPE_MXFP4, 14, 96), 1}),
                         ROUNDING_TOLERANCE);
    assert_devices_agree(activation_test, (&(ProductTest){sample_shape(TYPE_F16, 134, 40), 10}),
                         2 * HALF_TOLERANCE);
}

typedef struct {
    uint32_t products, most_tokens, most_rows;
} TestExperts;

/* Each has its own types, height and tokens. */
static void experts_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    enum { INPUT_ROWS = 90, COLUMNS = 256 };
    const TestExperts *experts = setting;
    Operand input = exact_input(harness, INPUT_ROWS, COLUMNS);
    Product *products = harness_host_memory(harness, experts->products * sizeof *products);
    for (uint32_t i = 0; i < experts->products; i++) {
        uint32_t rows = 4 + harness_random(harness, experts->most_rows),
                 tokens = harness_random(harness, experts->most_tokens + 1);
        uint32_t *listed = harness_host_memory(harness, tokens * sizeof *listed);
        for (uint32_t token = 0; token < tokens; token++)
            listed[token] = 3 + harness_random(harness, INPUT_ROWS - 3);
        products[i] = (Product){.input_rows = i % 4 ? listed : NULL, .first_row = 5};
        products[i].weights = harness_matrix(harness, sample_shape(i % TYPE_COUNT, rows, COLUMNS));
        products[i].gate =
            i % 3 ? harness_matrix(harness, sample_shape(harness_random(harness, TYPE_COUNT), rows, COLUMNS))
                  : NULL;
        products[i].factors = i % 6 == 0 ? harness_floats(harness, tokens) : NULL;
        products[i].out = harness_buffer_of(harness, NULL, tokens, rows);
    }
    device->ops->multiply(device, &input, products, experts->products);
}

static void many_products_in_one_call(void **state) {
    (void)state;
    assert_devices_agree(experts_test, (&(TestExperts){8, 1, 30}), 5 * ROUNDING_TOLERANCE);
    assert_devices_agree(experts_test, (&(TestExperts){300, GPU_MOST_GEMV_TOKENS, 4}),
                         50 * ROUNDING_TOLERANCE);
    assert_devices_agree(experts_test, (&(TestExperts){24, 80, 70}), 2 * HALF_TOLERANCE);
}

static void long_list_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const ProductTest *test = setting;
    Operand input = exact_input(harness, 7, test->shape.columns);
    uint32_t *listed = harness_host_memory(harness, test->tokens * sizeof *listed);
    for (uint32_t token = 0; token < test->tokens; token++)
        listed[token] = harness_random(harness, 7);
    Product product = {.weights = harness_matrix(harness, test->shape), .input_rows = listed};
    product.factors = harness_floats(harness, test->tokens);
    product.out = harness_buffer_of(harness, NULL, test->tokens, test->shape.rows);
    device->ops->multiply(device, &input, &product, 1);
}

static void more_tokens_than_one_launch_takes(void **state) {
    (void)state;
    assert_devices_agree(long_list_test, (&(ProductTest){sample_shape(TYPE_F16, 2, 8), 17000}),
                         ROUNDING_TOLERANCE);
}

/* Follows an operand through a layer of experts. Some rows are written only after their neighbours have been
 * read, the encoding changes with the number of tokens, and at last all the rows change. */
static void reuse_test(Harness *harness, const void *setting) {
    enum { ROWS = 100, COLUMNS = 64, OTHER_OPERANDS = 5 };
    static const uint32_t token_counts[] = {40, 3, 40, 50, 1};
    Device *device = harness_device(harness);
    (void)setting;
    const Matrix *weights = harness_matrix(harness, sample_shape(TYPE_Q8_0, 6, COLUMNS));
    Operand input = exact_input(harness, ROWS, COLUMNS);
    for (uint32_t parity = 0; parity < 2; parity++) {
        for (uint32_t row = parity; row < ROWS; row += 2)
            device->ops->scale(device, buffer_rows(input.values, row, 1), -1);
        for (size_t i = 0; i < COUNT_OF(token_counts); i++) {
            uint32_t listed[ROWS];
            for (uint32_t token = 0; token < token_counts[i]; token++)
                listed[token] = 2 * token + parity;
            Product product = {.weights = weights,
                               .input_rows = listed,
                               .out = harness_buffer_of(harness, NULL, token_counts[i], weights->rows)};
            device->ops->multiply(device, &input, &product, 1);
        }
    }
    multiply(harness, input, weights);
    device->ops->scale(device, input.values, -1);
    device->ops->reset_operand(device, &input);
    multiply(harness, input, weights);
    for (int i = 0; i < OTHER_OPERANDS; i++)
        multiply(harness, exact_input(harness, 2, COLUMNS), weights);
    multiply(harness, input, weights);
}

static void encoded_rows_last_until_a_reset(void **state) {
    (void)state;
    assert_devices_agree(reuse_test, NULL, HALF_TOLERANCE);
}

static void use_int8_gemm(void) {
    if (test_gpu()->card.capability < GPU_MMA_CAPABILITY)
        skip();
    test_gpu()->fast_paths[FAST_INT8_GEMM] = true;
}

/* The int8 GEMM rounds no weight. The plain one does, and would fail this. */
static void check_int8(WeightType type, uint32_t rows, uint32_t least_columns, uint32_t tokens) {
    Matrix shape = sample_shape(type, rows, round_up(least_columns, type_traits(type)->block_values));
    assert_devices_agree(exact_test, (&(ProductTest){shape, tokens}), ROUNDING_TOLERANCE);
}

static void int8_gemm_with_every_type(void **state) {
    (void)state;
    use_int8_gemm();
    for (WeightType type = 0; type < TYPE_COUNT; type++)
        if (type_traits(type)->block_values > 1)
            check_int8(type, 19, 340, 9);
}

/* These types cover one scale and two for a chunk, each with and without mins. */
static void int8_gemm_with_ragged_tiles(void **state) {
    (void)state;
    use_int8_gemm();
    static const WeightType types[] = {TYPE_Q8_0, TYPE_Q4_K, TYPE_Q6_K, TYPE_Q2_K};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        check_int8(types[i], 131, 96, 64 + 17 + 10 * i);
    check_int8(TYPE_Q4_0, 1, 32, 16);
}

/* Every code is the largest of its sign, which gives the largest dot products that there can be. */
static void largest_codes_test(Harness *harness, const void *setting) {
    enum { TOKENS = 9, ROWS = 2, COLUMNS = 32, SCALE_BYTES = 2, BLOCK_BYTES = SCALE_BYTES + COLUMNS };
    (void)setting;
    float values[TOKENS * COLUMNS];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = i / COLUMNS % 2 ? 127 : -127;
    uint8_t blocks[ROWS * BLOCK_BYTES];
    for (size_t row = 0; row < ROWS; row++) {
        memset(blocks + row * BLOCK_BYTES, 0x7b, SCALE_BYTES);
        memset(blocks + row * BLOCK_BYTES + SCALE_BYTES, row == 0 ? INT8_MAX : INT8_MIN, COLUMNS);
    }
    Matrix weights = sample_shape(TYPE_Q8_0, ROWS, COLUMNS);
    matrix_place(&weights, (const uint8_t *)harness_memory(harness, blocks, sizeof blocks));
    multiply(harness, harness_operand(harness, harness_buffer_of(harness, values, TOKENS, COLUMNS)),
             &weights);
}

static void int8_gemm_with_extreme_and_damaged_inputs(void **state) {
    use_int8_gemm();
    assert_devices_agree(largest_codes_test, NULL, ROUNDING_TOLERANCE);
    assert_devices_agree(rounding_test, (&(ProductTest){sample_shape(TYPE_Q4_1, 20, 1056), 12}),
                         ROUNDING_TOLERANCE);
    damage_is_never_a_number(state);
}

static void int8_gemm_among_other_products(void **state) {
    (void)state;
    use_int8_gemm();
    assert_devices_agree(activation_test, (&(ProductTest){sample_shape(TYPE_MXFP4, 134, 96), 10}),
                         ROUNDING_TOLERANCE);
    assert_devices_agree(experts_test, (&(TestExperts){40, 40, 70}), 2 * HALF_TOLERANCE);
    assert_devices_agree(reuse_test, NULL, ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(encoded_rows_last_until_a_reset),
    cmocka_unit_test(every_type_with_one_token),
    cmocka_unit_test(every_type_with_a_few_tokens),
    cmocka_unit_test(every_type_with_many_tokens),
    cmocka_unit_test(every_scaling),
    cmocka_unit_test(inputs_of_any_magnitude),
    cmocka_unit_test(damage_is_never_a_number),
    cmocka_unit_test(gates_biases_and_activations),
    cmocka_unit_test(many_products_in_one_call),
    cmocka_unit_test(more_tokens_than_one_launch_takes),
    cmocka_unit_test(int8_gemm_with_every_type),
    cmocka_unit_test(int8_gemm_with_ragged_tiles),
    cmocka_unit_test(int8_gemm_with_extreme_and_damaged_inputs),
    cmocka_unit_test(int8_gemm_among_other_products),
};
const Suite multiply_suite = {TESTS, COUNT_OF(TESTS)};
