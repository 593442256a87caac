#include <math.h>

#include "kernels/router.h"
#include "tests/unit/support.h"

static float merits[8];

static void assert_ranks(Router router, const float *logits, const uint16_t *expected, uint32_t count) {
    uint16_t ranked[8];
    assert_true(router_rank(&router, logits, merits, count, ranked));
    assert_memory_equal(ranked, expected, count * sizeof *ranked);
}

static void assert_weights(Router router, const float *logits, const uint16_t *chosen, double first,
                           double second) {
    float weights[2];
    assert_true(router_weigh(&router, logits, chosen, weights));
    assert_float_equal(weights[0], first, 1e-4);
    assert_float_equal(weights[1], second, 1e-4);
}

static void ties_go_to_the_lower_expert_and_the_lower_group(void **state) {
    (void)state;
    for (Scoring scoring = SCORE_SOFTMAX; scoring <= SCORE_SQRT_SOFTPLUS; scoring++) {
        assert_ranks((Router){6, .scoring = scoring}, (float[]){1, 3, 2, 3, 2, 2}, (uint16_t[]){1, 3, 2, 4},
                     4);
        assert_ranks((Router){6, .scoring = scoring, .groups = 3, .top_groups = 1},
                     (float[]){0, 0, 1, 2, 2, 1}, (uint16_t[]){3, 2}, 2);
    }
}

static void what_is_not_finite_is_refused(void **state) {
    (void)state;
    uint16_t ranked[1] = {1};
    float weights[1];
    for (Scoring scoring = SCORE_SOFTMAX; scoring <= SCORE_SQRT_SOFTPLUS; scoring++) {
        Router router = {3, 1, true, 1, .scoring = scoring};
        assert_false(router_weigh(&router, (float[]){5, -INFINITY, 1}, ranked, weights));
        assert_false(router_rank(&router, (float[]){5, 1, NAN}, merits, 1, ranked));
        assert_false(router_rank(&router, (float[]){5, -INFINITY, 1}, merits, 1, ranked));
        router.bias = (float[]){0, NAN, 0};
        assert_false(router_rank(&router, (float[]){5, 1, 1}, merits, 1, ranked));
    }
}

static void weights_are_shares_of_all_experts_or_of_the_chosen(void **state) {
    (void)state;
    const float logits[] = {500 + logf(1), 500 + logf(6), 500 + logf(3)};
    const uint16_t chosen[] = {1, 2};
    assert_weights((Router){3, 2, false, .scale = 1}, logits, chosen, 0.6, 0.3);
    assert_weights((Router){3, 2, true, .scale = 3}, logits, chosen, 2, 1);
    assert_weights((Router){3, 2, true, 3, .expert_scales = (float[]){7, 2, 5}}, logits, chosen, 4, 5);
}

static void the_other_scores_stand_alone_and_never_overflow(void **state) {
    (void)state;
    const uint16_t chosen[] = {0, 1};
    assert_weights((Router){2, 2, false, 2, .scoring = SCORE_SIGMOID}, (float[]){0, logf(3)}, chosen, 1, 1.5);
    assert_weights((Router){2, 2, true, 1, .scoring = SCORE_SIGMOID}, (float[]){-900, -900}, chosen, 0, 0);
    assert_weights((Router){2, 2, false, 1, .scoring = SCORE_SQRT_SOFTPLUS}, (float[]){400, 0}, chosen, 20,
                   sqrt(M_LN2));
}

static void a_bias_chooses_and_does_not_weigh(void **state) {
    (void)state;
    const float logits[] = {logf(3), 0, -logf(3)};
    Router router = {3, 2, true, 1, SCORE_SIGMOID, .bias = (float[]){0, -1, 1}};
    assert_ranks(router, logits, (uint16_t[]){2, 0}, 2);
    assert_weights(router, logits, (uint16_t[]){2, 0}, 0.25, 0.75);
}

static void a_group_ranks_by_its_best_score_or_its_best_two(void **state) {
    (void)state;
    const float logits[] = {3, -3, -4, 2, 1, -9};
    assert_ranks((Router){6, .groups = 2, .top_groups = 1}, logits, (uint16_t[]){0, 1}, 2);
    assert_ranks((Router){6, .scoring = SCORE_SIGMOID, .groups = 2, .top_groups = 1}, logits,
                 (uint16_t[]){3, 4}, 2);
    /* Merits below zero still come before the excluded experts. */
    assert_ranks((Router){6, .scoring = SCORE_SIGMOID, .groups = 2, .top_groups = 1,
                          .bias = (float[]){-5, -5, -5, -5, -5, -5}},
                 logits, (uint16_t[]){3, 4, 5}, 3);
}

static void a_table_keeps_its_order_and_is_checked(void **state) {
    (void)state;
    Router router = {4, 2, .table = (uint16_t[]){0, 4, 3, 1}};
    uint16_t chosen[2];
    assert_true(router_look_up(&router, 1, chosen));
    assert_memory_equal(chosen, ((uint16_t[]){3, 1}), sizeof chosen);
    assert_false(router_look_up(&router, 0, chosen));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ties_go_to_the_lower_expert_and_the_lower_group),
        cmocka_unit_test(what_is_not_finite_is_refused),
        cmocka_unit_test(weights_are_shares_of_all_experts_or_of_the_chosen),
        cmocka_unit_test(the_other_scores_stand_alone_and_never_overflow),
        cmocka_unit_test(a_bias_chooses_and_does_not_weigh),
        cmocka_unit_test(a_group_ranks_by_its_best_score_or_its_best_two),
        cmocka_unit_test(a_table_keeps_its_order_and_is_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
