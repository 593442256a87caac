#include "cache/layout.h"

#include <stdlib.h>

#include "io/queue/queue.h"

/* Layers share a size class if their slots differ by about one part in this many, or less. That much
 * padding costs less than another class does. */
enum { CLASS_TOLERANCE = 64 };

uint64_t layout_expert_bytes(const ExpertLayout *layout, ExpertKey key) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < layout_layer(layout, key)->extent_count; i++)
        bytes += layout_extents(layout, key)[i].length;
    return bytes;
}

/* Returns the size of a slot that fits any of the layer's experts, and adds them to the layout's total. */
static size_t layer_slot_bytes(ExpertLayout *layout, uint32_t layer) {
    size_t largest = 0;
    for (uint32_t expert = 0; expert < layout->shape.experts; expert++) {
        const Extent *extents = layout_extents(layout, layer * layout->shape.experts + expert);
        size_t bytes = 0;
        for (uint32_t i = 0; i < layout->layers[layer].extent_count; i++) {
            bytes += read_span(extents[i]);
            layout->total_bytes += extents[i].length;
        }
        largest = max_u64(largest, bytes);
    }
    return largest;
}

/* Adds a layer to the class of about this slot size, or to a new one, and returns the class. */
static uint32_t join_class(ExpertLayout *layout, size_t bytes) {
    uint32_t index = 0;
    for (; index < layout->class_count; index++) {
        size_t other = layout->classes[index].slot_bytes;
        if (max_u64(bytes, other) - min_u64(bytes, other) <= bytes / CLASS_TOLERANCE + DIRECT_ALIGNMENT)
            break;
    }
    if (index == layout->class_count)
        layout->class_count++;
    layout->classes[index].slot_bytes = max_u64(layout->classes[index].slot_bytes, bytes);
    layout->classes[index].layers++;
    return index;
}

Status layout_init(ExpertLayout *layout, CacheShape shape, const LayerExperts *layers) {
    *layout = (ExpertLayout){.shape = shape,
                             .layers = layers,
                             .layer_classes = calloc(shape_all_layers(shape) + 1, sizeof(uint32_t)),
                             .classes = calloc(shape_all_layers(shape) + 1, sizeof(SizeClass))};
    if (!layout->layer_classes || !layout->classes) {
        layout_release(layout);
        return FAIL_NO_MEMORY();
    }
    for (uint32_t layer = 0; layer < shape_all_layers(shape); layer++) {
        uint32_t original = shape_original_layer(shape, layer);
        layout->layer_classes[layer] = original == layer ? join_class(layout, layer_slot_bytes(layout, layer))
                                                         : layout->layer_classes[original];
    }
    layout->smallest_slot = layout->classes[0].slot_bytes;
    for (uint32_t i = 0; i < layout->class_count; i++) {
        layout->largest_slot = max_u64(layout->largest_slot, layout->classes[i].slot_bytes);
        layout->smallest_slot = min_u64(layout->smallest_slot, layout->classes[i].slot_bytes);
    }
    return STATUS_OK;
}

void layout_release(ExpertLayout *layout) {
    free(layout->layer_classes);
    free(layout->classes);
    *layout = (ExpertLayout){0};
}

static uint32_t slabs_for_all(const ExpertLayout *layout, size_t slab_bytes) {
    uint32_t slabs = 0;
    for (const SizeClass *size = layout->classes; size < layout->classes + layout->class_count; size++)
        slabs += divide_up((uint64_t)size->layers * layout->shape.experts, slab_bytes / size->slot_bytes);
    return slabs;
}

/* Returns how many slabs hold one token's experts of the largest class. */
static uint32_t least_slabs(const ExpertLayout *layout, size_t slab_bytes) {
    return divide_up(layout->shape.top_k, slab_bytes / layout->largest_slot);
}

uint32_t layout_slabs_for_slots(const ExpertLayout *layout, size_t slab_bytes, uint32_t slots) {
    if (layout->class_count == 0)
        return 0;
    uint64_t slabs =
        divide_up((uint64_t)slots * slabs_for_all(layout, slab_bytes), layout_expert_count(layout));
    return max_u64(slabs, least_slabs(layout, slab_bytes));
}

uint32_t layout_slots_in_slabs(const ExpertLayout *layout, size_t slab_bytes, uint32_t slabs) {
    uint32_t all = slabs_for_all(layout, slab_bytes);
    return all == 0 ? 0 : min_u64(slabs, all) * layout_expert_count(layout) / all;
}

uint32_t layout_slabs_for_any_slots(const ExpertLayout *layout, size_t slab_bytes, uint32_t slots) {
    if (layout->class_count == 0)
        return 0;
    uint64_t slabs = divide_up(slots, slab_bytes / layout->largest_slot) + layout->class_count - 1;
    return min_u64(slabs, slabs_for_all(layout, slab_bytes));
}
