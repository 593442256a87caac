/* Drives both tiers as the MoE layers do, and checks every byte that a kernel or the CPU would have read.
 * A copy on the compute queue stands for a kernel, and the host never waits between layers. */
#include <stdlib.h>
#include <string.h>

#include "cache/vram/vram_cache.h"
#include "tests/gpu/tiers/simulator.h"
#include "tests/unit/cache/rig.h"

enum { UPLOAD_EXPERTS = 2, SCRIBBLE_BYTES = SCRATCH_SLABS * SLAB_BYTES };

typedef struct {
    Rig rig;
    Gpu *gpu;
    GpuOps ops;
    DeviceMemory *memory;
    Arena *arena;
    VramCache *vram;
    Region host; /* the file as the kernels saw it, then scribbles */
    bool launched[KEYS];
    uint32_t wrong;
} Tiers;

static const GpuOps *real_ops;
static GpuQueue deaf_queue;

static void hold_unless_deaf(Gpu *gpu, GpuQueue queue, GpuMark mark) {
    if (queue != deaf_queue)
        real_ops->hold_until(gpu, queue, mark);
}

static void poll_cache(void *cache) {
    expert_cache_poll(cache);
}

static void tiers_open(Tiers *tiers, CacheOptions options, uint32_t vram_slabs, uint64_t seed) {
    *tiers = (Tiers){.gpu = open_gpu_or_skip()};
    Rig *rig = &tiers->rig;
    Gpu *gpu = tiers->gpu;
    rig_open(rig, options, options.slots == KEYS ? 40 : 3 + seed % 5, seed);
    real_ops = gpu->ops;
    tiers->ops = *real_ops;
    tiers->ops.hold_until = hold_unless_deaf;
    gpu->ops = &tiers->ops;
    ArenaShape shape = {SLAB_BYTES, vram_slabs + SCRATCH_SLABS, SCRATCH_SLABS, 0};
    size_t upload_bytes = vram_cache_upload_bytes(&rig->layout, UPLOAD_EXPERTS);
    assert_ok(gpu->ops->allocate(gpu, upload_bytes + shape.slabs * shape.slab_bytes, &tiers->memory));
    assert_ok(vram_arena_create(gpu, shape, (uint8_t *)tiers->memory + upload_bytes, &tiers->arena));
    assert_ok(region_map(FILE_BYTES + SCRIBBLE_BYTES, &tiers->host));
    assert_ok(gpu->ops->pin(gpu, tiers->host.data, tiers->host.size));
    Region slots = {arena_slab(rig->arena, 0), arena_shape(rig->arena).slabs * shape.slab_bytes};
    assert_ok(gpu->ops->pin(gpu, slots.data, slots.size));
    gpu->device.poll = poll_cache;
    gpu->device.poll_user = rig->cache;
    VramOptions vram = {.gpu = gpu,
                        .slots = KEYS,
                        .policy = options.policy,
                        .exclusive = options.slots < KEYS,
                        .upload_experts = UPLOAD_EXPERTS,
                        .upload_memory = (uint8_t *)tiers->memory,
                        .pinned = slots};
    assert_ok(vram_cache_create(&rig->layout, tiers->arena, rig->cache, vram, &tiers->vram));
}

static void tiers_close(Tiers *tiers) {
    Gpu *gpu = tiers->gpu;
    gpu->ops->unpin(gpu, tiers->host.data);
    gpu->ops->unpin(gpu, arena_slab(tiers->rig.arena, 0));
    gpu->ops->release(gpu, tiers->memory);
    gpu->device.ops->destroy(&gpu->device);
    region_unmap(&tiers->host);
    vram_cache_destroy(tiers->vram);
    arena_destroy(tiers->arena);
    rig_close(&tiers->rig);
}

static void launch(Tiers *tiers, uint32_t layer, const Arrival *arrivals, uint32_t count) {
    for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
        ExpertKey key = layer * EXPERTS + arrival->expert;
        const Extent *extents = tiers->rig.extents[key];
        tiers->launched[key] = true;
        for (uint32_t i = 0; i < EXTENTS; i++)
            tiers->gpu->ops->copy_out(tiers->gpu, GPU_COMPUTE, tiers->host.data + extents[i].offset,
                                      (const DeviceMemory *)arrival->extents[i], extents[i].length);
    }
}

static void check_launched(Tiers *tiers) {
    assert_ok(tiers->gpu->device.ops->wait(&tiers->gpu->device));
    for (ExpertKey key = 0; key < KEYS; key++) {
        const Extent *extents = tiers->rig.extents[key];
        uint8_t *seen = tiers->host.data + extents->offset;
        if (!tiers->launched[key])
            continue;
        tiers->wrong += memcmp(seen, tiers->rig.content + extents->offset, EXTENTS * extents->length) != 0;
        memset(seen, 0, EXTENTS * extents->length);
        tiers->launched[key] = false;
    }
}

/* Returns the experts that it has finished, a bit for each. */
static uint32_t serve(Tiers *tiers, uint32_t layer, Arrival arrival, bool decoding) {
    Rig *rig = &tiers->rig;
    if (!arrival.whole)
        return 0;
    if (!decoding || next_random(&rig->random) % 3 == 0) {
        launch(tiers, layer, &arrival, vram_cache_upload(tiers->vram, &arrival, 1, decoding));
    } else {
        vram_cache_promote(tiers->vram, &arrival, decoding);
        if (deaf_queue == GPU_QUEUE_COUNT)
            check_arrival(rig, layer, &arrival);
    }
    expert_cache_release(rig->cache, arrival.expert);
    return 1u << arrival.expert;
}

static void run_layer(Tiers *tiers, uint32_t layer, uint32_t tokens) {
    Rig *rig = &tiers->rig;
    uint32_t wanted = 0, done = 0;
    for (uint32_t i = 0; i < tokens * TOP_K; i++)
        wanted |= 1u << rig->routes[layer][i];
    rig->uses += (uint64_t)__builtin_popcount(wanted);
    expert_cache_begin_layer(rig->cache, layer, (Routing){.routes = rig->routes[layer], .tokens = tokens});
    guess(rig, layer);
    Arrival arrivals[MAX_ARRIVALS];
    uint32_t count = vram_cache_take_hits(tiers->vram, arrivals, MAX_ARRIVALS);
    launch(tiers, layer, arrivals, count);
    for (uint32_t i = 0; i < count; i++)
        done += 1u << arrivals[i].expert;
    assert_int_equal(vram_cache_has_all(tiers->vram), done == wanted);
    do {
        assert_ok(expert_cache_take(rig->cache, arrivals, &count));
        for (uint32_t i = 0; i < count; i++)
            done += serve(tiers, layer, arrivals[i], tokens == 1);
    } while (count > 0);
    assert_int_equal(done, wanted);
}

static void run_pass(Tiers *tiers, uint32_t tokens, uint32_t span, uint32_t layers) {
    draw_routes(&tiers->rig, tokens, span);
    expert_cache_begin_pass(tiers->rig.cache, tokens > 1 ? PASS_PREFILL : PASS_DECODE,
                            &(TextRows){.rows = tokens}, 1);
    for (uint32_t layer = 0; layer < layers; layer++)
        run_layer(tiers, layer, tokens);
    expert_cache_end_pass(tiers->rig.cache);
    check_launched(tiers);
}

static void press_on_vram(Tiers *tiers) {
    size_t bytes = next_random(&tiers->rig.random) % SCRIBBLE_BYTES;
    tiers->gpu->ops->copy_in(tiers->gpu, GPU_COMPUTE,
                             (DeviceMemory *)arena_resize_scratch(tiers->arena, bytes),
                             tiers->host.data + FILE_BYTES, bytes);
}

/* Returns how many experts the kernels saw wrongly, and adds to `total`. */
static uint32_t run_under_pressure(uint64_t seed, VramCounters *total) {
    static const uint32_t slots[] = {TOP_K, TOP_K + 1, 9, 30, KEYS}, vram_slabs[] = {0, 2, 6, 12};
    Tiers tiers;
    PageSupply pages = {0};
    tiers_open(
        &tiers,
        (CacheOptions){slots[seed % 5], seed % 3 ? POLICY_LFU : POLICY_LRU, (PrefetchMode)(seed % 7 % 3), 1},
        vram_slabs[seed % 4], seed);
    for (int pass = 0; pass < 30; pass++) {
        uint32_t random = next_random(&tiers.rig.random);
        press_on_arena(&tiers.rig, &pages);
        if (pass % 3 == 0)
            press_on_vram(&tiers);
        run_pass(&tiers, pass % 6 == 0 ? 1 + random % MAX_TOKENS : 1, pass % 10 < 5 ? EXPERTS : 5,
                 pass % 7 == 3 ? random % LAYERS : LAYERS);
    }
    const CacheCounters *ram = expert_cache_counters(tiers.rig.cache);
    const VramCounters *vram = vram_cache_counters(tiers.vram);
    assert_int_equal(ram->hits + ram->prefetched + ram->misses, tiers.rig.uses);
    assert_int_equal(ram->upper_hits + vram->uploads + vram->cpu_uses, tiers.rig.uses);
    total->promotions += vram->promotions;
    total->demotions += vram->demotions;
    tiers_close(&tiers);
    return tiers.wrong;
}

static void every_expert_is_read_intact_under_any_pressure(void **state) {
    (void)state;
    VramCounters total = {0};
    for (uint64_t seed = 0; seed < 20; seed++)
        assert_int_equal(run_under_pressure(seed, &total), 0);
    assert_true(total.promotions > 500 && total.demotions > 100);
}

/* So the test above would notice if either kind of wait were left out. Each shows in one of the simulator's
 * orders, so this sets the order itself, and runs last. */
static void without_either_queues_waits_kernels_read_the_wrong_bytes(void **state) {
    (void)state;
    need_simulator();
    for (deaf_queue = 0; deaf_queue < GPU_QUEUE_COUNT; deaf_queue++) {
        uint32_t wrong = 0;
        for (uint64_t seed = 0; seed < 8 && wrong == 0; seed++) {
            setenv("CUDA_SIM_ORDER", seed % 2 ? "1" : "0", 1);
            wrong = run_under_pressure(seed / 2, &(VramCounters){0});
        }
        assert_true(wrong > 0);
    }
}

static uint32_t experts_held(const Tiers *tiers, uint32_t *in_both) {
    uint32_t held = *in_both = 0;
    for (ExpertKey key = 0; key < KEYS; key++) {
        bool above = vram_cache_holds(tiers->vram, key), below = expert_cache_holds(tiers->rig.cache, key);
        held += above || below;
        *in_both += above && below;
    }
    return held;
}

static void the_capacities_of_the_tiers_add(void **state) {
    (void)state;
    enum { RAM_SLOTS = 12, SPAN = 5 }; /* 30 experts in use, which neither tier holds alone */
    Tiers tiers;
    tiers_open(&tiers, (CacheOptions){RAM_SLOTS + 6, POLICY_LFU, PREFETCH_OFF, 1}, 4, 4);
    uint64_t misses = 0;
    for (int pass = 0; pass < 120; pass++) {
        misses = pass == 100 ? expert_cache_counters(tiers.rig.cache)->misses : misses;
        run_pass(&tiers, 1, SPAN, LAYERS);
    }
    uint32_t in_both;
    assert_int_equal(experts_held(&tiers, &in_both), SPAN * LAYERS);
    assert_int_equal(in_both, 0);
    assert_int_equal(expert_cache_counters(tiers.rig.cache)->misses, misses);
    assert_int_equal(tiers.wrong, 0);
    tiers_close(&tiers);
}

static void filling_leaves_out_the_layers_on_the_cpu(void **state) {
    (void)state;
    Tiers tiers;
    tiers_open(&tiers, (CacheOptions){9, POLICY_LFU, PREFETCH_OFF, 1}, 40, 4);
    assert_ok(vram_cache_fill(tiers.vram, (bool[LAYERS]){false, true, true, true, true, true}, NULL));
    uint32_t in_both;
    assert_true(experts_held(&tiers, &in_both) > 40);
    for (ExpertKey key = 0; key < EXPERTS; key++)
        assert_false(vram_cache_holds(tiers.vram, key));
    run_pass(&tiers, MAX_TOKENS, EXPERTS, LAYERS);
    assert_true(expert_cache_counters(tiers.rig.cache)->upper_hits > 30);
    assert_int_equal(tiers.wrong, 0);
    tiers_close(&tiers);
}

static uint32_t uploads_of_eight(double cpu_rate, double link_rate, uint64_t backlog) {
    WorkShare share = {1 / cpu_rate, 1 / link_rate, .link_bytes = backlog};
    uint32_t uploads = 0;
    for (int expert = 0; expert < 8; expert++)
        uploads += share_assign(&share, MIB, 1);
    return uploads;
}

static void the_cpus_share_follows_the_rates(void **state) {
    (void)state;
    assert_int_equal(uploads_of_eight(30e9, 10e9, 0), 2);
    assert_int_equal(uploads_of_eight(10e9, 30e9, 0), 6);
    assert_int_equal(uploads_of_eight(30e9, 10e9, 3 * MIB), 0);
    WorkShare unmeasured = {.cpu_seconds_per_work = 1};
    assert_false(share_assign(&unmeasured, MIB, 1));
    assert_true(share_cpu_rate(&unmeasured, 0.5 * MIB) < 1);
    assert_true(share_cpu_rate(&(WorkShare){.cpu_seconds_per_work = 1}, 0) < 1);
}

static int hear_every_wait(void **state) {
    (void)state;
    deaf_queue = GPU_QUEUE_COUNT;
    return 0;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(every_expert_is_read_intact_under_any_pressure, hear_every_wait),
        cmocka_unit_test_setup(the_capacities_of_the_tiers_add, hear_every_wait),
        cmocka_unit_test_setup(filling_leaves_out_the_layers_on_the_cpu, hear_every_wait),
        cmocka_unit_test(the_cpus_share_follows_the_rates),
        cmocka_unit_test(without_either_queues_waits_kernels_read_the_wrong_bytes),
    };
    return run_named_tests(tests, COUNT_OF(tests), argc, argv);
}
