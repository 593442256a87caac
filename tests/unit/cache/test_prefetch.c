#include "cache/prefetch.h"
#include "tests/unit/support.h"

enum { TOP_K = 8, TOKENS = 1000 };

/* A tenth of a second, on a disk that gives 1 GB/s. */
static TokenCost token_cost(double busy_share, double late_share) {
    return (TokenCost){.seconds = 0.1,
                       .late_bytes = (uint64_t)(1e8 * late_share),
                       .disk_busy_seconds = 0.1 * busy_share,
                       .bytes_read = (uint64_t)(1e8 * busy_share)};
}

static uint32_t tokens_spent_guessing(Governor *governor, LookAheadCost outcome) {
    uint32_t spent = 0;
    for (int token = 0; token < TOKENS; token++) {
        TokenCost cost = token_cost(0.5, 0.3);
        if (governor_looks_ahead(governor, 1)) {
            cost.look_ahead[0] = outcome;
            spent++;
        }
        governor_record_token(governor, &cost);
    }
    return spent;
}

static const LookAheadCost paying = {0.001, 20000000, 5000000}, wrong = {0.001, 2000000, 20000000},
                           idle = {0.001, 0, 0};

static void auto_backs_off_while_hints_lose_and_returns_when_they_pay(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO, TOP_K);
    assert_int_equal(tokens_spent_guessing(&governor, paying), TOKENS);
    assert_in_range(tokens_spent_guessing(&governor, wrong), 1, TOKENS / 30);
    assert_in_range(tokens_spent_guessing(&governor, idle), 1, TOKENS / 50);
    assert_in_range(tokens_spent_guessing(&governor, paying), TOKENS * 8 / 10, TOKENS);
}

static void one_stalled_guess_does_not_stop_hints_that_pay(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO, TOP_K);
    tokens_spent_guessing(&governor, paying);
    TokenCost stalled = token_cost(0.5, 0.3);
    stalled.look_ahead[0] = paying;
    stalled.look_ahead[0].guessing_seconds = 1;
    governor_record_token(&governor, &stalled);
    assert_int_equal(tokens_spent_guessing(&governor, paying), TOKENS);
}

static void on_and_off_ignore_the_outcome(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_ON, TOP_K);
    assert_int_equal(tokens_spent_guessing(&governor, wrong), TOKENS);
    governor_init(&governor, PREFETCH_OFF, TOP_K);
    assert_int_equal(tokens_spent_guessing(&governor, paying), 0);
}

static void width_follows_the_precision_on_absent_experts(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO, TOP_K);
    for (uint32_t i = 0; i < 200; i++)
        for (uint32_t rank = 0; rank < TOP_K; rank++) {
            governor_record_guess(&governor, 1, rank, false, i % 10 < (rank < 3 ? 9 : 2));
            governor_record_guess(&governor, 1, rank, true, true);
        }
    for (uint32_t rank = 0; rank < TOP_K; rank++)
        assert_int_equal(governor_reads_guess(&governor, 1, rank), rank < 3);
}

static void width_grows_on_an_idle_disk(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO, TOP_K);
    for (uint32_t i = 0; i < 300; i++)
        governor_record_guess(&governor, 1, 0, false, i % 8 < 3);
    assert_false(governor_reads_guess(&governor, 1, 0));
    TokenCost cost = token_cost(0.1, 0);
    governor_record_token(&governor, &cost);
    assert_true(governor_reads_guess(&governor, 1, 0));
}

static bool looks_further(double busy_share, double late_share) {
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO, TOP_K);
    TokenCost cost = token_cost(busy_share, late_share);
    governor_record_token(&governor, &cost);
    return governor_looks_ahead(&governor, 2);
}

static void depth_grows_only_while_hints_come_late_on_an_idle_disk(void **state) {
    (void)state;
    assert_true(looks_further(0.5, 0.2));
    assert_false(looks_further(0.95, 0.5));
    assert_false(looks_further(0.3, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(auto_backs_off_while_hints_lose_and_returns_when_they_pay),
        cmocka_unit_test(one_stalled_guess_does_not_stop_hints_that_pay),
        cmocka_unit_test(on_and_off_ignore_the_outcome),
        cmocka_unit_test(width_follows_the_precision_on_absent_experts),
        cmocka_unit_test(width_grows_on_an_idle_disk),
        cmocka_unit_test(depth_grows_only_while_hints_come_late_on_an_idle_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
