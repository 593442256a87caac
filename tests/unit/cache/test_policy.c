#include "tests/unit/support.h"

#include <malloc.h>
#include <math.h>

#include "cache/policy/policy.h"
#include "io/base/basics.h"

enum { LAYERS = 4, EXPERTS = 20, KEYS = LAYERS * EXPERTS, LAST = (LAYERS - 1) * EXPERTS };

static Policy *create(PolicyKind kind) {
    Policy *policy;
    assert_ok(
        policy_create(kind, (CacheShape){.layers = LAYERS, .experts = EXPERTS, .top_k = 1}, 1, &policy));
    return policy;
}

/* Every layer chooses the same experts. */
static void feed_chunk(Policy *policy, const uint16_t *experts, uint32_t tokens) {
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        policy_observe(policy, layer, experts, tokens);
}

static void feed(Policy *policy, uint16_t expert, int times) {
    while (times-- > 0)
        feed_chunk(policy, &expert, 1);
}

static uint16_t best_of_last_layer(const Policy *policy) {
    uint16_t best = 0;
    for (int expert = 1; expert < EXPERTS; expert++)
        if (policy_worth(policy, LAST + expert) > policy_worth(policy, LAST + best))
            best = expert;
    return best;
}

static void each_kind_has_its_own_favourite(void **state) {
    (void)state;
    const uint16_t favourites[] = {[POLICY_LFU_PLAIN] = 1, [POLICY_LFU] = 2, [POLICY_LRU] = 3};
    for (PolicyKind kind = 0; kind < COUNT_OF(favourites); kind++) {
        Policy *policy = create(kind);
        feed(policy, 1, 40);
        for (int stray = 10; stray < 20; stray++) {
            feed(policy, 2, 3);
            feed(policy, stray, 1);
        }
        feed(policy, 2, 3);
        feed(policy, 3, 1);
        assert_int_equal(best_of_last_layer(policy), favourites[kind]);
        policy_destroy(policy);
    }
}

/* In a cycle, frequency says nothing and recency says the opposite of the truth. */
static void learns_what_follows_what(void **state) {
    (void)state;
    enum { TOKENS = 5000 }; /* more than the history holds */
    static uint16_t cycle[TOKENS];
    for (int token = 0; token < TOKENS; token++)
        cycle[token] = token % EXPERTS;
    const uint32_t chunks[] = {1, 8, TOKENS};
    for (size_t i = 0; i < COUNT_OF(chunks); i++) {
        Policy *policy = create(POLICY_LFU);
        for (uint32_t first = 0; first < TOKENS; first += chunks[i])
            feed_chunk(policy, cycle + first, chunks[i]);
        for (int token = 0; token < EXPERTS; token++) {
            assert_int_equal(best_of_last_layer(policy), token);
            feed(policy, token, 1);
        }
        policy_destroy(policy);
    }
}

/* Two texts run through cycles of different lengths, and swap their rows of the batch now and then. */
static void follows_each_text_of_a_batch(void **state) {
    (void)state;
    Policy *policy;
    assert_ok(policy_create(POLICY_LFU, (CacheShape){.layers = LAYERS, .experts = EXPERTS, .top_k = 1}, 2,
                            &policy));
    for (uint32_t token = 0; token < 3000; token++) {
        uint16_t chosen[2] = {token % 9, 9 + token % 11};
        for (uint16_t expert = 0; token > 2900 && expert < EXPERTS; expert++)
            assert_int_equal(policy_chance(policy, LAYERS - 1, expert) > 0.5,
                             expert == chosen[0] || expert == chosen[1]);
        uint32_t first = token / 7 % 2;
        policy_set_texts(policy, (TextRows[]){{first, 1}, {1 - first, 1}}, 2);
        feed_chunk(policy, (uint16_t[]){chosen[first], chosen[1 - first]}, 2);
    }
    policy_destroy(policy);
}

static void learns_what_a_near_miss_is_worth(void **state) {
    (void)state;
    for (int truthful = 0; truthful <= 1; truthful++) {
        Policy *policy = create(POLICY_LFU);
        uint64_t seed = 7;
        uint16_t expert = 0;
        double without = 0, with = 0;
        for (int token = 0; token < 3000; token++) {
            uint16_t next = next_random(&seed) % EXPERTS;
            ExpertGuess near = {truthful ? next : next_random(&seed) % EXPERTS, 0.9f};
            for (uint32_t layer = 0; layer < LAYERS; layer++) {
                policy_observe(policy, layer, &expert, 1);
                double before = policy_worth(policy, layer * EXPERTS + near.expert);
                policy_near_misses(policy, layer, &near, 1);
                double after = policy_worth(policy, layer * EXPERTS + near.expert);
                assert_true(token > 0 || after > before);
                without += token >= 1000 ? before : 0;
                with += token >= 1000 ? after : 0;
            }
            expert = next;
        }
        assert_true(truthful ? with > 10 * without : with < 1.4 * without);
        policy_destroy(policy);
    }
}

static void look_ahead_counts_until_the_layer_runs(void **state) {
    (void)state;
    Policy *policy = create(POLICY_LFU);
    feed(policy, 1, 30);
    uint16_t expert = 1;
    policy_observe(policy, 0, &expert, 1);
    const ExpertGuess guesses[] = {{5, 0.8f}, {6, 0.3f}, {7, NAN}};
    policy_look_ahead(policy, 1, guesses, COUNT_OF(guesses));
    assert_true(policy_worth(policy, EXPERTS + 5) > 2 * policy_worth(policy, EXPERTS + 6));
    assert_true(policy_worth(policy, EXPERTS + 6) > 2 * policy_worth(policy, EXPERTS + 7));
    policy_observe(policy, 1, &expert, 1);
    assert_true(policy_worth(policy, EXPERTS + 5) == policy_worth(policy, EXPERTS + 7));
    policy_destroy(policy);
}

static void seed_orders_the_experts_that_have_not_been_used(void **state) {
    (void)state;
    const float usage[KEYS] = {[LAST + 4] = 0.7f, [LAST + 9] = 0.3f};
    for (PolicyKind kind = POLICY_LFU; kind <= POLICY_LFU_PLAIN; kind++) {
        Policy *policy = create(kind);
        policy_seed(policy, usage);
        for (int round = 0; round < 2; round++) {
            assert_true(policy_worth(policy, LAST + 4) > policy_worth(policy, LAST + 9));
            assert_true(policy_worth(policy, LAST + 9) > policy_worth(policy, LAST + 10));
            feed(policy, 1, 20);
        }
        assert_int_equal(best_of_last_layer(policy), 1);
        policy_destroy(policy);
    }
}

static size_t heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void memory_is_as_stated_and_modest(void **state) {
    (void)state;
    assert_true(policy_bytes(POLICY_LFU, (CacheShape){.layers = 48, .experts = 128, .top_k = 8}, 1) <
                10 * MIB);
    assert_true(policy_bytes(POLICY_LFU, (CacheShape){.layers = 61, .experts = 384, .top_k = 8}, 1) <
                40 * MIB);
    CacheShape shape = {.layers = 48, .experts = 512, .top_k = 10};
    size_t stated = policy_bytes(POLICY_LFU, shape, 1), before = heap_in_use();
    assert_true(stated < 48 * MIB);
    Policy *policy;
    assert_ok(policy_create(POLICY_LFU, shape, 1, &policy));
    size_t taken = heap_in_use() - before;
    policy_destroy(policy);
    if (taken == 0) /* a sanitizer has replaced malloc */
        skip();
    assert_in_range(taken, stated, stated + 16 * KIB);
}

static void impossible_shapes_are_refused(void **state) {
    (void)state;
    Policy *policy;
    assert_fails(policy_create(POLICY_LFU, (CacheShape){.layers = 2, .experts = 4, .top_k = 5}, 1, &policy),
                 STATUS_INVALID, "5 of 4");
    assert_fails(policy_create(POLICY_LRU, (CacheShape){.layers = 0, .experts = 4, .top_k = 1}, 1, &policy),
                 STATUS_INVALID, "0 layers");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kind_has_its_own_favourite),
        cmocka_unit_test(learns_what_follows_what),
        cmocka_unit_test(follows_each_text_of_a_batch),
        cmocka_unit_test(learns_what_a_near_miss_is_worth),
        cmocka_unit_test(look_ahead_counts_until_the_layer_runs),
        cmocka_unit_test(seed_orders_the_experts_that_have_not_been_used),
        cmocka_unit_test(memory_is_as_stated_and_modest),
        cmocka_unit_test(impossible_shapes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
