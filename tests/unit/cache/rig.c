#include "tests/unit/cache/rig.h"

#include <stdlib.h>
#include <string.h>

static const uint32_t extent_bytes[LAYERS] = {24000, 24000, 5000, 15000, 5000, 24000};

void rig_open(Rig *rig, CacheOptions options, uint32_t slot_slabs, uint64_t seed) {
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
    assert_ok(layout_init(&rig->layout, (CacheShape){.layers = LAYERS, .experts = EXPERTS, .top_k = TOP_K},
                          rig->layers));
    assert_int_equal(rig->layout.class_count, 3);
    ArenaShape shape = {SLAB_BYTES, slot_slabs + SCRATCH_SLABS + STATE_SLABS, SCRATCH_SLABS, STATE_SLABS};
    assert_ok(arena_create(shape, &rig->arena));
    assert_ok(
        read_queue_create((ReadQueueOptions){seed % 2 ? READ_THREADS : READ_AUTO, 4, 8192}, &rig->queue));
    assert_ok(expert_cache_create(&rig->layout, rig->arena, rig->queue, options, &rig->cache));
}

void rig_close(Rig *rig) {
    expert_cache_destroy(rig->cache);
    read_queue_destroy(rig->queue);
    arena_destroy(rig->arena);
    layout_release(&rig->layout);
    file_close(rig->file);
    free(rig->content);
}

void draw_routes(Rig *rig, uint32_t tokens, uint32_t span) {
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        for (uint32_t token = 0; token < tokens; token++) {
            uint32_t first = next_random(&rig->random);
            for (uint32_t rank = 0; rank < TOP_K; rank++)
                rig->routes[layer][token * TOP_K + rank] = (uint16_t)((first % span + rank) % span);
        }
}

void guess(Rig *rig, uint32_t layer) {
    for (uint32_t distance = 1; distance <= MAX_LOOK_AHEAD; distance++) {
        if (!expert_cache_wants_guesses(rig->cache, layer + distance, distance))
            continue;
        uint16_t guesses[TOP_K];
        uint32_t shift = next_random(&rig->random) % TOP_K;
        for (uint32_t rank = 0; rank < TOP_K; rank++)
            guesses[rank] = (uint16_t)((rig->routes[layer + distance][0] + shift + rank) % EXPERTS);
        expert_cache_guess(rig->cache, distance, guesses, NULL, TOP_K, 1e-9);
    }
}

void check_arrival(const Rig *rig, uint32_t layer, const Arrival *arrival) {
    const Extent *extents = rig->extents[layer * EXPERTS + arrival->expert];
    for (uint32_t i = 0; i < (arrival->whole ? EXTENTS : 2); i++)
        assert_int_equal(memcmp(arrival->extents[i], rig->content + extents[i].offset, extents[i].length), 0);
}

void press_on_arena(Rig *rig, PageSupply *pages) {
    size_t bytes = next_random(&rig->random) % (SCRATCH_SLABS * SLAB_BYTES);
    memset(arena_resize_scratch(rig->arena, bytes), 0xEE, bytes);
    void *page = arena_take_page(rig->arena, pages, SLAB_BYTES / 2);
    if (page)
        memset(page, 0xEE, SLAB_BYTES / 2);
    else
        arena_release_pages(rig->arena, pages);
}
