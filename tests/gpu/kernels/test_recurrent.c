/* The operations of recurrent layers. */
#include "tests/gpu/kernels/agreement.h"

static void convolutions(void **state) {
    (void)state;
    static const ConvolutionCase cases[] = {{1, 300, 4, 1, true, true},
                                            {2, 7, 4, 3, false, true},
                                            {5, 7, 4, 3, true, false},
                                            {20, 33, MAX_TAPS, 1, true, false},
                                            {3, 5, 1, 1, false, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_devices_agree(convolution_test, &cases[i], ROUNDING_TOLERANCE);
}

static void delta_rules(void **state) {
    (void)state;
    static const DeltaCase cases[] = {
        {{.key_heads = 2, .value_heads = 4, .key_size = 32, .value_size = 32}, 1, true, false},
        {{.key_heads = 2, .value_heads = 6, .key_size = 19, .value_size = 45, .tiled = true},
         19,
         false,
         true},
        {{.key_heads = 1, .value_heads = 1, .key_size = 128, .value_size = 128}, 9, true, true},
        {{.key_heads = 2, .value_heads = 2, .key_size = 40, .value_size = 40, .lower_bound = -5},
         9,
         true,
         true},
        {{.key_heads = 1, .value_heads = 2, .key_size = MAX_DELTA_HEAD_SIZE, .value_size = 5},
         3,
         true,
         false},
        {{.key_heads = 4, .value_heads = MAX_DELTA_HEADS, .key_size = 2, .value_size = 3}, 2, true, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_devices_agree(delta_test, &cases[i], ROUNDING_TOLERANCE);
}

static void state_space_scans(void **state) {
    (void)state;
    static const DeltaCase cases[] = {
        {{.key_heads = 2, .value_heads = 4, .key_size = 128, .value_size = 64}, 1, true, false},
        {{.key_heads = 2, .value_heads = 6, .key_size = 19, .value_size = 45}, 19, false, false},
        {{.key_heads = 1, .value_heads = 2, .key_size = MAX_DELTA_HEAD_SIZE, .value_size = 5},
         3,
         true,
         false},
        {{.key_heads = 5, .value_heads = 130, .key_size = 2, .value_size = 3}, 2, true, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        DeltaCase scan = cases[i];
        scan.rule.state_space = true;
        assert_devices_agree(delta_test, &scan, ROUNDING_TOLERANCE);
    }
}

static void gated_norms_and_agreements(void **state) {
    (void)state;
    assert_devices_agree(gated_norm_test, (&(RowsCase){.tokens = 2, .runs = 3, .size = 5}),
                         ROUNDING_TOLERANCE);
    assert_devices_agree(gated_norm_test, (&(RowsCase){.tokens = 2, .runs = 3, .size = 333}),
                         ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(convolutions),
    cmocka_unit_test(delta_rules),
    cmocka_unit_test(state_space_scans),
    cmocka_unit_test(gated_norms_and_agreements),
};
const Suite recurrent_suite = {TESTS, COUNT_OF(TESTS)};
