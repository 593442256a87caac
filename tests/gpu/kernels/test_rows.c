/* The operations that treat each row by itself. */
#include "tests/gpu/kernels/twins.h"

static const RowsCase SHAPES[] = {{1, 1, 2}, {3, 5, 6}, {2, 3, 130}, {2, 1, 2502}};

static void play_at_each_shape(Scene *scene) {
    for (const RowsCase *shape = SHAPES; shape < SHAPES + COUNT_OF(SHAPES); shape++)
        assert_twins(scene, shape, ROUNDING_TOLERANCE);
}

static void single_values(void **state) {
    (void)state;
    play_at_each_shape(values_scene);
}

static void sigmoid_gates(void **state) {
    (void)state;
    play_at_each_shape(gate_scene);
}

static void norms(void **state) {
    (void)state;
    play_at_each_shape(norm_scene);
}

static void rope(void **state) {
    (void)state;
    play_at_each_shape(rope_scene);
}

static void sums_with_lists_of_any_length(void **state) {
    (void)state;
    play_at_each_shape(sum_scene);
    assert_twins(sum_scene, (&(RowsCase){13, 5, 7}), ROUNDING_TOLERANCE);
    assert_twins(sum_scene, (&(RowsCase){2800, 24, 2}), ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(single_values),
    cmocka_unit_test(sigmoid_gates),
    cmocka_unit_test(norms),
    cmocka_unit_test(rope),
    cmocka_unit_test(sums_with_lists_of_any_length),
};
const Suite row_suite = {TESTS, COUNT_OF(TESTS)};
