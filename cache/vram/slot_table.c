#include "cache/vram/slot_table.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "kernels/gpu_graph.h"

size_t slot_table_bytes(const ExpertLayout *layout) {
    return round_up(layout_key_count(layout) * sizeof(uint8_t *), DIRECT_ALIGNMENT);
}

Status slot_table_init(SlotTable *table, const ExpertLayout *layout, uint8_t *vram) {
    *table = (SlotTable){.layout = layout, .vram = vram, .uploaded = calloc(1, slot_table_bytes(layout))};
    return table->uploaded ? STATUS_OK : FAIL_NO_MEMORY();
}

void slot_table_release(SlotTable *table) {
    free((void *)table->uploaded);
}

const DeviceMemory *slot_table_of_layer(const SlotTable *table, uint32_t layer) {
    return (const DeviceMemory *)(table->vram +
                                  shape_key(table->layout->shape, layer, 0) * sizeof(uint8_t *));
}

void slot_table_update(SlotTable *table, Gpu *gpu, const Slots *slots) {
    uint32_t experts = table->layout->shape.experts;
    for (ExpertKey first = 0; first < layout_key_count(table->layout); first += experts) {
        bool changed = !table->filled;
        for (ExpertKey key = first; key < first + experts; key++) {
            const uint8_t *slot = slots_find(slots, key);
            if (slot != table->uploaded[key])
                changed = true;
            table->uploaded[key] = slot;
        }
        if (changed)
            slot_table_set(gpu, (DeviceMemory *)table->vram, first, table->uploaded + first, experts);
    }
    table->filled = true;
}
