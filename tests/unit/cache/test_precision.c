#include <math.h>

#include "cache/prefetch/guess_confidence.h"
#include "tests/unit/support.h"

enum { TOP_K = 8, GUESSES = 20000 };

typedef float Truth(GuessClues clues);

static float uniform(uint64_t *random) {
    return (float)(next_random(random) % 10000) / 10000;
}

static GuessClues draw_clues(uint64_t *random, float margin_scale) {
    GuessClues clues = {.rank = next_random(random) % TOP_K};
    clues.margin = (2 * uniform(random) - 1) * margin_scale;
    clues.chance = expf(-6 * uniform(random));
    return clues;
}

/* Teaches it guesses that come true as `truth` says, and returns its mean error on the last tenth. */
static float error_after_learning(GuessConfidence *confidence, Truth *truth, float margin_scale) {
    uint64_t random = 7;
    float error = 0;
    for (int i = 0; i < GUESSES; i++) {
        GuessClues clues = draw_clues(&random, margin_scale);
        if (i >= GUESSES * 9 / 10)
            error += fabsf(confidence_of(confidence, clues) - truth(clues));
        confidence_record(confidence, clues, uniform(&random) < truth(clues));
    }
    return error / (GUESSES / 10.f);
}

static float by_rank(GuessClues clues) {
    return clues.rank < 3 ? 0.9f : 0.2f;
}

static float by_margin_and_chance(GuessClues clues) {
    return 1 / (1 + expf(-(3 * clues.margin + 0.5f * logf(clues.chance) + 1)));
}

static float by_small_margin(GuessClues clues) {
    return 1 / (1 + expf(-30 * clues.margin));
}

static void it_learns_whichever_clues_matter_and_follows_a_change(void **state) {
    (void)state;
    GuessConfidence confidence;
    confidence_init(&confidence, TOP_K);
    assert_true(error_after_learning(&confidence, by_rank, 1) < 0.04f);
    assert_true(error_after_learning(&confidence, by_margin_and_chance, 1) < 0.04f);
    assert_true(error_after_learning(&confidence, by_small_margin, 0.1f) < 0.04f);
}

static void clues_that_are_not_finite_do_no_harm(void **state) {
    (void)state;
    GuessConfidence confidence;
    confidence_init(&confidence, TOP_K);
    const float odd[] = {NAN, INFINITY, -INFINITY};
    for (int i = 0; i < 300; i++)
        confidence_record(&confidence, (GuessClues){0, odd[i % 3], odd[i / 3 % 3]}, i % 2);
    assert_true(error_after_learning(&confidence, by_rank, 1) < 0.04f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_learns_whichever_clues_matter_and_follows_a_change),
        cmocka_unit_test(clues_that_are_not_finite_do_no_harm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
