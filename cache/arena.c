#include "cache/arena.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"

typedef enum { SLAB_FREE, SLAB_LENT, SLAB_HELD, SLAB_RETIRED } SlabUse;

struct Arena {
    ArenaShape shape;
    Region region;
    ForeignMemory foreign; /* zeroed if the region is the arena's own */
    uint8_t *uses;         /* a SlabUse for each slab */
    uint32_t *older;       /* for each slab of a page supply, the one that it took before */
    uint32_t free_slabs, scratch_slabs, state_slabs, retired_slabs;
    void (*reclaim)(void *borrower, uint32_t slab);
    void *borrower;
};

Status arena_create_in(ArenaShape shape, ForeignMemory memory, Arena **out) {
    assert(shape.scratch_slabs + shape.state_slabs <= shape.slabs);
    Arena *arena = calloc(1, sizeof *arena);
    if (!arena)
        return FAIL_NO_MEMORY();
    arena->shape = shape;
    arena->free_slabs = shape.slabs;
    arena->uses = calloc(shape.slabs + 1, 1);
    arena->older = calloc(shape.slabs + 1, sizeof *arena->older);
    arena->foreign = memory;
    arena->region = (Region){memory.start, shape.slab_bytes * shape.slabs};
    Status status = arena->uses && arena->older ? STATUS_OK : FAIL_NO_MEMORY();
    if (status == STATUS_OK && !memory.start)
        status = region_map(arena->region.size, &arena->region);
    if (status == STATUS_OK)
        *out = arena;
    else
        arena_destroy(arena);
    return status;
}

Status arena_create(ArenaShape shape, Arena **out) {
    return arena_create_in(shape, (ForeignMemory){0}, out);
}

void arena_destroy(Arena *arena) {
    if (!arena)
        return;
    if (!arena->foreign.start)
        region_unmap(&arena->region);
    free(arena->uses);
    free(arena->older);
    free(arena);
}

ArenaShape arena_shape(const Arena *arena) {
    return arena->shape;
}

uint8_t *arena_slab(const Arena *arena, uint32_t slab) {
    return arena->region.data + slab * arena->shape.slab_bytes;
}

void arena_copy(const Arena *arena, uint8_t *to, const uint8_t *from, size_t bytes) {
    if (arena->foreign.start)
        arena->foreign.copy(arena->foreign.user, to, from, bytes);
    else
        memcpy(to, from, bytes);
}

Region arena_first_lent(const Arena *arena, uint32_t slabs) {
    slabs = min_u64(slabs, arena->shape.slabs);
    uint32_t first = min_u64(arena->shape.scratch_slabs, arena->shape.slabs - slabs);
    return (Region){arena_slab(arena, first), slabs * arena->shape.slab_bytes};
}

void arena_set_borrower(Arena *arena, void (*reclaim)(void *borrower, uint32_t slab), void *borrower) {
    arena->reclaim = reclaim;
    arena->borrower = borrower;
}

/* Finds the first slab with this use among those that scratch can never grow into. */
static bool find_beyond_scratch(const Arena *arena, SlabUse use, uint32_t *slab) {
    uint32_t first = arena->shape.scratch_slabs;
    const uint8_t *found = memchr(arena->uses + first, use, arena->shape.slabs - first);
    if (found)
        *slab = (uint32_t)(found - arena->uses);
    return found;
}

bool arena_lend(Arena *arena, uint32_t *slab) {
    if (arena->free_slabs == 0)
        return false;
    /* The slabs that scratch would want back soonest go last. */
    if (!find_beyond_scratch(arena, SLAB_FREE, slab)) {
        const uint8_t *last_free = memrchr(arena->uses, SLAB_FREE, arena->shape.scratch_slabs);
        *slab = (uint32_t)(last_free - arena->uses);
    }
    arena->uses[*slab] = SLAB_LENT;
    arena->free_slabs--;
    return true;
}

static void end_retirement(Arena *arena, uint32_t slab) {
    region_reuse((Region){arena_slab(arena, slab), arena->shape.slab_bytes});
    arena->retired_slabs--;
}

/* Takes a slab for scratch or states, whatever it was used for. */
static void hold(Arena *arena, uint32_t slab) {
    if (arena->uses[slab] == SLAB_LENT)
        arena->reclaim(arena->borrower, slab);
    else if (arena->uses[slab] == SLAB_FREE)
        arena->free_slabs--;
    else if (arena->uses[slab] == SLAB_RETIRED)
        end_retirement(arena, slab);
    arena->uses[slab] = SLAB_HELD;
}

static void release(Arena *arena, uint32_t slab) {
    arena->uses[slab] = SLAB_FREE;
    arena->free_slabs++;
}

uint32_t arena_slabs_for_slots(const Arena *arena) {
    return arena->shape.slabs - arena->scratch_slabs - arena->state_slabs;
}

uint32_t arena_retired_slabs(const Arena *arena) {
    return arena->retired_slabs;
}

bool arena_can_retire(const Arena *arena, uint32_t slab) {
    return arena->uses[slab] == SLAB_FREE || arena->uses[slab] == SLAB_LENT;
}

void arena_retire(Arena *arena, uint32_t slab) {
    hold(arena, slab);
    arena->uses[slab] = SLAB_RETIRED;
    arena->retired_slabs++;
    region_discard((Region){arena_slab(arena, slab), arena->shape.slab_bytes});
}

void arena_restore(Arena *arena, uint32_t count) {
    for (uint32_t slab = 0; count > 0; slab++) {
        if (arena->uses[slab] != SLAB_RETIRED)
            continue;
        end_retirement(arena, slab);
        release(arena, slab);
        count--;
    }
}

uint8_t *arena_resize_scratch(Arena *arena, size_t bytes) {
    uint32_t wanted = (uint32_t)divide_up(bytes, arena->shape.slab_bytes);
    assert(wanted <= arena->shape.scratch_slabs);
    while (arena->scratch_slabs > wanted) {
        arena->scratch_slabs--;
        release(arena, arena->scratch_slabs);
    }
    /* Free slabs are taken first, so that no expert is moved into a slab that is about to be taken. */
    for (uint32_t slab = arena->scratch_slabs; slab < wanted; slab++)
        if (arena->uses[slab] == SLAB_FREE)
            hold(arena, slab);
    while (arena->scratch_slabs < wanted) {
        uint32_t slab = arena->scratch_slabs++;
        hold(arena, slab);
    }
    return arena->region.data;
}

/* Prefers a free slab, then one that costs some experts, and last one that was given back to the system. */
static bool find_slab_for_state(const Arena *arena, uint32_t *slab) {
    if (arena->state_slabs == arena->shape.state_slabs)
        return false;
    return find_beyond_scratch(arena, SLAB_FREE, slab) || find_beyond_scratch(arena, SLAB_LENT, slab) ||
           find_beyond_scratch(arena, SLAB_RETIRED, slab);
}

void *arena_take_page(Arena *arena, PageSupply *supply, size_t bytes) {
    bytes = round_up(bytes, PAGE_ALIGNMENT);
    assert(bytes <= arena->shape.slab_bytes);
    if (supply->slabs == 0 || supply->used + bytes > arena->shape.slab_bytes) {
        uint32_t slab;
        if (!find_slab_for_state(arena, &slab))
            return NULL;
        hold(arena, slab);
        arena->state_slabs++;
        arena->older[slab] = supply->newest;
        *supply = (PageSupply){.newest = slab, .slabs = supply->slabs + 1};
    }
    supply->used += bytes;
    return arena_slab(arena, supply->newest) + supply->used - bytes;
}

/* Releases the supply's newest slab. The one before it was left because a page did not fit, so it counts
 * as full. */
static void release_newest(Arena *arena, PageSupply *supply) {
    release(arena, supply->newest);
    arena->state_slabs--;
    *supply = (PageSupply){
        .newest = arena->older[supply->newest], .slabs = supply->slabs - 1, .used = arena->shape.slab_bytes};
}

void arena_release_pages(Arena *arena, PageSupply *supply) {
    while (supply->slabs > 0)
        release_newest(arena, supply);
}

/* Whether the page lies in a slab that the supply holds, and has not been taken back already. */
static bool is_handed_out(const Arena *arena, const PageSupply *supply, uint32_t slab, size_t offset) {
    if (supply->slabs > 0 && slab == supply->newest)
        return offset < supply->used;
    uint32_t held = supply->newest;
    for (uint32_t i = 0; i < supply->slabs; i++, held = arena->older[held])
        if (held == slab)
            return true;
    return false;
}

void arena_release_pages_from(Arena *arena, PageSupply *supply, const void *page) {
    size_t place = (size_t)((const uint8_t *)page - arena->region.data);
    uint32_t slab = (uint32_t)(place / arena->shape.slab_bytes);
    size_t offset = place % arena->shape.slab_bytes;
    if (!is_handed_out(arena, supply, slab, offset))
        return;
    while (supply->newest != slab)
        release_newest(arena, supply);
    supply->used = offset;
    if (offset == 0)
        release_newest(arena, supply);
}
