/* Each layer lists its unpinned experts and remembers the cheapest. Finding a victim compares one
 * candidate a layer, and searches again only in the layers that have changed. */
#include "cache/policy/residency.h"

#include <math.h>
#include <stdlib.h>

typedef enum { ABSENT, PINNED, EVICTABLE } Standing;

typedef struct {
    uint16_t standing;
    uint16_t place; /* in its layer's list, while EVICTABLE */
} HeapEntry;

typedef struct {
    uint16_t *evictable;
    uint32_t count, group;
    uint64_t revision; /* of the scores that `cheapest` was chosen by; 0 if it must be chosen again */
    double least_score;
    uint16_t cheapest;
} ResidentLayer;

struct Residency {
    CacheShape shape;
    const LayerWorth *worth;
    uint32_t count;
    HeapEntry *entries;
    ResidentLayer layers[]; /* followed by the entries and the lists */
};

size_t residency_bytes(CacheShape shape) {
    return sizeof(Residency) +
           shape.layers * (sizeof(ResidentLayer) + shape.experts * (sizeof(HeapEntry) + sizeof(uint16_t)));
}

Status residency_create(const Policy *policy, const uint32_t *layer_groups, Residency **residency) {
    CacheShape shape = policy_shape(policy);
    Residency *self = *residency = calloc(1, residency_bytes(shape));
    if (!self)
        return FAIL_NO_MEMORY();
    self->shape = shape;
    self->worth = policy_layers(policy);
    self->entries = (HeapEntry *)(self->layers + shape.layers);
    uint16_t *lists = (uint16_t *)(self->entries + (size_t)shape.layers * shape.experts);
    for (uint32_t layer = 0; layer < shape.layers; layer++) {
        self->layers[layer].evictable = lists + (size_t)layer * shape.experts;
        self->layers[layer].group = layer_groups ? layer_groups[layer] : 0;
    }
    return STATUS_OK;
}

void residency_destroy(Residency *residency) {
    free(residency);
}

bool residency_holds(const Residency *residency, ExpertKey key) {
    return residency->entries[key].standing != ABSENT;
}

uint32_t residency_count(const Residency *residency) {
    return residency->count;
}

static void set_standing(Residency *residency, ExpertKey key, Standing standing) {
    HeapEntry *entry = &residency->entries[key];
    if (entry->standing == standing)
        return;
    uint16_t expert = key % residency->shape.experts;
    ResidentLayer *layer = &residency->layers[key / residency->shape.experts];
    if (standing == EVICTABLE) {
        entry->place = layer->count;
        layer->evictable[layer->count++] = expert;
        layer->revision = 0;
    } else if (entry->standing == EVICTABLE) {
        uint16_t moved = layer->evictable[--layer->count];
        layer->evictable[entry->place] = moved;
        residency->entries[key - expert + moved].place = entry->place;
        if (expert == layer->cheapest)
            layer->revision = 0;
    }
    residency->count += (entry->standing == ABSENT) - (standing == ABSENT);
    entry->standing = standing;
}

void residency_add(Residency *residency, ExpertKey key) {
    set_standing(residency, key, PINNED);
}

void residency_remove(Residency *residency, ExpertKey key) {
    set_standing(residency, key, ABSENT);
}

void residency_pin(Residency *residency, ExpertKey key, bool pinned) {
    if (residency_holds(residency, key))
        set_standing(residency, key, pinned ? PINNED : EVICTABLE);
}

static void choose_cheapest(ResidentLayer *layer, const LayerWorth *worth) {
    uint16_t cheapest = layer->evictable[0];
    double least = worth->scores[cheapest];
    for (uint32_t i = 1; i < layer->count; i++) {
        uint16_t expert = layer->evictable[i];
        double score = worth->scores[expert];
        cheapest = score < least ? expert : cheapest;
        least = score < least ? score : least;
    }
    layer->cheapest = cheapest;
    layer->least_score = least;
    layer->revision = worth->revision;
}

bool residency_victim(Residency *residency, int group, ExpertKey *key) {
    uint32_t chosen = UINT32_MAX;
    double least = INFINITY;
    for (uint32_t index = 0; index < residency->shape.layers; index++) {
        ResidentLayer *layer = &residency->layers[index];
        const LayerWorth *worth = &residency->worth[index];
        if (!layer->count || (group != ANY_GROUP && layer->group != (uint32_t)group))
            continue;
        if (layer->revision != worth->revision)
            choose_cheapest(layer, worth);
        double candidate = layer->least_score * worth->scale;
        chosen = candidate < least ? index : chosen;
        least = candidate < least ? candidate : least;
    }
    if (chosen == UINT32_MAX)
        return false;
    *key = chosen * residency->shape.experts + residency->layers[chosen].cheapest;
    return true;
}
