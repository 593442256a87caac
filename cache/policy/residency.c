/* Each layer lists its unpinned experts and remembers the cheapest. Finding a victim compares one
 * candidate a layer, and searches again only in the layers that have changed. */
#include "cache/policy/residency.h"

#include <math.h>
#include <stdlib.h>

typedef enum { ABSENT, PINNED, EVICTABLE } ResidencyState;

typedef struct {
    uint16_t state;
    uint16_t place; /* in its layer's list, while EVICTABLE */
} ResidencyEntry;

typedef struct {
    uint16_t *evictable;
    uint32_t count, group;
    uint64_t revision; /* of the scores that `cheapest` was chosen by; 0 if it must be chosen again */
    double least_score;
    uint16_t cheapest;
} ResidentLayer;

struct Residency {
    CacheShape shape;
    const Policy *policy;
    const LayerWorth *worth;
    uint32_t count;
    ResidencyEntry *entries;
    ResidentLayer layers[]; /* followed by the entries and the lists */
};

size_t residency_bytes(CacheShape shape) {
    return sizeof(Residency) +
           shape_all_layers(shape) *
               (sizeof(ResidentLayer) + shape.experts * (sizeof(ResidencyEntry) + sizeof(uint16_t)));
}

Status residency_create(const Policy *policy, const uint32_t *layer_groups, Residency **residency) {
    CacheShape shape = policy_shape(policy);
    Residency *self = calloc(1, residency_bytes(shape));
    *residency = self;
    if (!self)
        return FAIL_NO_MEMORY();
    self->shape = shape;
    self->policy = policy;
    self->worth = policy_layers(policy);
    self->entries = (ResidencyEntry *)(self->layers + shape_all_layers(shape));
    uint16_t *lists = (uint16_t *)(self->entries + (size_t)shape_all_layers(shape) * shape.experts);
    for (uint32_t layer = 0; layer < shape_all_layers(shape); layer++) {
        self->layers[layer].evictable = lists + (size_t)layer * shape.experts;
        self->layers[layer].group = layer_groups ? layer_groups[layer] : 0;
    }
    return STATUS_OK;
}

void residency_destroy(Residency *residency) {
    free(residency);
}

bool residency_holds(const Residency *residency, ExpertKey key) {
    return residency->entries[key].state != ABSENT;
}

uint32_t residency_count(const Residency *residency) {
    return residency->count;
}

static void set_state(Residency *residency, ExpertKey key, ResidencyState state) {
    ResidencyEntry *entry = &residency->entries[key];
    if (entry->state == state)
        return;
    uint16_t expert = key % residency->shape.experts;
    ResidentLayer *layer = &residency->layers[key / residency->shape.experts];
    if (state == EVICTABLE) {
        entry->place = layer->count;
        layer->evictable[layer->count++] = expert;
        layer->revision = 0;
    } else if (entry->state == EVICTABLE) {
        uint16_t moved = layer->evictable[--layer->count];
        layer->evictable[entry->place] = moved;
        residency->entries[key - expert + moved].place = entry->place;
        if (expert == layer->cheapest)
            layer->revision = 0;
    }
    if (entry->state == ABSENT)
        residency->count++;
    else if (state == ABSENT)
        residency->count--;
    entry->state = state;
}

void residency_add(Residency *residency, ExpertKey key) {
    set_state(residency, key, PINNED);
}

void residency_remove(Residency *residency, ExpertKey key) {
    set_state(residency, key, ABSENT);
}

void residency_pin(Residency *residency, ExpertKey key, bool pinned) {
    if (residency_holds(residency, key))
        set_state(residency, key, pinned ? PINNED : EVICTABLE);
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

/* Brings a layer's cheapest expert up to date, and returns its worth. */
static double least_worth(Residency *residency, uint32_t index) {
    ResidentLayer *layer = &residency->layers[index];
    if (shape_runs_of_layer(residency->shape, index) == 1) {
        const LayerWorth *worth = &residency->worth[index];
        if (layer->revision != worth->revision)
            choose_cheapest(layer, worth);
        return layer->least_score * worth->scale;
    }
    /* The scales of a looped layer's runs move apart as time passes, so its order never stands. */
    double least = INFINITY;
    for (uint32_t i = 0; i < layer->count; i++) {
        double worth =
            policy_worth(residency->policy, index * residency->shape.experts + layer->evictable[i]);
        if (worth < least) {
            least = worth;
            layer->cheapest = layer->evictable[i];
        }
    }
    return least;
}

bool residency_victim(Residency *residency, int group, ExpertKey *key) {
    uint32_t chosen = UINT32_MAX;
    double least = INFINITY;
    for (uint32_t index = 0; index < shape_all_layers(residency->shape); index++) {
        const ResidentLayer *layer = &residency->layers[index];
        if (!layer->count || (group != ANY_GROUP && layer->group != (uint32_t)group))
            continue;
        double candidate = least_worth(residency, index);
        chosen = candidate < least ? index : chosen;
        least = candidate < least ? candidate : least;
    }
    if (chosen == UINT32_MAX)
        return false;
    *key = chosen * residency->shape.experts + residency->layers[chosen].cheapest;
    return true;
}
