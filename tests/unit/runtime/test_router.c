#include <math.h>

#include "runtime/router.h"
#include "tests/unit/support.h"

static void ties_go_to_the_lower_expert(void **state) {
    (void)state;
    const float logits[] = {1, 3, 2, 3, 2, 2};
    uint16_t ranked[4];
    assert_true(router_rank(&(Router){.experts = 6}, logits, 4, ranked));
    assert_memory_equal(ranked, ((uint16_t[]){1, 3, 2, 4}), sizeof ranked);
}

static void a_score_that_is_not_finite_is_refused(void **state) {
    (void)state;
    uint16_t ranked[1];
    assert_false(router_rank(&(Router){.experts = 3}, (float[]){5, 1, NAN}, 1, ranked));
    assert_false(router_rank(&(Router){.experts = 3}, (float[]){5, -INFINITY, 1}, 1, ranked));
}

static void weights_are_shares_of_all_experts_or_of_the_chosen(void **state) {
    (void)state;
    const float logits[] = {500 + logf(1), 500 + logf(6), 500 + logf(3)};
    const uint16_t ranked[] = {1, 2};
    float weights[2];
    router_weigh(&(Router){3, 2, false, 1}, logits, ranked, weights);
    assert_float_equal(weights[0], 0.6, 1e-4);
    assert_float_equal(weights[1], 0.3, 1e-4);
    router_weigh(&(Router){3, 2, true, 3}, logits, ranked, weights);
    assert_float_equal(weights[0], 2, 1e-4);
    assert_float_equal(weights[1], 1, 1e-4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ties_go_to_the_lower_expert),
        cmocka_unit_test(a_score_that_is_not_finite_is_refused),
        cmocka_unit_test(weights_are_shares_of_all_experts_or_of_the_chosen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
