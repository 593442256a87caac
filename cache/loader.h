/* Reads whole experts into their slots, a request for each run of adjacent extents. The early extents never
 * share one with the rest. */
#ifndef CACHE_LOADER_H
#define CACHE_LOADER_H

#include "cache/layout.h"
#include "io/queue/queue.h"

typedef struct Loader Loader;

typedef struct Load {
    ExpertKey key;
    uint32_t tag;                    /* the caller's */
    uint32_t pending, pending_early; /* requests yet to come back */
    bool cancelled;                  /* some part will never be read */
    const ReadRequest *failure;

    Loader *loader;
    struct Load *next_spare;
    uint32_t request_count; /* 0 for a spare load */
    uint32_t early_count;
    ReadRequest requests[MAX_EXPERT_EXTENTS];
} Load;

/* Called from within read_queue_advance when the last request is back. The load ends when it returns. */
typedef void LoadEnded(void *owner, const Load *load);

Status loader_create(const ExpertLayout *layout, ReadQueue *queue, uint32_t capacity, LoadEnded *ended,
                     void *owner, Loader **out);
size_t loader_bytes(const ExpertLayout *layout, uint32_t capacity);
void loader_destroy(Loader *loader);

uint32_t loader_active(const Loader *loader);
/* Fewer than `capacity` loads must be active. */
void loader_start(Loader *loader, ExpertKey key, uint8_t *slot, ReadUrgency urgency, uint32_t tag);
/* NULL unless the expert is being read. */
Load *loader_find(const Loader *loader, ExpertKey key);
/* Cancels every load and waits for it to end. */
void loader_abandon_all(Loader *loader);

/* Whether the gate and up matrices can be used already, while the down matrix is still being read. */
bool load_has_early_extents(const Load *load);

void load_promote(Load *load);
/* Stops the load short, unless all of it is already with the disk. */
void load_cancel(Load *load);
/* Likewise, and spares whatever checks it has left. */
void load_discard(Load *load);
/* Of the expert's own bytes, without the padding. */
uint64_t load_bytes_issued(const Load *load);
uint64_t load_bytes_landed(const Load *load);

/* Reads one expert outside the cache, and waits for it. `slot` is as large as one of the layer's, and
 * `extents` receives where the parts lie in it. */
Status expert_read(ReadQueue *queue, const LayerExperts *layer, uint32_t expert, uint8_t *slot,
                   const uint8_t *extents[MAX_EXPERT_EXTENTS]);

#endif
