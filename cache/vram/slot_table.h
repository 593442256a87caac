/* The GPU's own copy of which expert lies in which VRAM slot, for the tokens that it decodes by itself. */
#ifndef CACHE_VRAM_SLOT_TABLE_H
#define CACHE_VRAM_SLOT_TABLE_H

#include "cache/slots.h"
#include "kernels/gpu.h"

typedef struct {
    const ExpertLayout *layout;
    uint8_t *vram;
    const void **uploaded; /* by key, what the GPU has */
    bool filled;
} SlotTable;

/* Returns its size, which is the same in VRAM and in RAM. */
size_t slot_table_bytes(const ExpertLayout *layout);
Status slot_table_init(SlotTable *table, const ExpertLayout *layout, uint8_t *vram);
void slot_table_release(SlotTable *table);
/* Uploads the layers whose slots have changed, in the order of the compute queue. */
void slot_table_update(SlotTable *table, Gpu *gpu, const Slots *slots);
const DeviceMemory *slot_table_of_layer(const SlotTable *table, uint32_t layer);

#endif
