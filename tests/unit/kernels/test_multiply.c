/* The device's products: against double precision, and bit for bit against themselves. */
#include <math.h>
#include <string.h>

#include "tests/unit/kernels/harness.h"

static Operand operand_of(Device *device, Buffer values) {
    Operand operand = {values,
                       guarded(round_up(device->ops->operand_bytes(values.rows, values.columns), 64))};
    device->ops->reset_operand(device, &operand);
    return operand;
}

static double dot_row(const Matrix *matrix, size_t row, const float *input) {
    float weights[512];
    assert_true(matrix->columns <= COUNT_OF(weights));
    matrix_decode_row(matrix, row, weights);
    double sum = 0;
    for (size_t i = 0; i < matrix->columns; i++)
        sum += (double)weights[i] * input[i];
    return sum;
}

static void check_product(const Product *product, Buffer input, double tolerance) {
    float *expected = random_floats(product->out.columns);
    for (size_t t = 0; t < product->out.rows; t++) {
        const float *values =
            row_of(input, product->input_rows ? product->input_rows[t] : product->first_row + t);
        for (size_t r = 0; r < product->out.columns; r++) {
            double value = dot_row(product->weights, r, values) +
                           (product->bias.memory ? row_of(product->bias, 0)[r] : 0);
            if (product->gate) {
                double gate = dot_row(product->gate, r, values);
                value *= gate / (1 + exp(-gate));
            }
            expected[r] = (float)value;
        }
        assert_close(row_of(product->out, t), expected, product->out.columns, tolerance);
    }
    assert_gaps_untouched(product->out);
}

/* Whole multiples of 1/127 with a 1 in every group, which 8 bits hold exactly. */
static Buffer encodable_buffer(size_t rows, size_t columns) {
    Buffer buffer = random_buffer(rows, columns);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < columns; i++)
            row_of(buffer, row)[i] = i % 32 == row % 32 ? 1 : roundf(row_of(buffer, row)[i] * 127) / 127;
    return buffer;
}

static void products_match_double_precision(CpuLevel level) {
    enum { ROWS = 37, COLUMNS = 512 };
    static const uint32_t listed[] = {8, 0, 3, 3, 7};
    Device *device = open_device(level, 2);
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        Matrix weights = random_matrix(type, ROWS, COLUMNS),
               gate = random_matrix((type + 4) % TYPE_COUNT, ROWS, COLUMNS);
        Product products[] = {
            {&weights, .first_row = 2, .out = random_buffer(7, ROWS)},
            {&weights, .out = random_buffer(0, ROWS)},
            {&weights, .bias = random_buffer(1, ROWS), .first_row = 1, .out = random_buffer(1, ROWS)},
            {&weights, &gate, random_buffer(1, ROWS), .input_rows = listed,
             .out = random_buffer(COUNT_OF(listed), ROWS)},
        };
        for (int exact = 0; exact < 2; exact++) {
            Operand input = operand_of(device, (exact ? encodable_buffer : random_buffer)(9, COLUMNS));
            device->ops->multiply(device, &input, products, COUNT_OF(products));
            for (size_t i = 0; i < COUNT_OF(products); i++)
                check_product(&products[i], input.values, exact ? ROUNDING_TOLERANCE : 0.03);
        }
    }
}

static void long_inputs_are_cut_correctly(CpuLevel level) {
    enum { TOKENS = 1100, ROWS = 34, COLUMNS = 32 };
    Device *device = open_device(level, 3);
    Matrix weights = random_matrix(TYPE_Q8_0, ROWS, COLUMNS);
    Operand input = operand_of(device, encodable_buffer(TOKENS, COLUMNS));
    Product product = {&weights, .out = random_buffer(TOKENS, ROWS)};
    device->ops->multiply(device, &input, &product, 1);
    check_product(&product, input.values, ROUNDING_TOLERANCE);
}

static Matrix moved_matrix(Matrix matrix, size_t offset) {
    Matrix moved = matrix;
    matrix_place(&moved, guarded(matrix_bytes(&matrix) + offset));
    for (uint32_t plane = 0; plane < type_traits(matrix.type)->plane_count; plane++) {
        Plane from = matrix.planes[plane], to = moved.planes[plane];
        for (size_t row = 0; row < matrix_plane_rows(&matrix, plane); row++)
            memcpy((uint8_t *)to.data + row * to.row_stride, from.data + row * from.row_stride,
                   to.row_stride);
    }
    return moved;
}

static void bits_ignore_threads_grouping_and_alignment(CpuLevel level) {
    enum { PRODUCTS = 70, ROWS = 35, COLUMNS = 256, TOKENS = 12 };
    Buffer values = random_buffer(TOKENS, COLUMNS);
    Matrix matrices[TYPE_COUNT], moved[TYPE_COUNT];
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        matrices[type] = random_matrix(type, ROWS, COLUMNS);
        moved[type] = moved_matrix(matrices[type], type);
    }
    Product alone[PRODUCTS], together[PRODUCTS];
    Device *single = open_device(level, 1);
    for (size_t i = 0; i < PRODUCTS; i++) {
        size_t type = i % TYPE_COUNT, gate = i / 2 % TYPE_COUNT;
        alone[i] = (Product){&matrices[type], i % 2 ? &matrices[gate] : NULL, .first_row = i % 4,
                             .out = random_buffer(1 + i % 8, ROWS)};
        together[i] = (Product){&moved[type], i % 2 ? &moved[gate] : NULL, .first_row = i % 4};
        Operand input = operand_of(single, values);
        single->ops->multiply(single, &input, &alone[i], 1);
    }
    for (uint32_t threads = 2; threads <= 7; threads += 5) {
        Device *device = open_device(level, threads);
        Operand input = operand_of(device, values);
        for (size_t i = 0; i < PRODUCTS; i++)
            together[i].out = random_buffer(alone[i].out.rows, ROWS);
        device->ops->multiply(device, &input, together, PRODUCTS);
        for (size_t i = 0; i < PRODUCTS; i++)
            for (size_t t = 0; t < alone[i].out.rows; t++)
                assert_memory_equal(row_of(together[i].out, t), row_of(alone[i].out, t),
                                    ROWS * sizeof(float));
    }
}

static void check_rows_against_alone(Device *device, const Matrix *weights, Buffer values) {
    Operand input = operand_of(device, values);
    Buffer alone = random_buffer(values.rows, weights->rows),
           together = random_buffer(values.rows, weights->rows);
    for (uint32_t t = 0; t < values.rows; t++) {
        Product product = {weights, .first_row = t, .out = buffer_rows(alone, t, 1)};
        device->ops->multiply(device, &input, &product, 1);
    }
    for (uint32_t count = 2; count <= values.rows; count++) {
        Product product = {weights, .out = buffer_rows(together, 0, count)};
        device->ops->multiply(device, &input, &product, 1);
        for (size_t t = 0; t < count; t++)
            assert_memory_equal(row_of(together, t), row_of(alone, t), weights->rows * sizeof(float));
    }
}

/* Long rows leave room in the workspace for fewer tokens, or are not unpacked at all. */
static void a_decoded_row_ignores_the_other_rows_at_any_length(CpuLevel level) {
    static const uint32_t lengths[] = {96, 20480, 33024, 39424};
    static const WeightType types[] = {TYPE_Q4_K, TYPE_Q8_0, TYPE_AFFINE4};
    Device *device = open_device(level, 1);
    device->row_kind = ROWS_DECODED;
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        for (size_t j = 0; j < COUNT_OF(types); j++) {
            Matrix weights =
                random_matrix(types[j], 2, round_up(lengths[i], type_traits(types[j])->block_values));
            check_rows_against_alone(device, &weights, random_buffer(5, weights.columns));
        }
    }
}

static void a_row_of_a_known_kind_ignores_the_other_rows(CpuLevel level) {
    enum { ROWS = 35, COLUMNS = 512, TOKENS = 19 };
    Device *device = open_device(level, 2);
    Buffer values = random_buffer(TOKENS, COLUMNS);
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        Matrix weights = random_matrix(type, ROWS, COLUMNS);
        device->row_kind = ROWS_DECODED;
        check_rows_against_alone(device, &weights, values);
        device->row_kind = ROWS_OF_PROMPT;
        check_rows_against_alone(device, &weights, values);
    }
}

/* A later call may bring rows that were not ready for an earlier one; a reset forgets them all. */
static void rows_are_encoded_when_first_needed(CpuLevel level) {
    Device *device = open_device(level, 1);
    Matrix weights = random_matrix(TYPE_Q4_K, 8, 256);
    Buffer ready = encodable_buffer(2, 256);
    Operand input = operand_of(device, encodable_buffer(2, 256));
    Product first = {&weights, .out = random_buffer(1, 8)},
            second = {&weights, .first_row = 1, .out = first.out};
    device->ops->multiply(device, &input, &first, 1);
    device->ops->upload(device, buffer_rows(input.values, 1, 1), row_of(ready, 1));
    device->ops->multiply(device, &input, &second, 1);
    check_product(&second, ready, ROUNDING_TOLERANCE);
    device->ops->upload(device, buffer_rows(input.values, 0, 1), row_of(ready, 0));
    device->ops->reset_operand(device, &input);
    device->ops->multiply(device, &input, &first, 1);
    check_product(&first, ready, ROUNDING_TOLERANCE);
}

static void damage_reaches_the_output(CpuLevel level) {
    enum { ROWS = 5, COLUMNS = 256, TOKENS = 6, BAD_ROW = 3 };
    Device *device = open_device(level, 1);
    for (WeightType type = 0; type < TYPE_COUNT; type++) {
        Matrix shape = sample_shape(type, ROWS, COLUMNS);
        if (type_scales_whole_rows(type))
            shape.scaling.row_shift = 0;
        Matrix weights = random_scaled_matrix(shape);
        /* Whatever its bytes, a block of NVFP4 is finite. */
        bool can_be_damaged = type != TYPE_NVFP4;
        /* Integer codes cannot be wrong; their scales can. */
        bool apart = type_traits(type)->plane_count > 1 && type != TYPE_FP8;
        Plane plane = weights.planes[apart ? PLANE_SCALES : PLANE_CODES];
        memset((uint8_t *)plane.data + BAD_ROW * plane.row_stride, 0xff,
               apart ? scale_bytes(weights.scaling.type) : type_traits(type)->block_bytes);
        Operand input = operand_of(device, random_buffer(TOKENS, COLUMNS));
        row_of(input.values, 0)[77] = NAN;
        row_of(input.values, 1)[255] = -INFINITY;
        for (uint32_t tokens = 1; tokens <= TOKENS; tokens++) {
            Product product = {&weights, .out = random_buffer(tokens, ROWS)};
            device->ops->multiply(device, &input, &product, 1);
            for (size_t t = 0; t < tokens; t++)
                for (size_t r = 0; r < ROWS; r++)
                    assert_int_equal(!isfinite(row_of(product.out, t)[r]),
                                     t < 2 || (can_be_damaged && r == BAD_ROW));
        }
    }
}

int main(void) {
    static const LevelTest tests[] = {
        LEVEL_TEST(products_match_double_precision),
        LEVEL_TEST(long_inputs_are_cut_correctly),
        LEVEL_TEST(bits_ignore_threads_grouping_and_alignment),
        LEVEL_TEST(a_row_of_a_known_kind_ignores_the_other_rows),
        LEVEL_TEST(a_decoded_row_ignores_the_other_rows_at_any_length),
        LEVEL_TEST(rows_are_encoded_when_first_needed),
        LEVEL_TEST(damage_reaches_the_output),
    };
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE);
}
