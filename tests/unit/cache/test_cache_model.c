/* The whole expert cache, under random routing, against a plain list of what was used when. */
#include "tests/unit/cache/rig.h"

typedef struct {
    bool held[KEYS];
    uint64_t used[KEYS], now, hits, misses;
} CacheOracle;

static void serve_layer(Rig *rig, uint32_t layer) {
    expert_cache_begin_layer(rig->cache, layer, (Routing){.routes = rig->routes[layer], .tokens = 1});
    expert_cache_poll(rig->cache);
    for (uint32_t count = 1; count > 0;) {
        Arrival arrivals[MAX_ARRIVALS];
        assert_ok(expert_cache_take(rig->cache, arrivals, &count));
        for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
            check_arrival(rig, layer, arrival);
            if (arrival->whole)
                expert_cache_release(rig->cache, arrival->expert);
        }
    }
}

static void use_experts(CacheOracle *model, const uint16_t *routes, uint32_t layer) {
    model->now++;
    for (uint32_t rank = 0; rank < TOP_K; rank++) {
        ExpertKey key = layer * EXPERTS + routes[rank];
        ++*(model->held[key] ? &model->hits : &model->misses);
        model->held[key] = true;
        model->used[key] = model->now;
    }
}

/* The cache may break ties as it likes, so the model checks its evictions and then follows them. */
static void follow_evictions(CacheOracle *model, const Rig *rig, CacheOptions options) {
    uint64_t newest_evicted = 0, oldest_kept = UINT64_MAX, wanted = 0, kept = 0;
    for (ExpertKey key = 0; key < KEYS; key++) {
        bool holds = expert_cache_holds(rig->cache, key);
        assert_true(model->held[key] || !holds);
        wanted += model->held[key];
        kept += holds;
        if (holds)
            oldest_kept = min_u64(oldest_kept, model->used[key]);
        else if (model->held[key])
            newest_evicted = max_u64(newest_evicted, model->used[key]);
        model->held[key] = holds;
    }
    assert_int_equal(kept, min_u64(wanted, options.slots));
    assert_true(newest_evicted < model->now);
    assert_true(options.policy != POLICY_LRU || newest_evicted <= oldest_kept);
}

static void it_holds_and_counts_what_the_model_does(void **state) {
    (void)state;
    static const uint32_t slots[] = {TOP_K, 7, 19, 40, KEYS};
    for (uint64_t seed = 0; seed < 10; seed++) {
        Rig rig;
        CacheOracle model = {0};
        CacheOptions options = {slots[seed / 2], seed % 2 ? POLICY_LFU : POLICY_LRU, PREFETCH_OFF, 1};
        rig_open(&rig, options, 40, seed);
        for (int token = 0; token < 60; token++) {
            draw_routes(&rig, 1, token % 20 < 10 ? EXPERTS : TOP_K + 2);
            expert_cache_begin_pass(rig.cache, PASS_DECODE, &(TextRows){.rows = 1}, 1);
            for (uint32_t layer = 0; layer < LAYERS; layer++) {
                serve_layer(&rig, layer);
                use_experts(&model, rig.routes[layer], layer);
                follow_evictions(&model, &rig, options);
            }
            expert_cache_end_pass(rig.cache);
        }
        assert_int_equal(expert_cache_counters(rig.cache)->hits, model.hits);
        assert_int_equal(expert_cache_counters(rig.cache)->misses, model.misses);
        rig_close(&rig);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(it_holds_and_counts_what_the_model_does)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
