/* What the files of the VRAM cache share. */
#ifndef CACHE_VRAM_VRAM_CACHE_STATE_H
#define CACHE_VRAM_VRAM_CACHE_STATE_H

#include "cache/vram/vram_cache.h"
#include "cache/vram/vram_link.h"
#include "io/base/basics.h"

/* Background copies stop at this many transfers, since an upload that a layer waits for queues behind them.
 */
enum { MAX_BACKGROUND = 4 };

struct VramCache {
    const ExpertLayout *layout;
    VramOptions options;
    Gpu *gpu;
    ExpertCache *ram;
    Slots *slots;
    VramLink link;
    VramCounters counters;
    double cpu_seconds_per_work;

    /* The current layer. */
    uint32_t layer;
    uint16_t *chosen; /* its hits first */
    uint32_t chosen_count, hit_count, hits_taken;

    bool decoding; /* an expert is being admitted between two tokens of a reply, so no copy may block */
    bool is_full;  /* the last expert that asked for a free slot got none */
    uint32_t upload_half;
    GpuMark before_last_upload;

    /* The experts of the next layer, or else of this one, that were uploaded ahead of it. */
    ExpertKey staged[MAX_ARRIVALS];
    uint32_t staged_count;
    GpuMark staged_done;

    SlotTable table;
    bool frozen;
    ExpertKey waiting[MAX_BACKGROUND]; /* for promotion at the thaw, the most valuable first */
    uint32_t waiting_count;
    double gain_of_bus;
};

static inline ExpertKey vram_key(const VramCache *vram, uint32_t expert) {
    return shape_key(vram->layout->shape, vram->layer, expert);
}

/* Returns whether the current layer needs the expert. */
bool vram_is_chosen(const VramCache *vram, ExpertKey key);
/* Unpins the current layer's slots, which may be overwritten once its kernels have run. */
void vram_end_layer(VramCache *vram);
/* Describes an expert of the current layer that lies at `slot`. */
Arrival vram_arrival_at(const VramCache *vram, uint16_t expert, uint8_t *slot);
/* Returns a VRAM slot for the expert, or NULL if it is not worth one. A prompt passes through most
 * experts, so prefill only fills slots that are free, unless the layer will run again for more of the prompt.
 */
uint8_t *vram_admit(VramCache *vram, ExpertKey key, bool decoding);
/* Starts copying an expert from RAM to a slot, if it is worth one. */
void vram_start_promotion(VramCache *vram, ExpertKey key, bool decoding);
/* Keeps the expert in the list for the thaw, if it is among the most valuable so far. */
void vram_wait_for_thaw(VramCache *vram, ExpertKey key);

#endif
