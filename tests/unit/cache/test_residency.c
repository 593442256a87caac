#include "tests/unit/support.h"

#include <math.h>

#include "cache/policy/residency.h"

enum { LAYERS = 5, EXPERTS = 13, TOP_K = 3, KEYS = LAYERS * EXPERTS, GROUPS = 3 };
static const CacheShape SHAPE = {.layers = LAYERS, .experts = EXPERTS, .top_k = TOP_K};
static const uint32_t LAYER_GROUPS[LAYERS] = {0, 1, 0, 2, 1};

/* The plainest thing that could stand for a Residency. */
typedef struct {
    bool held[KEYS], pinned[KEYS];
} ResidencyOracle;

static bool may_evict(const ResidencyOracle *model, int group, ExpertKey key) {
    return model->held[key] && !model->pinned[key] &&
           (group == ANY_GROUP || LAYER_GROUPS[key / EXPERTS] == (uint32_t)group);
}

static void check_against(const ResidencyOracle *model, Residency *residency, const Policy *policy,
                          int group) {
    double least = INFINITY;
    uint32_t count = 0;
    for (ExpertKey key = 0; key < KEYS; key++) {
        assert_int_equal(residency_holds(residency, key), model->held[key]);
        assert_true(policy_worth(policy, key) >= 0);
        count += model->held[key];
        if (may_evict(model, group, key))
            least = fmin(least, policy_worth(policy, key));
    }
    assert_int_equal(residency_count(residency), count);
    ExpertKey victim;
    assert_int_equal(residency_victim(residency, group, &victim), least < INFINITY);
    if (least < INFINITY) {
        assert_true(may_evict(model, group, victim));
        assert_true(policy_worth(policy, victim) == least);
    }
}

/* Also gives chunks, and starts again from layer 0 as a cancelled run does. */
static void observe_at_random(Policy *policy, uint32_t *layer, uint64_t *seed) {
    enum { MOST_TOKENS = 150 };
    uint16_t routes[MOST_TOKENS * TOP_K];
    uint32_t tokens = next_random(seed) % 50 ? 1 : next_random(seed) % MOST_TOKENS + 1;
    for (uint32_t token = 0; token < tokens; token++) {
        uint32_t first = next_random(seed) % EXPERTS, step = next_random(seed) % 4 + 1;
        for (uint32_t rank = 0; rank < TOP_K; rank++)
            routes[token * TOP_K + rank] = (first + rank * step) % EXPERTS;
    }
    *layer = next_random(seed) % 30 ? (*layer + 1) % LAYERS : 0;
    policy_observe(policy, *layer, routes, tokens);
}

static void run_at_random(PolicyKind kind, uint64_t seed) {
    Policy *policy;
    Residency *residency;
    assert_ok(policy_create(kind, SHAPE, 1, &policy));
    assert_ok(residency_create(policy, LAYER_GROUPS, &residency));
    ResidencyOracle model = {0};
    uint32_t layer = LAYERS - 1;
    for (int step = 0; step < 20000; step++) {
        ExpertKey key = next_random(&seed) % KEYS;
        ExpertGuess guess = {key % EXPERTS, (float)(next_random(&seed) % 101) / 100};
        switch (next_random(&seed) % 9) {
        case 0: observe_at_random(policy, &layer, &seed); break;
        case 1: policy_near_misses(policy, layer, &guess, 1); break;
        case 2: policy_look_ahead(policy, (layer + 1) % LAYERS, &guess, 1); break;
        case 3:
        case 4:
            residency_add(residency, key);
            model.held[key] = model.pinned[key] = true;
            break;
        case 5:
            if (next_random(&seed) % 2)
                residency_victim(residency, ANY_GROUP, &key);
            residency_remove(residency, key);
            model.held[key] = false;
            break;
        default:
            model.pinned[key] = next_random(&seed) % 4 == 0;
            residency_pin(residency, key, model.pinned[key]);
        }
        check_against(&model, residency, policy, (int)(next_random(&seed) % (GROUPS + 1)) - 1);
    }
    residency_destroy(residency);
    policy_destroy(policy);
}

static void victim_is_the_cheapest_unpinned_expert_of_the_group(void **state) {
    (void)state;
    for (uint64_t seed = 1; seed <= 2; seed++) {
        run_at_random(POLICY_LFU, seed);
        run_at_random(POLICY_LRU, seed);
        run_at_random(POLICY_LFU_PLAIN, seed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(victim_is_the_cheapest_unpinned_expert_of_the_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
