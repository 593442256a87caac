/* Drives the cache as the MoE layers do, over a file of three size classes, and checks every byte. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cache/expert_cache.h"
#include "tests/unit/support.h"

enum { LAYERS = 6, EXPERTS = 12, TOP_K = 3, EXTENTS = 3, KEYS = LAYERS * EXPERTS, MAX_TOKENS = 16 };
enum { SLAB_BYTES = 192 << 10, SCRATCH_SLABS = 3, STATE_SLABS = 3, FILE_BYTES = 4 << 20 };

static const uint32_t extent_bytes[LAYERS] = {24000, 24000, 5000, 15000, 5000, 24000};

typedef struct {
    const char *path;
    uint8_t *content;
    File *file;
    Extent extents[KEYS][EXTENTS];
    LayerExperts layers[LAYERS];
    ExpertLayout layout;
    Arena *arena;
    ReadQueue *queue;
    ExpertCache *cache;
    uint64_t random, uses;
    uint16_t routes[LAYERS][MAX_TOKENS * TOP_K];
} Rig;

static void rig_open(Rig *rig, CacheOptions options, uint32_t slot_slabs, uint64_t seed) {
    *rig = (Rig){.content = malloc(FILE_BYTES), .random = seed};
    for (size_t i = 0; i < FILE_BYTES; i += 4)
        *(uint32_t *)(rig->content + i) = next_random(&rig->random);
    rig->path = scratch_file("experts", rig->content, FILE_BYTES);
    assert_ok(file_open(rig->path, &rig->file));
    file_enable_direct(rig->file);
    uint64_t offset = 37;
    for (uint32_t key = 0; key < KEYS; key++) {
        for (uint32_t i = 0; i < EXTENTS; offset += rig->extents[key][i++].length)
            rig->extents[key][i] = (Extent){rig->file, offset, extent_bytes[key / EXPERTS]};
        rig->layers[key / EXPERTS] = (LayerExperts){rig->extents[key - key % EXPERTS], EXTENTS, 2};
    }
    assert_ok(layout_init(&rig->layout, (CacheShape){LAYERS, EXPERTS, TOP_K}, rig->layers));
    assert_int_equal(rig->layout.class_count, 3);
    ArenaShape shape = {SLAB_BYTES, slot_slabs + SCRATCH_SLABS + STATE_SLABS, SCRATCH_SLABS, STATE_SLABS};
    assert_ok(arena_create(shape, &rig->arena));
    assert_ok(
        read_queue_create((ReadQueueOptions){seed % 2 ? READ_THREADS : READ_AUTO, 4, 8192}, &rig->queue));
    assert_ok(expert_cache_create(&rig->layout, rig->arena, rig->queue, options, &rig->cache));
}

static void rig_close(Rig *rig) {
    expert_cache_destroy(rig->cache);
    read_queue_destroy(rig->queue);
    arena_destroy(rig->arena);
    layout_release(&rig->layout);
    file_close(rig->file);
    free(rig->content);
}

/* Each token chooses neighbours, from the first `span` experts. */
static void draw_routes(Rig *rig, uint32_t tokens, uint32_t span) {
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        for (uint32_t token = 0; token < tokens; token++) {
            uint32_t first = next_random(&rig->random);
            for (uint32_t rank = 0; rank < TOP_K; rank++)
                rig->routes[layer][token * TOP_K + rank] = (uint16_t)((first % span + rank) % span);
        }
}

/* About half of the guesses are right. */
static void guess(Rig *rig, uint32_t layer) {
    for (uint32_t distance = 1; distance <= MAX_LOOK_AHEAD; distance++) {
        if (!expert_cache_wants_guesses(rig->cache, distance))
            continue;
        uint16_t guesses[TOP_K];
        uint32_t shift = next_random(&rig->random) % TOP_K;
        for (uint32_t rank = 0; rank < TOP_K; rank++)
            guesses[rank] = (uint16_t)((rig->routes[layer + distance][0] + shift + rank) % EXPERTS);
        expert_cache_guess(rig->cache, distance, guesses, TOP_K, 1e-9);
    }
}

static void check_arrival(const Rig *rig, uint32_t layer, const Arrival *arrival) {
    const Extent *extents = rig->extents[layer * EXPERTS + arrival->expert];
    for (uint32_t i = 0; i < (arrival->whole ? EXTENTS : 2); i++)
        assert_int_equal(memcmp(arrival->extents[i], rig->content + extents[i].offset, extents[i].length), 0);
}

/* Stops with STATUS_CANCELLED after `*patience` takes. */
static Status run_layer(Rig *rig, uint32_t layer, uint32_t tokens, uint32_t *patience) {
    uint32_t wanted = 0, begun = 0;
    for (uint32_t i = 0; i < tokens * TOP_K; i++)
        wanted |= 1u << rig->routes[layer][i];
    rig->uses += (uint64_t)__builtin_popcount(wanted);
    expert_cache_begin(rig->cache, layer, (Routing){.routes = rig->routes[layer], .tokens = tokens});
    guess(rig, layer);
    for (uint32_t count = 1; count > 0;) {
        Arrival arrivals[MAX_ARRIVALS];
        TRY(expert_cache_take(rig->cache, arrivals, &count));
        if ((*patience)-- == 0)
            return STATUS_CANCELLED;
        expert_cache_poll(rig->cache);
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
    for (uint32_t layer = 0; layer < LAYERS && status == STATUS_OK; layer++)
        status = run_layer(rig, layer, tokens, &patience);
    expert_cache_settle(rig->cache);
    return status;
}

/* Scribbles over all that it takes, so that a slot which was left there shows. */
static void press_on_arena(Rig *rig, PageSupply *pages) {
    size_t bytes = next_random(&rig->random) % (SCRATCH_SLABS * SLAB_BYTES);
    memset(arena_resize_scratch(rig->arena, bytes), 0xEE, bytes);
    void *page = arena_take_page(rig->arena, pages, SLAB_BYTES / 2);
    if (page)
        memset(page, 0xEE, SLAB_BYTES / 2);
    else
        arena_release_pages(rig->arena, pages);
}

static void every_expert_arrives_intact_under_any_pressure(void **state) {
    (void)state;
    static const uint32_t slots[] = {TOP_K, TOP_K + 1, 9, 30, KEYS}, slabs[] = {2, 3, 7, 40};
    for (uint64_t seed = 0; seed < 20; seed++) {
        Rig rig;
        PageSupply pages = {0};
        rig_open(
            &rig,
            (CacheOptions){slots[seed % 5], seed % 3 ? POLICY_LFU : POLICY_LRU, (PrefetchMode)(seed / 7)},
            slabs[seed % 4], seed);
        for (int pass = 0; pass < 40; pass++) {
            uint32_t tokens = pass % 5 == 0 ? 1 + next_random(&rig.random) % MAX_TOKENS : 1;
            press_on_arena(&rig, &pages);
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
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_OFF}, 12, 0);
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

static void a_chunk_reads_each_expert_once_with_the_fewest_slots(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig, (CacheOptions){TOP_K, POLICY_LFU, PREFETCH_OFF}, 2, 0);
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
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_AUTO}, 40, 0);
    assert_ok(expert_cache_fill(rig.cache, true, NULL));
    draw_routes(&rig, MAX_TOKENS, EXPERTS);
    assert_int_equal(misses_of_pass(&rig, MAX_TOKENS), 0);
    assert_int_equal(expert_cache_counters(rig.cache)->hits, rig.uses);
    rig_close(&rig);
}

static void a_failed_read_leaves_no_slot_valid(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig, (CacheOptions){KEYS, POLICY_LFU, PREFETCH_ON}, 40, 0);
    draw_routes(&rig, MAX_TOKENS, EXPERTS);
    assert_int_equal(truncate(rig.path, (off_t)rig.extents[3 * EXPERTS][1].offset), 0);
    assert_fails(run_pass(&rig, MAX_TOKENS, UINT32_MAX), STATUS_DAMAGED, "layer 3");
    FILE *stream = fopen(rig.path, "r+b");
    assert_int_equal(fwrite(rig.content, FILE_BYTES, 1, stream), 1);
    assert_int_equal(fclose(stream), 0);
    assert_ok(run_pass(&rig, MAX_TOKENS, UINT32_MAX));
    rig_close(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_expert_arrives_intact_under_any_pressure),
        cmocka_unit_test(taking_slabs_back_evicts_only_the_coldest),
        cmocka_unit_test(a_chunk_reads_each_expert_once_with_the_fewest_slots),
        cmocka_unit_test(a_filled_cache_that_holds_everything_never_misses),
        cmocka_unit_test(a_failed_read_leaves_no_slot_valid),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
