/* The governor in made-up worlds, where passes cost what the test says. */
#include "runtime/draft_governor.h"
#include "tests/unit/support.h"

typedef struct {
    double acceptance;
    double row_cost;      /* of each row of a pass after the first, whose cost is 1 */
    double rejected_cost; /* what a rejected row costs beyond that, since it chooses unusual experts */
    bool uneven;          /* passes vary as they do when the disk is the limit */
} HeadWorld;

#define HEAD_COST 0.1

/* Most passes vary by a fifth, and one in twenty takes twice as long. */
static double unevenness(uint64_t *random) {
    double usual = 0.8 + random_below(random, 400) / 1000.0;
    return random_below(random, 20) == 0 ? 2 * usual : usual;
}

/* Returns the speed of decoding with the governor's drafts, where plain decoding has 1. */
static double decode_tokens(DraftGovernor *governor, HeadWorld world, uint32_t count, uint64_t *random) {
    uint32_t tokens = 0;
    double seconds = 0;
    while (tokens < count) {
        PassEstimate pass = {.rows = 1, .expected_tokens = 1};
        DraftOffer offer = {.most[DRAFT_PREDICTED] = MOST_PREDICTED_TOKENS};
        DraftChoice draft = draft_governor_choose(governor, &offer, &pass);
        uint32_t accepted = 0;
        for (uint32_t place = 0; place < draft.length && accepted == place; place++) {
            bool right = random_below(random, 1000) < 1000 * world.acceptance;
            draft_governor_record_verdict(governor, draft.source, place, right);
            if (right)
                accepted++;
        }
        if (draft.length > 0)
            draft_governor_record_prediction(governor, HEAD_COST);
        double cost = 1 + world.row_cost * draft.length + world.rejected_cost * (draft.length - accepted);
        draft_governor_record_pass(governor, pass.rows, world.uneven ? cost * unevenness(random) : cost);
        tokens += 1 + accepted;
        seconds += cost + HEAD_COST * draft.length;
    }
    return tokens / seconds;
}

static double decode(DraftGovernor *governor, HeadWorld world) {
    return decode_tokens(governor, world, 2000, &(uint64_t){1});
}

/* Returns the mean speed of many short replies, for each of which the governor starts knowing nothing. */
static double decode_first_replies(HeadWorld world) {
    enum { REPLIES = 200 };
    uint64_t random = 1;
    double total = 0;
    for (int reply = 0; reply < REPLIES; reply++)
        total += decode_tokens(&(DraftGovernor){0}, world, 256, &random);
    return total / REPLIES;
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

static void uneven_passes_do_not_make_a_losing_head_seem_to_gain(void **state) {
    (void)state;
    HeadWorld world = {.acceptance = 0.6, .row_cost = 0.75, .rejected_cost = 0.9, .uneven = true};
    assert_true(decode_first_replies(world) > 0.96);
    assert_true(decode(&(DraftGovernor){0}, world) > 0.98);
}

static void uneven_passes_do_not_hide_a_small_gain(void **state) {
    (void)state;
    /* Drafts of one token would give 1.23, and the best length, two, 1.29. */
    assert_true(decode_first_replies((HeadWorld){.acceptance = 0.85, .row_cost = 0.4, .uneven = true}) >
                1.23);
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
        cmocka_unit_test(uneven_passes_do_not_make_a_losing_head_seem_to_gain),
        cmocka_unit_test(uneven_passes_do_not_hide_a_small_gain),
        cmocka_unit_test(it_notices_when_costs_change),
        cmocka_unit_test(a_long_match_beats_the_head),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
