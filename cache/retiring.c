/* Gives slabs back to the system, and takes them again. They go from the arena's end, since what a GPU has
 * pinned is its start. The experts that are lost are the coldest, wherever they lay. */
#include "cache/expert_cache_state.h"

/* Lowers `wanted` until the slabs that remain can hold one token's experts. */
static uint32_t limit_to_spare(const ExpertCache *cache, uint32_t wanted) {
    uint32_t least =
        layout_slabs_for_slots(cache->layout, arena_shape(cache->arena).slab_bytes, cache->shape.top_k);
    return min_u64(wanted, subtract(arena_slabs_for_slots(cache->arena), least));
}

uint32_t expert_cache_first_to_retire(const ExpertCache *cache, uint32_t wanted) {
    uint32_t slab = arena_shape(cache->arena).slabs;
    uint64_t missing = subtract(limit_to_spare(cache, wanted), arena_retired_slabs(cache->arena));
    while (missing > 0) {
        slab--;
        if (arena_can_retire(cache->arena, slab))
            missing--;
    }
    return slab;
}

void expert_cache_set_retired(ExpertCache *cache, uint32_t wanted, uint32_t first_allowed) {
    Arena *arena = cache->arena;
    if (cache->calling_upper)
        return;
    uint32_t goal = limit_to_spare(cache, wanted);
    if (arena_retired_slabs(arena) > goal)
        arena_restore(arena, arena_retired_slabs(arena) - goal);
    for (uint32_t slab = arena_shape(arena).slabs;
         slab > first_allowed && arena_retired_slabs(arena) < goal;) {
        slab--;
        if (arena_can_retire(arena, slab) && !slots_has_pins(cache->slots, slab))
            arena_retire(arena, slab);
    }
}
