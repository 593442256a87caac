/* The tier above the RAM slots: experts in the GPU's memory, chosen by the same policy.
 *
 * It follows the RAM cache from layer to layer by itself. The caller launches the layer's hits, and gives
 * each of the RAM cache's arrivals either to `upload` or, having chosen the CPU for it, to `promote`. Copies
 * run on a queue of their own, and wait there for the kernels that read what they overwrite. */
#ifndef CACHE_VRAM_VRAM_CACHE_H
#define CACHE_VRAM_VRAM_CACHE_H

#include "cache/serving.h"
#include "cache/upper_tier.h"
#include "cache/vram/slot_table.h"
#include "cache/vram/vram_share.h"
#include "cache/warming.h"
#include "kernels/gpu.h"

typedef struct VramCache VramCache;

typedef struct {
    Gpu *gpu;
    uint32_t slots;
    PolicyKind policy;
    bool exclusive;          /* a promoted expert gives up its RAM slot */
    uint32_t upload_experts; /* at once, from 1 to MAX_ARRIVALS */
    uint8_t *upload_memory;  /* vram_cache_upload_bytes of VRAM */
    Region pinned;           /* of the RAM slots; a copy from or to the others blocks the host */
} VramOptions;

typedef struct {
    uint64_t uploads, cpu_uses, promotions, demotions;
} VramCounters;

/* Returns the VRAM that the cache needs beside its slots: for uploads, and then for the slot table. */
static inline size_t vram_cache_upload_bytes(const ExpertLayout *layout, uint32_t upload_experts) {
    return upload_experts > 0 ? 2 * (size_t)upload_experts * layout->largest_slot + slot_table_bytes(layout)
                              : 0;
}

/* Returns the bytes of RAM that the cache's metadata takes. */
size_t vram_cache_bytes(const ExpertLayout *layout, ArenaShape arena);
/* Creates an arena in VRAM, whose slots may be moved while kernels are queued. */
Status vram_arena_create(Gpu *gpu, ArenaShape shape, uint8_t *memory, Arena **arena);
/* The layout, the arena and the RAM cache must outlive the new cache. */
Status vram_cache_create(const ExpertLayout *layout, Arena *arena, ExpertCache *ram, VramOptions options,
                         VramCache **out);
void vram_cache_destroy(VramCache *vram);

/* Returns the size of one expert of the current layer. */
uint64_t vram_cache_expert_bytes(const VramCache *vram);
/* Whether every expert of the current layer is a hit. */
bool vram_cache_has_all(const VramCache *vram);
/* Hands out up to `most` hits, with VRAM addresses, for kernels queued before the next layer begins. */
uint32_t vram_cache_take_hits(VramCache *vram, Arrival *arrivals, uint32_t most);

/* Whether a whole arrival can be copied without blocking the host, which has experts of its own to run. */
bool vram_cache_is_pinned(const VramCache *vram, const Arrival *arrival);
/* Starts copying whole arrivals over, and gives them VRAM addresses, for kernels queued before the next
 * upload. They may be released at once. Returns how many of the first it took. */
uint32_t vram_cache_upload(VramCache *vram, Arrival *arrivals, uint32_t count, bool decoding);
/* Starts moving a whole arrival to VRAM, if it is pinned and worth a slot, and the bus has time. */
void vram_cache_promote(VramCache *vram, const Arrival *arrival, bool decoding);

/* Starts uploading those of the next layer's experts that are in RAM alone and are likeliest to be chosen. */
void vram_cache_stage_next_layer(VramCache *vram);
/* Hands out those of them that the current layer has chosen, as `upload` does. The RAM cache hands them out
 * too. Call it before the layer's first upload. */
uint32_t vram_cache_take_staged(VramCache *vram, Arrival arrivals[MAX_ARRIVALS]);

/* Starts dividing a set of arrivals between the CPU and the bus, from their speeds so far. */
WorkShare vram_cache_start_share(VramCache *vram);
/* Updates the CPU's speed from the time that its part took. */
void vram_cache_end_share(VramCache *vram, const WorkShare *share, double cpu_seconds);

/* While the cache is frozen, no slot changes and the GPU's slot table is true, so the GPU can run hits
 * without the host. Nothing may be uploaded then, and promotions wait for the thaw. The compute queue must be
 * idle at the thaw. */
void vram_cache_freeze(VramCache *vram);
void vram_cache_thaw(VramCache *vram);
/* Returns the seconds that the bus has lately saved a decoded token in one layer, or would have. */
double vram_cache_gain_of_bus(const VramCache *vram);

typedef struct {
    const DeviceMemory *slots;            /* the layer's part of the slot table */
    uint8_t *extents[MAX_EXPERT_EXTENTS]; /* of an expert in some slot, which starts at the first */
} LayerTable;

LayerTable vram_cache_layer_table(const VramCache *vram, uint32_t layer);

/* Waits for every copy, so that RAM may be pinned or unpinned. */
void vram_cache_finish_copies(VramCache *vram);
/* Tells the cache which RAM is pinned now. */
void vram_cache_set_pinned(VramCache *vram, Region pinned);

/* Fills both tiers' free slots, the most used experts in VRAM. `on_gpu` has an entry for each MoE layer. */
Status vram_cache_fill(VramCache *vram, const bool *on_gpu, const Observer *observer);
bool vram_cache_holds(const VramCache *vram, ExpertKey key);
const VramCounters *vram_cache_counters(const VramCache *vram);

#endif
