/* Top-k routing. Ids are compared as values, so one that differs is far beyond the tolerance. */
#include <math.h>

#include "tests/cuda/twins.h"

enum { TOKENS = 5 };

typedef struct {
    Router router;
    uint32_t ranked;
    bool has_bias, has_scales, has_table;
    float damage; /* unless 0, the last token's first logit */
} Case;

/* Few distinct logits, so that there are ties, and none that rounding could reorder. */
static Buffer coarse_logits(uint32_t experts, float damage) {
    float *values = twin_host_memory((size_t)TOKENS * experts * sizeof *values);
    for (size_t i = 0; i < (size_t)TOKENS * experts; i++)
        values[i] = (float)twin_random(40) / 8 - 2;
    if (damage != 0)
        values[(size_t)(TOKENS - 1) * experts] = damage;
    return twin_buffer_of(values, TOKENS, experts);
}

static void route_scene(Device *device, const void *setting) {
    static const uint16_t any_table[1];
    const Case *test = setting;
    Router router = test->router;
    router.bias = test->has_bias ? twin_floats(router.experts) : NULL;
    router.expert_scales = test->has_scales ? twin_floats(router.experts) : NULL;
    router.table = test->has_table ? any_table : NULL;
    size_t columns = 2 * (size_t)test->ranked, merit_count = (size_t)TOKENS * router.experts;
    float *ids = twin_host_memory(TOKENS * columns * sizeof *ids);
    for (size_t i = 0; i < TOKENS * columns; i++)
        ids[i] = (float)twin_random(router.experts);
    Buffer merits = {twin_memory(NULL, merit_count * sizeof(float)), TOKENS, router.experts, router.experts};
    device->ops->route(device, twin_buffer_of(ids, TOKENS, columns),
                       coarse_logits(router.experts, test->damage), merits, &router);
}

static void check(Case test) {
    assert_twins(route_scene, &test, ROUNDING_TOLERANCE);
}

static void every_scoring_at_ragged_sizes(void **state) {
    (void)state;
    for (Scoring scoring = SCORE_SOFTMAX; scoring <= SCORE_SQRT_SOFTPLUS; scoring++) {
        check((Case){{3, 3, .scale = 1, .scoring = scoring}, .ranked = 3});
        check((Case){{37, 4, true, 2.5f, .scoring = scoring}, .ranked = 12, .has_scales = true});
        check((Case){{530, MAX_TOP_K, .scale = 1, .scoring = scoring}, MAX_RANKED, .has_bias = true});
    }
}

static void only_the_best_groups_are_chosen_from(void **state) {
    (void)state;
    check((Case){{160, 6, false, 16, SCORE_SOFTMAX, .groups = 8, .top_groups = 3}, .ranked = 14});
    check((Case){{256, 8, true, 2.5f, SCORE_SIGMOID, .groups = 8, .top_groups = 4}, 16, .has_bias = true});
    check((Case){{40, 2, true, 1, SCORE_SIGMOID, .groups = 40, .top_groups = 5}, 5, .has_bias = true});
}

static void a_table_is_only_weighed(void **state) {
    (void)state;
    check((Case){{70, 6, true, 1.5f, .scoring = SCORE_SQRT_SOFTPLUS}, 6, .has_table = true});
}

static void a_logit_that_is_not_finite_marks_its_row(void **state) {
    (void)state;
    check((Case){{70, 4, .scale = 1}, 4, .damage = NAN});
    check((Case){{9, 4, .scale = 1, .scoring = SCORE_SIGMOID}, 6, .damage = -INFINITY});
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(every_scoring_at_ragged_sizes),
    cmocka_unit_test(only_the_best_groups_are_chosen_from),
    cmocka_unit_test(a_table_is_only_weighed),
    cmocka_unit_test(a_logit_that_is_not_finite_marks_its_row),
};
const Suite routing_suite = {TESTS, COUNT_OF(TESTS)};
