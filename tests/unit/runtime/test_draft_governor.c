/* The governor in made-up worlds, where passes cost what the test says. */
#include "runtime/draft_governor.h"
#include "tests/unit/support.h"

typedef struct {
    double acceptance;
    double row_cost; /* of each row of a pass after the first, whose cost is 1 */
} HeadWorld;

#define HEAD_COST 0.1

/* Returns the speed of decoding with the governor's drafts, where plain decoding has 1. */
static double decode(DraftGovernor *governor, HeadWorld world) {
    uint64_t random = 1;
    double tokens = 0;
    double seconds = 0;
    while (tokens < 2000) {
        PassEstimate pass = {.rows = 1, .expected_tokens = 1};
        DraftOffer offer = {.most[DRAFT_PREDICTED] = MOST_PREDICTED_TOKENS};
        DraftChoice draft = draft_governor_choose(governor, &offer, &pass);
        bool right = true;
        for (uint32_t place = 0; place < draft.length && right; place++) {
            right = random_below(&random, 1000) < 1000 * world.acceptance;
            draft_governor_record_verdict(governor, draft.source, place, right);
            if (right)
                tokens++;
        }
        if (draft.length > 0)
            draft_governor_record_prediction(governor, HEAD_COST);
        draft_governor_record_pass(governor, pass.rows, 1 + world.row_cost * draft.length);
        tokens++;
        seconds += 1 + (world.row_cost + HEAD_COST) * draft.length;
    }
    return tokens / seconds;
}

static void a_head_is_used_where_rows_are_cheap(void **state) {
    (void)state;
    /* Drafts of one token would give 1.42, and the best length, three, 1.68. */
    assert_true(decode(&(DraftGovernor){0}, (HeadWorld){.acceptance = 0.85, .row_cost = 0.2}) > 1.55);
}

static void a_head_that_would_lose_costs_only_its_trials(void **state) {
    (void)state;
    assert_true(decode(&(DraftGovernor){0}, (HeadWorld){.acceptance = 0.6, .row_cost = 0.8}) > 0.97);
    assert_true(decode(&(DraftGovernor){0}, (HeadWorld){.acceptance = 0, .row_cost = 0.8}) > 0.94);
}

static void it_notices_when_costs_change(void **state) {
    (void)state;
    DraftGovernor governor = {0};
    decode(&governor, (HeadWorld){.acceptance = 0.8, .row_cost = 1});
    assert_true(decode(&governor, (HeadWorld){.acceptance = 0.8, .row_cost = 0.2}) > 1.3);
    assert_true(decode(&governor, (HeadWorld){.acceptance = 0.8, .row_cost = 1}) > 0.96);
}

static void a_long_match_beats_the_head(void **state) {
    (void)state;
    DraftGovernor governor = {0};
    decode(&governor, (HeadWorld){.acceptance = 0.7, .row_cost = 0.6});
    for (int token = 0; token < 100; token++)
        draft_governor_record_copy(&governor, 64, true);
    DraftOffer offer = {.most = {[DRAFT_COPIED] = 63, [DRAFT_PREDICTED] = 3}, .match_length = 64};
    DraftChoice draft =
        draft_governor_choose(&governor, &offer, &(PassEstimate){.rows = 1, .expected_tokens = 1});
    assert_int_equal(draft.source, DRAFT_COPIED);
    assert_true(draft.length > 32);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_head_is_used_where_rows_are_cheap),
        cmocka_unit_test(a_head_that_would_lose_costs_only_its_trials),
        cmocka_unit_test(it_notices_when_costs_change),
        cmocka_unit_test(a_long_match_beats_the_head),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
