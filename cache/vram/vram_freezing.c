/* Keeps the VRAM slots still while the GPU runs a recorded token from its own table of them. */
#include "cache/vram/vram_cache_state.h"

void vram_wait_for_thaw(VramCache *vram, ExpertKey key) {
    const Policy *policy = expert_cache_policy(vram->ram);
    uint32_t place = vram->waiting_count;
    vram->waiting_count = min_u64(place + 1, MAX_BACKGROUND);
    for (; place > 0 && policy_worth(policy, vram->waiting[place - 1]) < policy_worth(policy, key); place--)
        if (place < MAX_BACKGROUND)
            vram->waiting[place] = vram->waiting[place - 1];
    if (place < MAX_BACKGROUND)
        vram->waiting[place] = key;
}

void vram_cache_freeze(VramCache *vram) {
    if (vram->chosen_count > 0)
        vram_end_layer(vram);
    vram_cache_finish_copies(vram);
    slot_table_update(&vram->table, vram->gpu, vram->slots);
    vram->frozen = true;
    vram->waiting_count = 0;
    vram->staged_count = 0;
}

void vram_cache_thaw(VramCache *vram) {
    vram->frozen = false;
    for (const ExpertKey *key = vram->waiting; key < vram->waiting + vram->waiting_count; key++)
        if (expert_cache_holds(vram->ram, *key) && !vram_cache_holds(vram, *key) &&
            !link_find(&vram->link, *key))
            vram_start_promotion(vram, *key, true);
}

LayerTable vram_cache_layer_table(const VramCache *vram, uint32_t layer) {
    LayerTable table = {.slots = slot_table_of_layer(&vram->table, layer)};
    link_find_extents(&vram->link, shape_key(vram->layout->shape, layer, 0), vram->options.upload_memory,
                      table.extents);
    return table;
}
