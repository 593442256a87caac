#include "cache/vram/vram_link.h"

#include "io/base/basics.h"

enum { EXTENT_ALIGNMENT = 256 };

/* A bus that idles slows down, so its rate is followed rather than measured once. */
#define NEW_RATE_WEIGHT 0.1

static uint32_t extent_count(const VramLink *link, ExpertKey key) {
    return layout_layer(link->layout, key)->extent_count;
}

void link_find_extents(const VramLink *link, ExpertKey key, uint8_t *slot,
                       uint8_t *extents[MAX_EXPERT_EXTENTS]) {
    for (uint32_t i = 0; i < extent_count(link, key); i++) {
        extents[i] = slot;
        slot += round_up(layout_extents(link->layout, key)[i].length, EXTENT_ALIGNMENT);
    }
}

void link_copy_in(VramLink *link, ExpertKey key, uint8_t *slot, const uint8_t *const *extents) {
    Gpu *gpu = link->gpu;
    uint8_t *to[MAX_EXPERT_EXTENTS];
    link_find_extents(link, key, slot, to);
    bool timed = link->timed_bytes == 0;
    if (timed)
        link->timed_from = gpu->ops->timed_mark(gpu, GPU_COPY);
    for (uint32_t i = 0; i < extent_count(link, key); i++)
        gpu->ops->copy_in(gpu, GPU_COPY, (DeviceMemory *)to[i], extents[i],
                          layout_extents(link->layout, key)[i].length);
    if (timed) {
        link->timed_to = gpu->ops->timed_mark(gpu, GPU_COPY);
        link->timed_bytes = layout_expert_bytes(link->layout, key);
    }
}

void link_copy_out(VramLink *link, ExpertKey key, uint8_t *const *extents, uint8_t *slot) {
    uint8_t *from[MAX_EXPERT_EXTENTS];
    link_find_extents(link, key, slot, from);
    for (uint32_t i = 0; i < extent_count(link, key); i++)
        link->gpu->ops->copy_out(link->gpu, GPU_COPY, extents[i], (DeviceMemory *)from[i],
                                 layout_extents(link->layout, key)[i].length);
}

void link_add(VramLink *link, ExpertKey key, TransferKind kind) {
    if (link->count == MAX_TRANSFERS)
        link_retire(link, MAX_TRANSFERS - 1);
    GpuMark done = link->gpu->ops->mark(link->gpu, GPU_COPY);
    link->transfers[(link->first + link->count) % MAX_TRANSFERS] =
        (VramTransfer){.key = key, .kind = kind, .done = done};
    link->count++;
    link->bytes += layout_expert_bytes(link->layout, key);
}

const VramTransfer *link_find(const VramLink *link, ExpertKey key) {
    for (uint32_t i = 0; i < link->count; i++)
        if (link->transfers[(link->first + i) % MAX_TRANSFERS].key == key)
            return &link->transfers[(link->first + i) % MAX_TRANSFERS];
    return NULL;
}

static void finish_timing(VramLink *link) {
    Gpu *gpu = link->gpu;
    if (link->timed_bytes == 0 || !gpu->ops->reached(gpu, link->timed_to))
        return;
    double rate =
        gpu->ops->seconds_between(gpu, link->timed_from, link->timed_to) / (double)link->timed_bytes;
    if (rate > 0)
        link->seconds_per_byte +=
            (rate - link->seconds_per_byte) * (link->seconds_per_byte > 0 ? NEW_RATE_WEIGHT : 1);
    link->timed_bytes = 0;
}

void link_retire(VramLink *link, uint32_t most_left) {
    Gpu *gpu = link->gpu;
    while (link->count > 0) {
        VramTransfer oldest = link->transfers[link->first];
        /* The GPU keeps a failure, and the pass reports it when it ends. */
        if (link->count > most_left)
            (void)gpu->ops->wait_for(gpu, oldest.done);
        else if (!gpu->ops->reached(gpu, oldest.done))
            break;
        link->first = (link->first + 1) % MAX_TRANSFERS;
        link->count--;
        link->bytes -= layout_expert_bytes(link->layout, oldest.key);
        link->landed(link->owner, oldest);
    }
    finish_timing(link);
}
