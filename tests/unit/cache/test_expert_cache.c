/* Drives the cache as the MoE layers do, over a file of three size classes, and checks every byte. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/unit/cache/rig.h"

/* Stops with STATUS_CANCELLED after `*patience` takes. */
static Status run_layer(Rig *rig, uint32_t layer, uint32_t tokens, uint32_t *patience) {
    uint32_t wanted = 0, begun = 0;
    for (uint32_t i = 0; i < tokens * TOP_K; i++)
        wanted |= 1u << rig->routes[layer][i];
    rig->uses += (uint64_t)__builtin_popcount(wanted);
    expert_cache_begin_layer(rig->cache, layer, (Routing){.routes = rig->routes[layer], .tokens = tokens});
    guess(rig, layer);
    for (uint32_t count = 1; count > 0;) {
        Arrival arrivals[MAX_ARRIVALS];
        TRY(expert_cache_take(rig->cache, arrivals, &count));
        if ((*patience)-- == 0)
            return STATUS_CANCELLED;
        expert_cache_poll(rig->cache);
        if (rig->memory_is_short)
            expert_cache_set_retired(rig->cache, next_random(&rig->random) % 45, 0);
        for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
            uint32_t bit = 1u << arrival->expert;
            assert_true((wanted & bit) && arrival->first == !(begun & bit));
            check_arrival(rig, layer, arrival);
            begun |= bit;
            if (arrival->whole) {
                wanted &= ~bit;
                expert_cache_release(rig->cache, arrival->expert);
            }
        }
    }
    assert_int_equal(wanted, 0);
    return STATUS_OK;
}

static Status run_pass(Rig *rig, uint32_t tokens, uint32_t patience) {
    Status status = STATUS_OK;
    expert_cache_begin_pass(rig->cache, tokens > 1 ? PASS_PREFILL : PASS_DECODE, &(TextRows){.rows = tokens},
                            1);
    if (next_random(&rig->random) % 2) {
        guess(rig, UINT32_MAX);
        expert_cache_poll(rig->cache);
    }
    for (uint32_t layer = 0; layer < LAYERS && status == STATUS_OK; layer++)
        status = run_layer(rig, layer, tokens, &patience);
    expert_cache_end_pass(rig->cache);
    return status;
}

static void every_expert_arrives_intact_under_any_pressure(void **state) {
    (void)state;
    static const uint32_t slots[] = {TOP_K, TOP_K + 1, 9, 30, KEYS}, slabs[] = {2, 3, 7, 40};
    for (uint64_t seed = 0; seed < 40; seed++) {
        Rig rig;
        PageSupply pages = {0};
        rig_open(&rig,
                 (CacheOptions){slots[seed % 5], seed % 3 ? POLICY_LFU : POLICY_LRU,
                                (PrefetchMode)(seed % 20 / 7), 1},
                 slabs[seed % 4], seed);
        for (int pass = 0; pass < 40; pass++) {
            uint32_t tokens = pass % 5 == 0 ? 1 + next_random(&rig.random) % MAX_TOKENS : 1;
            press_on_arena(&rig, &pages);
            rig.memory_is_short = seed >= 20;
            if (rig.memory_is_short)
                expert_cache_set_retired(rig.cache, UINT32_MAX, 0);
            draw_routes(&rig, tokens, EXPERTS);
            Status status =
                run_pass(&rig, tokens, pass % 7 == 3 ? next_random(&rig.random) % 12 : UINT32_MAX);
            assert_true(status == STATUS_OK || status == STATUS_CANCELLED);
        }
        const CacheCounters *counters = expert_cache_counters(rig.cache);
        assert_int_equal(counters->hits + counters->prefetched + counters->misses, rig.uses);
        rig_close(&rig);
    }
}

static uint64_t misses_of_pass(Rig *rig, uint32_t tokens) {
    uint64_t before = expert_cache_counters(rig->cache)->misses;
    assert_ok(run_pass(rig, tokens, UINT32_MAX));
    return expert_cache_counters(rig->cache)->misses - before;
}

static void taking_slabs_back_evicts_only_the_coldest(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_OFF, 1}, 12, 0);
    for (int pass = 0; pass < 60; pass++) {
        draw_routes(&rig, 1, pass < 30 ? EXPERTS : TOP_K);
        misses_of_pass(&rig, 1);
    }
    PageSupply pages = {0};
    arena_resize_scratch(rig.arena, (size_t)SCRATCH_SLABS * SLAB_BYTES);
    while (arena_take_page(rig.arena, &pages, SLAB_BYTES))
        continue;
    assert_int_equal(pages.slabs, STATE_SLABS);
    assert_int_equal(misses_of_pass(&rig, 1), 0);
    rig_close(&rig);
}

static void retiring_slabs_evicts_only_the_coldest(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_OFF, 1}, 12, 0);
    for (int pass = 0; pass < 60; pass++) {
        draw_routes(&rig, 1, pass < 30 ? EXPERTS : TOP_K);
        misses_of_pass(&rig, 1);
    }
    expert_cache_set_retired(rig.cache, 6, 0);
    assert_int_equal(arena_retired_slabs(rig.arena), 6);
    assert_int_equal(misses_of_pass(&rig, 1), 0);
    expert_cache_set_retired(rig.cache, 0, 0);
    assert_int_equal(arena_retired_slabs(rig.arena), 0);
    rig_close(&rig);
}

static void a_chunk_reads_each_expert_once_with_the_fewest_slots(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig, (CacheOptions){TOP_K, POLICY_LFU, PREFETCH_OFF, 1}, 2, 0);
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        for (uint32_t i = 0; i < MAX_TOKENS * TOP_K; i++)
            rig.routes[layer][i] = i % EXPERTS;
    assert_int_equal(misses_of_pass(&rig, MAX_TOKENS), KEYS);
    assert_int_equal(expert_cache_counters(rig.cache)->bytes_read, rig.layout.total_bytes);
    rig_close(&rig);
}

static void a_filled_cache_that_holds_everything_never_misses(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_AUTO, 1}, 40, 0);
    assert_ok(expert_cache_fill(rig.cache, true, NULL));
    draw_routes(&rig, MAX_TOKENS, EXPERTS);
    assert_int_equal(misses_of_pass(&rig, MAX_TOKENS), 0);
    assert_int_equal(expert_cache_counters(rig.cache)->hits, rig.uses);
    rig_close(&rig);
}

static void a_failed_read_leaves_no_slot_valid(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_ON, 1}, 40, 0);
    draw_routes(&rig, MAX_TOKENS, EXPERTS);
    struct stat before;
    assert_int_equal(stat(rig.path, &before), 0);
    assert_int_equal(truncate(rig.path, (off_t)rig.extents[3 * EXPERTS][1].offset), 0);
    assert_fails(run_pass(&rig, MAX_TOKENS, UINT32_MAX), STATUS_DAMAGED, "of MoE layer");
    FILE *stream = fopen(rig.path, "r+b");
    assert_int_equal(fwrite(rig.content, FILE_BYTES, 1, stream), 1);
    assert_int_equal(fclose(stream), 0);
    assert_int_equal(utimensat(AT_FDCWD, rig.path, (struct timespec[]){before.st_atim, before.st_mtim}, 0),
                     0);
    assert_ok(run_pass(&rig, MAX_TOKENS, UINT32_MAX));
    rig_close(&rig);
}

/* Returns how many of the first layer's misses count as guessed, when two tokens' worth of experts are named.
 */
static uint64_t guessed_misses(PassKind kind, uint32_t tokens) {
    static const uint16_t named[2 * TOP_K] = {0, 1, 2, 3, 4, 5}, chosen[2 * TOP_K] = {2, 3, 4, 5, 0, 1};
    Rig rig;
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_ON, 1}, 40, 0);
    draw_routes(&rig, tokens, EXPERTS);
    memcpy(rig.routes[0], chosen, sizeof chosen);
    expert_cache_begin_pass(rig.cache, kind, &(TextRows){.rows = tokens}, 1);
    expert_cache_guess(rig.cache, 1, named, NULL, COUNT_OF(named), 1e-9);
    assert_ok(run_layer(&rig, 0, tokens, &(uint32_t){UINT32_MAX}));
    expert_cache_end_pass(rig.cache);
    uint64_t count = expert_cache_counters(rig.cache)->guessed_misses;
    rig_close(&rig);
    return count;
}

static void only_a_lone_token_has_runners_up_among_its_guesses(void **state) {
    (void)state;
    /* The lone token chooses 2, 3 and 4, of which only 2 is among the first TOP_K named. */
    assert_int_equal(guessed_misses(PASS_DECODE, 1), 1);
    assert_int_equal(guessed_misses(PASS_VERIFY, 2), 2 * TOP_K);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_expert_arrives_intact_under_any_pressure),
        cmocka_unit_test(taking_slabs_back_evicts_only_the_coldest),
        cmocka_unit_test(retiring_slabs_evicts_only_the_coldest),
        cmocka_unit_test(a_chunk_reads_each_expert_once_with_the_fewest_slots),
        cmocka_unit_test(a_filled_cache_that_holds_everything_never_misses),
        cmocka_unit_test(a_failed_read_leaves_no_slot_valid),
        cmocka_unit_test(only_a_lone_token_has_runners_up_among_its_guesses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
