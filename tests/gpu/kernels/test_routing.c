/* Top-k routing. */
#include <math.h>

#include "tests/gpu/kernels/agreement.h"

static void check(RoutingCase test) {
    test.tokens = 5;
    assert_devices_agree(routing_test, &test, ROUNDING_TOLERANCE);
}

static void every_scoring_at_ragged_sizes(void **state) {
    (void)state;
    for (Scoring scoring = SCORE_SOFTMAX; scoring <= SCORE_SQRT_SOFTPLUS; scoring++) {
        check((RoutingCase){{3, 3, .scale = 1, .scoring = scoring}, .ranked = 3});
        check((RoutingCase){{37, 4, true, 2.5f, .scoring = scoring}, .ranked = 12, .has_scales = true});
        check((RoutingCase){{530, MAX_TOP_K, .scale = 1, .scoring = scoring}, MAX_RANKED, .has_bias = true});
    }
}

static void only_the_best_groups_are_chosen_from(void **state) {
    (void)state;
    check((RoutingCase){{160, 6, false, 16, SCORE_SOFTMAX, .groups = 8, .top_groups = 3}, .ranked = 14});
    check((RoutingCase){
        {256, 8, true, 2.5f, SCORE_SIGMOID, .groups = 8, .top_groups = 4}, 16, .has_bias = true});
    check((RoutingCase){{40, 2, true, 1, SCORE_SIGMOID, .groups = 40, .top_groups = 5}, 5, .has_bias = true});
}

static void a_table_is_only_weighed(void **state) {
    (void)state;
    check((RoutingCase){{70, 6, true, 1.5f, .scoring = SCORE_SQRT_SOFTPLUS}, 6, .has_table = true});
}

static void a_logit_that_is_not_finite_marks_its_row(void **state) {
    (void)state;
    check((RoutingCase){{70, 4, .scale = 1}, 4, .damage = NAN});
    check((RoutingCase){{9, 4, .scale = 1, .scoring = SCORE_SIGMOID}, 6, .damage = -INFINITY});
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(every_scoring_at_ragged_sizes),
    cmocka_unit_test(only_the_best_groups_are_chosen_from),
    cmocka_unit_test(a_table_is_only_weighed),
    cmocka_unit_test(a_logit_that_is_not_finite_marks_its_row),
};
const Suite routing_suite = {TESTS, COUNT_OF(TESTS)};
