/* Reads whole experts into their slots, with one request for each run of adjacent extents. An expert's
 * early extents (its gate and up matrices) never share a request with the rest, so that they can be used
 * first. */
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
/* Returns the expert's load, or NULL if it is not being read. */
Load *loader_find(const Loader *loader, ExpertKey key);
/* Cancels every load and waits for it to end. */
void loader_abandon_all(Loader *loader);

/* Whether the gate and up matrices can be used already, while the down matrix is still being read. */
bool load_has_early_extents(const Load *load);

/* Gives the load the urgency of a demand. */
void load_promote(Load *load);
/* Stops the load short, unless all of it is already with the disk. */
void load_cancel(Load *load);
/* Cancels the load likewise, and also skips the checksums that it has yet to verify. */
void load_discard(Load *load);
/* These count the expert's own bytes, without padding, that have been sent to the disk and that have
 * arrived. */
uint64_t load_bytes_issued(const Load *load);
uint64_t load_bytes_landed(const Load *load);

/* Reads one expert outside the cache, and waits for it. `slot` is as large as one of the layer's, and
 * `extents` receives where the parts lie in it. */
Status expert_read(ReadQueue *queue, const LayerExperts *layer, uint32_t expert, uint8_t *slot,
                   const uint8_t *extents[MAX_EXPERT_EXTENTS]);

#endif
