/* The operations that treat each row by itself. */
#include "tests/gpu/kernels/agreement.h"

static const RowsCase SHAPES[] = {{1, 1, 2}, {3, 5, 6}, {2, 3, 130}, {2, 1, 2502}};

static void play_at_each_shape(KernelTest *kernel_test) {
    for (const RowsCase *shape = SHAPES; shape < SHAPES + COUNT_OF(SHAPES); shape++)
        assert_devices_agree(kernel_test, shape, ROUNDING_TOLERANCE);
}

static void single_values(void **state) {
    (void)state;
    play_at_each_shape(values_test);
}

static void sigmoid_gates(void **state) {
    (void)state;
    play_at_each_shape(gate_test);
}

static void norms(void **state) {
    (void)state;
    play_at_each_shape(norm_test);
}

static void rope(void **state) {
    (void)state;
    play_at_each_shape(rope_test);
}

static void sums_with_lists_of_any_length(void **state) {
    (void)state;
    play_at_each_shape(sum_test);
    assert_devices_agree(sum_test, (&(RowsCase){13, 5, 7}), ROUNDING_TOLERANCE);
    assert_devices_agree(sum_test, (&(RowsCase){2800, 24, 2}), ROUNDING_TOLERANCE);
}

static void attention_over_residuals(void **state) {
    (void)state;
    play_at_each_shape(blocks_test);
}

static void clipping_and_bypassing(void **state) {
    (void)state;
    play_at_each_shape(clip_test);
    play_at_each_shape(bypass_test);
    assert_devices_agree(bypass_test, (&(RowsCase){9, 2, 7}), ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(single_values),
    cmocka_unit_test(sigmoid_gates),
    cmocka_unit_test(norms),
    cmocka_unit_test(rope),
    cmocka_unit_test(attention_over_residuals),
    cmocka_unit_test(clipping_and_bypassing),
    cmocka_unit_test(sums_with_lists_of_any_length),
};
const Suite row_suite = {TESTS, COUNT_OF(TESTS)};
