/* Where each expert lies on disk, and the size of the slot that holds it. */
#ifndef CACHE_LAYOUT_H
#define CACHE_LAYOUT_H

#include "cache/policy/policy.h"
#include "io/file.h"

enum { MAX_EXPERT_EXTENTS = 12 };

/* The experts of one layer. In a slot, each extent takes the space of the aligned range of the file that
 * encloses it, since direct reads fetch whole blocks. */
typedef struct {
    const Extent *extents; /* experts x extent_count */
    uint32_t extent_count;
    uint32_t early_count; /* work on an expert can begin once this many of its extents have landed */
} LayerExperts;

/* Layers whose experts are about the same size share a class, and so share slots. */
typedef struct {
    size_t slot_bytes;
    uint32_t layers;
} SizeClass;

typedef struct {
    CacheShape shape;
    const LayerExperts *layers;
    uint32_t *layer_classes;
    SizeClass *classes;
    uint32_t class_count;
    size_t largest_slot, smallest_slot;
    uint64_t total_bytes; /* of all experts, without padding */
} ExpertLayout;

/* `layers` must outlive the layout. There may be none. */
Status layout_init(ExpertLayout *layout, CacheShape shape, const LayerExperts *layers);
void layout_release(ExpertLayout *layout);

/* Counts the experts that can be cached, including those of a draft head. */
static inline uint32_t layout_expert_count(const ExpertLayout *layout) {
    LayerLoop loop = layout->shape.loop;
    return (shape_all_layers(layout->shape) - loop.repeats * loop.length) * layout->shape.experts;
}

/* Returns the length of an array by key. In a looped model, that is more than there are experts. */
static inline uint32_t layout_key_count(const ExpertLayout *layout) {
    return shape_all_layers(layout->shape) * layout->shape.experts;
}

/* Counts only the keys of the model's own layers, which are the lowest. */
static inline uint32_t layout_model_expert_count(const ExpertLayout *layout) {
    return layout->shape.layers * layout->shape.experts;
}

static inline const LayerExperts *layout_layer(const ExpertLayout *layout, ExpertKey key) {
    return &layout->layers[key / layout->shape.experts];
}

static inline const Extent *layout_extents(const ExpertLayout *layout, ExpertKey key) {
    const LayerExperts *layer = layout_layer(layout, key);
    return layer->extents + (size_t)(key % layout->shape.experts) * layer->extent_count;
}

/* Returns the expert's size without padding. */
uint64_t layout_expert_bytes(const ExpertLayout *layout, ExpertKey key);

/* These convert between numbers of slots and of slabs, assuming that every layer has an equal share of the
 * slots. */
uint32_t layout_slabs_for_slots(const ExpertLayout *layout, size_t slab_bytes, uint32_t slots);
uint32_t layout_slots_in_slabs(const ExpertLayout *layout, size_t slab_bytes, uint32_t slabs);
/* Returns how many slabs can hold `slots` experts, whichever layers they come from. */
uint32_t layout_slabs_for_any_slots(const ExpertLayout *layout, size_t slab_bytes, uint32_t slots);

#endif
