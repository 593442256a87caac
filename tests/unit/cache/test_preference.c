#include "cache/policy/preference.h"
#include "tests/unit/support.h"

enum { RANKED = 6, TOP_K = 4 };

/* Their standard deviation is 1, so a strength of 0.5 gives a ready expert 1 more. */
static const float merits[RANKED] = {1.5f, 1, 0.1f, -0.2f, -1, -1.4f};

/* The experts are numbered by their ranks. The order that is expected is written as digits. */
static void check(const float *given, const float *readiness, uint32_t top_k, float strength,
                  const char *expected) {
    RankedExpert ranking[RANKED];
    uint32_t replacements = 0;
    for (uint32_t rank = 0; rank < RANKED; rank++) {
        ranking[rank] = (RankedExpert){.expert = rank, .merit = given[rank], .readiness = readiness[rank]};
        if (rank < top_k && expected[rank] >= '0' + (int)top_k)
            replacements++;
    }
    assert_int_equal(preference_apply(ranking, RANKED, top_k, strength), replacements);
    for (uint32_t rank = 0; rank < RANKED; rank++) {
        assert_int_equal(ranking[rank].expert, expected[rank] - '0');
        assert_true(ranking[rank].merit == given[ranking[rank].expert]);
    }
}

static const float runners_up_cached[RANKED] = {0, 0, 0, 0, 1, 1};

static void a_stronger_preference_bridges_a_wider_gap(void **state) {
    (void)state;
    check(merits, runners_up_cached, TOP_K, 0, "012345");
    check(merits, runners_up_cached, TOP_K, 0.35f, "012345");
    check(merits, runners_up_cached, TOP_K, 0.45f, "012435");
    check(merits, runners_up_cached, TOP_K, 1, "014523");
}

static void only_a_less_ready_expert_is_replaced(void **state) {
    (void)state;
    check(merits, (float[]){1, 1, 1, 1, 1, 1}, TOP_K, 1, "012345");
    check(merits, (float[]){0, 0, 0, 0, 0, 0}, TOP_K, 1, "012345");
    check(merits, (float[]){0, 0, 0, 1, 1, 0}, TOP_K, 1, "013425");
    /* A small difference of tiers bridges only a small gap. */
    check(merits, (float[]){0, 0, 0.75f, 0.75f, 1, 1}, TOP_K, 1, "012345");
    check((float[]){3, 2, 1, 0.1f, 0, -1}, (float[]){0, 0, 0.75f, 0.75f, 1, 1}, TOP_K, 1, "012435");
}

static void the_best_choices_stay(void **state) {
    (void)state;
    static const float close[RANKED] = {0.05f, 0.04f, 0.03f, 0.02f, 0.01f, -5};
    check(close, (float[]){0, 0, 1, 1, 1, 1}, TOP_K, 1, "012345");
    check(close, (float[]){0, 0, 1, 1, 1, 1}, 2, 1, "021345");
    check(close, (float[]){0, 1, 1, 1, 1, 1}, 1, 1, "012345");
}

static void the_scale_of_the_merits_does_not_matter(void **state) {
    (void)state;
    float flat[RANKED];
    for (int rank = 0; rank < RANKED; rank++)
        flat[rank] = 7 + merits[rank] / 1000;
    check(flat, runners_up_cached, TOP_K, 0.35f, "012345");
    check(flat, runners_up_cached, TOP_K, 0.45f, "012435");
    check((float[]){2, 2, 2, 2, 2, 2}, runners_up_cached, TOP_K, 1, "012345");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stronger_preference_bridges_a_wider_gap),
        cmocka_unit_test(only_a_less_ready_expert_is_replaced),
        cmocka_unit_test(the_best_choices_stay),
        cmocka_unit_test(the_scale_of_the_merits_does_not_matter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
