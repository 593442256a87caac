#include "cache/prefetch/governor.h"
#include "tests/unit/support.h"

enum { TOKENS = 1000 };

/* A tenth of a second, on a disk that gives 1 GB/s. */
static TokenCost token_cost(double busy_share, double late_share) {
    return (TokenCost){.seconds = 0.1,
                       .layers = 10,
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

static const LookAheadCost paying = {10, 0.0001, 20000000, 5000000}, wrong = {10, 0.0001, 2000000, 20000000},
                           idle = {10, 0.0001, 0, 0};

static void auto_backs_off_while_hints_lose_and_returns_when_they_pay(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO);
    assert_int_equal(tokens_spent_guessing(&governor, paying), TOKENS);
    assert_in_range(tokens_spent_guessing(&governor, wrong), 1, TOKENS / 30);
    assert_in_range(tokens_spent_guessing(&governor, idle), 1, TOKENS / 50);
    assert_in_range(tokens_spent_guessing(&governor, paying), TOKENS * 8 / 10, TOKENS);
}

static void a_few_tokens_without_misses_do_not_stop_hints_that_pay(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO);
    tokens_spent_guessing(&governor, paying);
    TokenCost quiet = token_cost(0.5, 0.3);
    quiet.look_ahead[0] = idle;
    for (int token = 0; token < 12; token++)
        governor_record_token(&governor, &quiet);
    assert_int_equal(tokens_spent_guessing(&governor, paying), TOKENS);
}

static void on_and_off_ignore_the_outcome(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_ON);
    assert_int_equal(tokens_spent_guessing(&governor, wrong), TOKENS);
    governor_init(&governor, PREFETCH_OFF);
    assert_int_equal(tokens_spent_guessing(&governor, paying), 0);
}

static void doubtful_guesses_are_read_only_on_an_idle_disk(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO);
    assert_true(governor_reads_guess(&governor, 0.9f));
    assert_false(governor_reads_guess(&governor, 0.5f));
    TokenCost cost = token_cost(0.1, 0);
    governor_record_token(&governor, &cost);
    assert_true(governor_reads_guess(&governor, 0.5f));
    assert_false(governor_reads_guess(&governor, 0.2f));
}

static void the_disk_gets_what_it_can_deliver_before_the_next_layer(void **state) {
    (void)state;
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO);
    assert_int_equal(governor_bytes_in_time(&governor, 0), 0);
    TokenCost cost = token_cost(0.5, 0);
    cost.waiting_seconds = 0.04; /* which leaves 6 ms of arithmetic to a layer */
    governor_record_token(&governor, &cost);
    assert_in_range(governor_bytes_in_time(&governor, 0), 3000000, 6000000);
    assert_in_range(governor_bytes_in_time(&governor, 0.005), 500000, 1000000);
    assert_int_equal(governor_bytes_in_time(&governor, 0.007), 0);
}

static bool looks_further(double busy_share, double late_share) {
    Governor governor;
    governor_init(&governor, PREFETCH_AUTO);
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
        cmocka_unit_test(a_few_tokens_without_misses_do_not_stop_hints_that_pay),
        cmocka_unit_test(on_and_off_ignore_the_outcome),
        cmocka_unit_test(doubtful_guesses_are_read_only_on_an_idle_disk),
        cmocka_unit_test(the_disk_gets_what_it_can_deliver_before_the_next_layer),
        cmocka_unit_test(depth_grows_only_while_hints_come_late_on_an_idle_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
