#include "cache/slots.h"

#include <stdlib.h>
#include <string.h>

#include "cache/policy/residency.h"
#include "io/base/basics.h"

#define NONE UINT32_MAX

/* A class's share of the slabs moves this many times more slowly than it would in a single pool. Moving a
 * slab means copying its experts, so this trades quick adaptation for fewer copies. */
enum { SHARE_INERTIA = 16 };

typedef struct {
    size_t slot_bytes;
    uint32_t per_slab;
    uint32_t slabs, free_slots;
    uint32_t search_from; /* the slab that last had a free slot */
    double share;         /* the fraction of all borrowed slabs that the class should have */
} ClassPool;

typedef struct {
    uint32_t size_class; /* NONE unless borrowed */
    uint32_t used, pinned;
} Slab;

struct Slots {
    Arena *arena;
    const ExpertLayout *layout;
    const Policy *policy;
    Residency *residency;
    uint32_t limit, slab_count, borrowed;
    uint32_t stride; /* slot number = slab * stride + place in the slab */
    ClassPool *pools;
    Slab *slabs;
    ExpertKey *occupants; /* by slot number */
    uint32_t *places;     /* slot number by key */
    bool *pins;           /* by key */
    uint32_t *layer_counts;
    void (*evicting)(void *user, ExpertKey key);
    void *watcher;
};

static uint32_t slot_stride(const ExpertLayout *layout, ArenaShape arena) {
    return (uint32_t)(arena.slab_bytes / layout->smallest_slot);
}

static uint32_t *none_array(size_t count) {
    uint32_t *array = malloc(count * sizeof *array);
    return array ? memset(array, 0xFF, count * sizeof *array) : NULL;
}

static void size_pools(Slots *slots, size_t slab_bytes) {
    double total = 0;
    for (uint32_t i = 0; i < slots->layout->class_count; i++) {
        ClassPool *pool = &slots->pools[i];
        pool->slot_bytes = slots->layout->classes[i].slot_bytes;
        pool->per_slab = (uint32_t)(slab_bytes / pool->slot_bytes);
        pool->share = (double)slots->layout->classes[i].layers / pool->per_slab;
        total += pool->share;
    }
    for (uint32_t i = 0; i < slots->layout->class_count; i++)
        slots->pools[i].share /= total;
    for (uint32_t slab = 0; slab < slots->slab_count; slab++)
        slots->slabs[slab].size_class = NONE;
}

Status slots_create(Arena *arena, const ExpertLayout *layout, Policy *policy, uint32_t limit, Slots **out) {
    ArenaShape shape = arena_shape(arena);
    uint32_t keys = layout_key_count(layout);
    uint32_t stride = slot_stride(layout, shape);
    Slots *slots = malloc(sizeof *slots);
    if (!slots)
        return FAIL_NO_MEMORY();
    *slots = (Slots){.arena = arena,
                     .layout = layout,
                     .policy = policy,
                     .limit = limit,
                     .slab_count = shape.slabs,
                     .stride = stride,
                     .pools = calloc(layout->class_count, sizeof(ClassPool)),
                     .slabs = calloc(shape.slabs, sizeof(Slab)),
                     .occupants = none_array((size_t)shape.slabs * stride),
                     .places = none_array(keys),
                     .pins = calloc(keys, sizeof(bool)),
                     .layer_counts = calloc(shape_all_layers(layout->shape), sizeof(uint32_t))};
    bool allocated = slots->pools && slots->slabs && slots->occupants && slots->places && slots->pins &&
                     slots->layer_counts;
    Status status =
        allocated ? residency_create(policy, layout->layer_classes, &slots->residency) : FAIL_NO_MEMORY();
    if (status != STATUS_OK) {
        slots_destroy(slots);
        return status;
    }
    size_pools(slots, shape.slab_bytes);
    *out = slots;
    return STATUS_OK;
}

size_t slots_bytes(const ExpertLayout *layout, ArenaShape arena) {
    return residency_bytes(layout->shape) + layout_key_count(layout) * (sizeof(uint32_t) + sizeof(bool)) +
           arena.slabs * (sizeof(Slab) + slot_stride(layout, arena) * sizeof(ExpertKey));
}

void slots_destroy(Slots *slots) {
    if (!slots)
        return;
    residency_destroy(slots->residency);
    free(slots->pools);
    free(slots->slabs);
    free(slots->occupants);
    free(slots->places);
    free(slots->pins);
    free(slots->layer_counts);
    free(slots);
}

static uint32_t class_of(const Slots *slots, ExpertKey key) {
    return slots->layout->layer_classes[key / slots->layout->shape.experts];
}

static Slab *slab_of(const Slots *slots, ExpertKey key) {
    return &slots->slabs[slots->places[key] / slots->stride];
}

uint8_t *slots_find(const Slots *slots, ExpertKey key) {
    uint32_t slot = slots->places[key];
    if (slot == NONE)
        return NULL;
    return arena_slab(slots->arena, slot / slots->stride) +
           slot % slots->stride * slots->pools[class_of(slots, key)].slot_bytes;
}

void slots_pin(Slots *slots, ExpertKey key, bool pinned) {
    if (pinned && !slots->pins[key])
        slab_of(slots, key)->pinned++;
    else if (!pinned && slots->pins[key])
        slab_of(slots, key)->pinned--;
    slots->pins[key] = pinned;
    residency_pin(slots->residency, key, pinned);
}

uint32_t slots_held(const Slots *slots) {
    return residency_count(slots->residency);
}

uint32_t slots_held_of_layer(const Slots *slots, uint32_t layer) {
    return slots->layer_counts[layer];
}

/* Puts the expert in a free slot of its class, which must have one. */
static void occupy(Slots *slots, ExpertKey key) {
    uint32_t size_class = class_of(slots, key);
    ClassPool *pool = &slots->pools[size_class];
    uint32_t slab = pool->search_from;
    while (slots->slabs[slab].size_class != size_class || slots->slabs[slab].used == pool->per_slab)
        slab = (slab + 1) % slots->slab_count;
    uint32_t slot = slab * slots->stride;
    while (slots->occupants[slot] != NONE)
        slot++;
    pool->search_from = slab;
    pool->free_slots--;
    slots->slabs[slab].used++;
    slots->occupants[slot] = key;
    slots->places[key] = slot;
}

void slots_drop(Slots *slots, ExpertKey key) {
    slots_pin(slots, key, false);
    Slab *slab = slab_of(slots, key);
    slab->used--;
    if (slab->size_class != NONE) {
        slots->pools[slab->size_class].free_slots++;
        slots->pools[slab->size_class].search_from = (uint32_t)(slab - slots->slabs);
    }
    slots->occupants[slots->places[key]] = NONE;
    slots->places[key] = NONE;
    slots->layer_counts[key / slots->layout->shape.experts]--;
    residency_remove(slots->residency, key);
}

void slots_watch(Slots *slots, void (*evicting)(void *user, ExpertKey key), void *user) {
    slots->evicting = evicting;
    slots->watcher = user;
}

static void evict(Slots *slots, ExpertKey key) {
    if (slots->evicting)
        slots->evicting(slots->watcher, key);
    slots_drop(slots, key);
}

bool slots_coldest(Slots *slots, ExpertKey *key) {
    return residency_victim(slots->residency, ANY_GROUP, key);
}

static void assign_slab(Slots *slots, uint32_t slab, uint32_t size_class) {
    ClassPool *pool = &slots->pools[size_class];
    slots->slabs[slab].size_class = size_class;
    slots->borrowed++;
    pool->slabs++;
    pool->free_slots += pool->per_slab;
    pool->search_from = slab;
}

/* Whether the class has a free slot, once it has borrowed a slab if it can. */
static bool find_free_slot(Slots *slots, uint32_t size_class) {
    uint32_t slab;
    if (slots->pools[size_class].free_slots == 0 && arena_lend(slots->arena, &slab))
        assign_slab(slots, slab, size_class);
    return slots->pools[size_class].free_slots > 0;
}

bool slots_has_pins(const Slots *slots, uint32_t index) {
    return slots->slabs[index].pinned > 0;
}

void slots_vacate(Slots *slots, uint32_t index) {
    Slab *slab = &slots->slabs[index];
    uint32_t size_class = slab->size_class;
    ClassPool *pool = &slots->pools[size_class];
    pool->slabs--;
    pool->free_slots -= pool->per_slab - slab->used;
    slots->borrowed--;
    slab->size_class = NONE;
    for (uint32_t slot = index * slots->stride; slab->used > 0; slot++) {
        /* Evicts the coldest experts of the class until this one has a slot to move to, or is itself
         * evicted. */
        ExpertKey victim;
        while (slots->occupants[slot] != NONE && !find_free_slot(slots, size_class) &&
               residency_victim(slots->residency, (int)size_class, &victim))
            evict(slots, victim);
        ExpertKey key = slots->occupants[slot];
        if (key == NONE)
            continue;
        const uint8_t *data = slots_find(slots, key);
        slots->occupants[slot] = NONE;
        slab->used--;
        occupy(slots, key);
        arena_copy(slots->arena, slots_find(slots, key), data, pool->slot_bytes);
    }
}

/* Returns how many slabs the class has beyond its share. It is negative if the class has too few. */
static double surplus(const Slots *slots, uint32_t size_class) {
    return slots->pools[size_class].slabs - slots->pools[size_class].share * slots->borrowed;
}

/* Takes the emptiest unpinned slab of the donor class. */
static bool move_slab(Slots *slots, uint32_t donor, uint32_t taker) {
    uint32_t best = NONE;
    for (uint32_t i = 0; i < slots->slab_count; i++)
        if (slots->slabs[i].size_class == donor && slots->slabs[i].pinned == 0 &&
            (best == NONE || slots->slabs[i].used < slots->slabs[best].used))
            best = i;
    if (best != NONE) {
        slots_vacate(slots, best);
        assign_slab(slots, best, taker);
    }
    return best != NONE;
}

/* Moves a slab to the class if another has one to spare, or if the class cannot hold a token's experts. */
static bool rebalance(Slots *slots, uint32_t taker) {
    const ClassPool *pool = &slots->pools[taker];
    bool starved = pool->slabs * pool->per_slab < slots->layout->shape.top_k;
    uint32_t richest = NONE;
    for (uint32_t other = 0; other < slots->layout->class_count; other++) {
        if (other == taker || slots->pools[other].slabs == 0)
            continue;
        if (slots->pools[other].free_slots >= slots->pools[other].per_slab && move_slab(slots, other, taker))
            return true;
        if (richest == NONE || surplus(slots, other) > surplus(slots, richest))
            richest = other;
    }
    bool owed = surplus(slots, taker) <= -1;
    return richest != NONE && (starved || owed) && move_slab(slots, richest, taker);
}

/* Moves a little of the donor's share to the taker, since a single pool would have given the memory of the
 * donor's coldest expert to the taker's new one. */
static void shift_shares(Slots *slots, uint32_t donor, uint32_t taker) {
    double step = 1.0 / ((double)slots->pools[taker].per_slab * slots->borrowed * SHARE_INERTIA);
    if (slots->pools[donor].share > step) {
        slots->pools[donor].share -= step;
        slots->pools[taker].share += step;
    }
}

/* Makes sure that the expert's class has a free slot and that the limit allows one more expert. It tries a
 * free slot first, then a slab from another class, and last an eviction. */
static bool make_room(Slots *slots, ExpertKey key, Admission admission) {
    uint32_t size_class = class_of(slots, key);
    bool full = slots_held(slots) >= slots->limit;
    if (full && admission == ADMIT_TO_FREE)
        return false;
    bool has_slot = !full && find_free_slot(slots, size_class);
    if (has_slot || admission == ADMIT_TO_FREE)
        return has_slot;

    ExpertKey victim;
    if (!residency_victim(slots->residency, ANY_GROUP, &victim))
        return !full && admission == ADMIT_DEMAND && rebalance(slots, size_class);
    /* The coldest expert is of another size, so evicting it would not free a slot that fits. */
    if (class_of(slots, victim) != size_class) {
        shift_shares(slots, class_of(slots, victim), size_class);
        has_slot = find_free_slot(slots, size_class);
    }
    if (!has_slot && admission == ADMIT_DEMAND && (!full || class_of(slots, victim) != size_class))
        has_slot = rebalance(slots, size_class);
    if (has_slot && slots_held(slots) < slots->limit)
        return true;
    if (!has_slot && class_of(slots, victim) != size_class &&
        !residency_victim(slots->residency, (int)size_class, &victim))
        return false;
    if (admission == ADMIT_OVER_COLDER &&
        policy_worth(slots->policy, victim) > policy_worth(slots->policy, key))
        return false;
    evict(slots, victim);
    return true;
}

uint8_t *slots_admit(Slots *slots, ExpertKey key, Admission admission) {
    if (!make_room(slots, key, admission))
        return NULL;
    occupy(slots, key);
    slots->layer_counts[key / slots->layout->shape.experts]++;
    residency_add(slots->residency, key);
    slots_pin(slots, key, true);
    return slots_find(slots, key);
}
