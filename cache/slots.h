/* Gives experts a place in the arena, evicting others as the policy advises.
 *
 * Each borrowed slab is cut into slots of one size class. Slabs move between the classes so that the
 * cache holds about what one pool of any-sized slots would. When a slab has to go, its hotter experts
 * are copied over colder ones elsewhere, so only the coldest are lost. A pinned expert never moves. */
#ifndef CACHE_SLOTS_H
#define CACHE_SLOTS_H

#include "cache/arena.h"
#include "cache/layout.h"

typedef struct Slots Slots;

/* Holds at most `limit` experts. The arena, the layout and the policy must outlive it. */
Status slots_create(Arena *arena, const ExpertLayout *layout, Policy *policy, uint32_t limit, Slots **out);
size_t slots_bytes(const ExpertLayout *layout, ArenaShape arena);
void slots_destroy(Slots *slots);

/* `evicting` is told of each expert that loses its slot to make room, while its bytes are still there. */
void slots_watch(Slots *slots, void (*evicting)(void *user, ExpertKey key), void *user);

typedef enum {
    ADMIT_DEMAND,      /* may evict any unpinned expert */
    ADMIT_OVER_COLDER, /* may evict only one that is worth less */
    ADMIT_TO_FREE,     /* evicts nothing */
} Admission;

/* Gives an absent expert a slot, pinned, and returns it; NULL if none can be had now. */
uint8_t *slots_admit(Slots *slots, ExpertKey key, Admission admission);
/* Returns the expert's slot, or NULL if it has none. */
uint8_t *slots_find(const Slots *slots, ExpertKey key);
void slots_pin(Slots *slots, ExpertKey key, bool pinned);
void slots_drop(Slots *slots, ExpertKey key);
bool slots_has_pins(const Slots *slots, uint32_t index);
/* Gives the slab with this index back to the arena. None of its experts may be pinned. */
void slots_vacate(Slots *slots, uint32_t index);

/* Finds the unpinned expert that is worth least. Returns false if there is none. */
bool slots_coldest(Slots *slots, ExpertKey *key);
uint32_t slots_held(const Slots *slots);
uint32_t slots_held_of_layer(const Slots *slots, uint32_t layer);

#endif
