/* Takes experts that have no VRAM slot to the GPU for one use, when their layer asks or ahead of it. */
#include "cache/vram/vram_cache_state.h"

/* An uploaded expert that is worth a slot need not cross the bus again. */
static void keep_upload(VramCache *vram, ExpertKey key, const uint8_t *uploaded, bool decoding) {
    const ExpertLayout *layout = vram->layout;
    uint8_t *slot = vram_admit(vram, key, decoding);
    if (slot)
        vram->gpu->ops->copy_within(vram->gpu, GPU_COPY, (DeviceMemory *)slot, (const DeviceMemory *)uploaded,
                                    layout->classes[layout->layer_classes[vram->layer]].slot_bytes);
    link_add(&vram->link, key, slot ? TRANSFER_PROMOTION : TRANSFER_UPLOAD);
}

/* The upload memory has two halves: one is filled while kernels read the other. */
static uint8_t *upload_place(const VramCache *vram, uint32_t index) {
    size_t place = (size_t)vram->upload_half * vram->options.upload_experts + index;
    return vram->options.upload_memory + place * vram->layout->largest_slot;
}

static void switch_upload_half(VramCache *vram) {
    Gpu *gpu = vram->gpu;
    vram->upload_half ^= 1;
    vram->staged_count = 0;
    /* One upload stays queued behind the one in progress; more would only hold RAM slots. */
    link_retire(&vram->link, vram->options.upload_experts + MAX_BACKGROUND);
    gpu->ops->hold_until(gpu, GPU_COPY, vram->before_last_upload);
    vram->before_last_upload = gpu->ops->mark(gpu, GPU_COMPUTE);
}

static void copy_to_upload_place(VramCache *vram, ExpertKey key, uint32_t index) {
    uint8_t *extents[MAX_EXPERT_EXTENTS];
    expert_cache_hold(vram->ram, key, extents);
    link_copy_in(&vram->link, key, upload_place(vram, index), (const uint8_t *const *)extents);
}

uint32_t vram_cache_upload(VramCache *vram, Arrival *arrivals, uint32_t count, bool decoding) {
    Gpu *gpu = vram->gpu;
    count = min_u64(count, vram->options.upload_experts);
    switch_upload_half(vram);
    for (uint32_t i = 0; i < count; i++) {
        copy_to_upload_place(vram, vram_key(vram, arrivals[i].expert), i);
        arrivals[i] = vram_arrival_at(vram, arrivals[i].expert, upload_place(vram, i));
    }
    gpu->ops->hold_until(gpu, GPU_COMPUTE, gpu->ops->mark(gpu, GPU_COPY));
    for (uint32_t i = 0; i < count; i++)
        keep_upload(vram, vram_key(vram, arrivals[i].expert), upload_place(vram, i), decoding);
    vram->counters.uploads += count;
    return count;
}

/* Finds the layer's expert that is worth most, of those that RAM alone holds and that are not on their way.
 */
static bool find_likeliest(const VramCache *vram, uint32_t layer, ExpertKey *likeliest) {
    const Policy *policy = expert_cache_policy(vram->ram);
    uint32_t experts = vram->layout->shape.experts;
    double most = -1;
    ExpertKey first = shape_key(vram->layout->shape, layer, 0);
    for (ExpertKey key = first; key < first + experts; key++) {
        if (policy_worth(policy, key) <= most || vram_cache_holds(vram, key) ||
            !expert_cache_holds(vram->ram, key) || link_find(&vram->link, key))
            continue;
        most = policy_worth(policy, key);
        *likeliest = key;
    }
    return most >= 0;
}

void vram_cache_stage_next_layer(VramCache *vram) {
    uint32_t layer = vram->layer + 1;
    ExpertKey key = 0;
    /* While VRAM has free slots, a plain upload is better, since the expert then stays. */
    if (layer >= vram->layout->shape.layers || !vram->is_full || !find_likeliest(vram, layer, &key))
        return;
    switch_upload_half(vram);
    while (vram->staged_count < vram->options.upload_experts && find_likeliest(vram, layer, &key)) {
        copy_to_upload_place(vram, key, vram->staged_count);
        link_add(&vram->link, key, TRANSFER_UPLOAD);
        vram->staged[vram->staged_count++] = key;
    }
    vram->staged_done = vram->gpu->ops->mark(vram->gpu, GPU_COPY);
}

uint32_t vram_cache_take_staged(VramCache *vram, Arrival arrivals[MAX_ARRIVALS]) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < vram->staged_count; i++)
        if (vram_is_chosen(vram, vram->staged[i]))
            arrivals[count++] =
                vram_arrival_at(vram, vram->staged[i] % vram->layout->shape.experts, upload_place(vram, i));
    if (count > 0)
        vram->gpu->ops->hold_until(vram->gpu, GPU_COMPUTE, vram->staged_done);
    vram->staged_count = 0;
    vram->counters.uploads += count;
    return count;
}
