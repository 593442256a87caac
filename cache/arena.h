/* The one block of memory that expert slots, scratch and layer states share, cut into equal slabs.
 * Slots borrow whatever the other two are not using, and give it back by evicting.
 *
 * Scratch is a contiguous run from the first slab. States never enter the part that it may grow to. */
#ifndef CACHE_ARENA_H
#define CACHE_ARENA_H

#include <stdbool.h>

#include "io/base/region.h"

typedef struct Arena Arena;

typedef struct {
    size_t slab_bytes;
    uint32_t slabs;
    uint32_t scratch_slabs; /* the most that scratch will take */
    uint32_t state_slabs;   /* the most that states may hold */
} ArenaShape;

/* Memory that the host cannot address, such as VRAM. The arena neither allocates nor frees it. */
typedef struct {
    uint8_t *start;
    void (*copy)(void *user, uint8_t *to, const uint8_t *from, size_t bytes);
    void *user;
} ForeignMemory;

/* Creates an arena in RAM of its own, or in the caller's foreign memory. */
Status arena_create(ArenaShape shape, Arena **out);
Status arena_create_in(ArenaShape shape, ForeignMemory memory, Arena **out);
void arena_destroy(Arena *arena);
ArenaShape arena_shape(const Arena *arena);
uint8_t *arena_slab(const Arena *arena, uint32_t slab);
void arena_copy(const Arena *arena, uint8_t *to, const uint8_t *from, size_t bytes);

/* Returns the memory of the first `slabs` slabs that would be lent. */
Region arena_first_lent(const Arena *arena, uint32_t slabs);

/* Names the function that the arena calls when it needs a lent slab back. `reclaim` must empty that slab.
 * It may borrow others meanwhile, and does not release this one. */
void arena_set_borrower(Arena *arena, void (*reclaim)(void *borrower, uint32_t slab), void *borrower);
/* Lends a free slab to the borrower. Returns false if none is free. */
bool arena_lend(Arena *arena, uint32_t *slab);

/* A retired slab's memory has gone back to the system. Slots do not get it, but scratch and states still may.
 */

/* Counts the slabs that neither scratch nor states hold, retired ones included. */
uint32_t arena_slabs_for_slots(const Arena *arena);
uint32_t arena_retired_slabs(const Arena *arena);
/* Returns whether the slab is free or lent. Retiring a lent one reclaims it first. */
bool arena_can_retire(const Arena *arena, uint32_t slab);
void arena_retire(Arena *arena, uint32_t slab);
/* Makes the first `count` retired slabs free again. */
void arena_restore(Arena *arena, uint32_t count);

/* Grows or shrinks the scratch run, whose start never moves. */
uint8_t *arena_resize_scratch(Arena *arena, size_t bytes);

/* Hands out pages of layer state from slabs that it takes as it goes. Starts zeroed. */
typedef struct {
    uint32_t newest; /* a slab, which leads to the ones before it */
    uint32_t slabs;
    size_t used; /* of the newest */
} PageSupply;

enum { PAGE_ALIGNMENT = 64 };

/* Returns a page of `bytes`, which is at most a slab, or NULL once states hold all the slabs that they
 * may. */
void *arena_take_page(Arena *arena, PageSupply *supply, size_t bytes);
void arena_release_pages(Arena *arena, PageSupply *supply);
/* Takes back this page and every one that was handed out after it, unless that has happened already. */
void arena_release_pages_from(Arena *arena, PageSupply *supply, const void *page);

#endif
