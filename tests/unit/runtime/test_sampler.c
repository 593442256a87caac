#include <math.h>

#include "runtime/sampling/sampler.h"
#include "tests/unit/support.h"

enum { VOCAB = 5, DRAWS = 20000 };

static const float chances[VOCAB] = {0.15f, 0.5f, 0.02f, 0.25f, 0.08f};
static const Generation generation = {.ends = {1}, .end_count = 1};
static const offload_sampling plain = {.temperature = 1, .top_p = 1, .repeat_penalty = 1, .seed = 7};

/* `expected` need not add up to 1. */
static void check_draws(offload_sampling settings, const float expected[VOCAB]) {
    float logits[VOCAB], total = 0;
    uint32_t counts[VOCAB] = {0};
    for (int i = 0; i < VOCAB; i++) {
        logits[i] = logf(chances[i]) + 3;
        total += expected[i];
    }
    offload_sampler *sampler;
    assert_ok(sampler_create(VOCAB, &generation, &settings, &sampler));
    for (int i = 0; i < DRAWS; i++)
        counts[offload_sampler_sample(sampler, logits)]++;
    offload_sampler_destroy(sampler);
    for (int i = 0; i < VOCAB; i++)
        assert_float_equal((float)counts[i] / DRAWS, expected[i] / total, expected[i] > 0 ? 0.012 : 0);
}

static void draws_follow_the_tempered_distribution(void **state) {
    (void)state;
    offload_sampling settings = plain;
    check_draws(settings, chances);
    settings.temperature = 0.5f;
    check_draws(settings, (float[]){0.0225f, 0.25f, 0.0004f, 0.0625f, 0.0064f});
    settings.temperature = 0;
    check_draws(settings, (float[]){0, 1, 0, 0, 0});
}

static void filters_keep_the_likeliest(void **state) {
    (void)state;
    offload_sampling top_k = plain, top_p = plain, min_p = plain, both = plain;
    top_k.top_k = 2;
    check_draws(top_k, (float[]){0, 0.5f, 0, 0.25f, 0});
    top_p.top_p = 0.8f;
    check_draws(top_p, (float[]){0.15f, 0.5f, 0, 0.25f, 0});
    min_p.min_p = 0.1f;
    check_draws(min_p, (float[]){0.15f, 0.5f, 0, 0.25f, 0.08f});
    /* Top-p counts shares of what top-k kept: 0.75 of 0.9 is past 0.8. */
    both.top_k = 3;
    both.top_p = 0.8f;
    check_draws(both, (float[]){0, 0.5f, 0, 0.25f, 0});
}

static void an_ignored_end_is_never_drawn(void **state) {
    (void)state;
    offload_sampling settings = plain;
    settings.ignore_end = true;
    check_draws(settings, (float[]){0.15f, 0, 0.02f, 0.25f, 0.08f});
}

static void check_greedy_run(offload_sampling settings, const float logits[VOCAB], const char *expected) {
    offload_sampler *sampler;
    assert_ok(sampler_create(VOCAB, &generation, &settings, &sampler));
    for (; *expected; expected++)
        assert_int_equal(offload_sampler_sample(sampler, logits), *expected - '0');
    offload_sampler_destroy(sampler);
}

static void penalties_count_the_recent_tokens(void **state) {
    (void)state;
    const float positive[VOCAB] = {4, 3, 0.5f, -9, -9}, negative[VOCAB] = {-1, -1.5f, -9, -9, -9};
    check_greedy_run((offload_sampling){.repeat_penalty = 2, .penalty_window = 64}, positive, "0100");
    check_greedy_run((offload_sampling){.repeat_penalty = 2, .penalty_window = 1}, negative, "0101");
    check_greedy_run((offload_sampling){.repeat_penalty = 1, .presence_penalty = 4, .penalty_window = 64},
                     positive, "01200");
    check_greedy_run((offload_sampling){.repeat_penalty = 1, .frequency_penalty = 0.6f, .penalty_window = 64},
                     positive, "00101");
}

static void settings_out_of_range_are_refused(void **state) {
    (void)state;
    offload_sampler *sampler;
    offload_sampling settings = plain;
    settings.temperature = NAN;
    assert_fails(sampler_create(VOCAB, &generation, &settings, &sampler), STATUS_INVALID, "temperature");
    assert_fails(sampler_create(VOCAB, &generation, &(offload_sampling){0}, &sampler), STATUS_INVALID,
                 "repeat penalty");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_tempered_distribution),
        cmocka_unit_test(filters_keep_the_likeliest),
        cmocka_unit_test(an_ignored_end_is_never_drawn),
        cmocka_unit_test(penalties_count_the_recent_tokens),
        cmocka_unit_test(settings_out_of_range_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
