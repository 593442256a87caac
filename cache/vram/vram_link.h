/* Tracks the experts that are being copied between RAM and VRAM, oldest first, and measures the bus's
 * speed. */
#ifndef CACHE_VRAM_VRAM_LINK_H
#define CACHE_VRAM_VRAM_LINK_H

#include "cache/layout.h"
#include "kernels/gpu.h"

typedef enum {
    TRANSFER_UPLOAD,    /* for one use */
    TRANSFER_PROMOTION, /* into a VRAM slot */
    TRANSFER_DEMOTION,  /* into a RAM slot */
} TransferKind;

typedef struct {
    ExpertKey key;
    TransferKind kind;
    GpuMark done;
} VramTransfer;

enum { MAX_TRANSFERS = 64 };

/* Starts zeroed but for its first four members. */
typedef struct {
    Gpu *gpu;
    const ExpertLayout *layout;
    void (*landed)(void *owner, VramTransfer transfer);
    void *owner;

    VramTransfer transfers[MAX_TRANSFERS];
    uint32_t first, count;
    uint64_t bytes; /* of the transfers in flight */

    double seconds_per_byte; /* 0 until it has been measured */
    GpuMark timed_from, timed_to;
    uint64_t timed_bytes; /* between those marks; 0 if nothing is being timed */
} VramLink;

/* In VRAM an expert's extents follow each other from the start of its slot, each aligned. */
void link_find_extents(const VramLink *link, ExpertKey key, uint8_t *slot,
                       uint8_t *extents[MAX_EXPERT_EXTENTS]);

/* These queue copies, whose memory is in use until a later link_add of the expert has landed. */
void link_copy_in(VramLink *link, ExpertKey key, uint8_t *slot, const uint8_t *const *extents);
void link_copy_out(VramLink *link, ExpertKey key, uint8_t *const *extents, uint8_t *slot);
/* Records a transfer that ends with the copies queued so far. If there is no room, it first waits for the
 * oldest. */
void link_add(VramLink *link, ExpertKey key, TransferKind kind);

/* NULL unless the expert is on its way. */
const VramTransfer *link_find(const VramLink *link, ExpertKey key);
/* Reports every transfer that has landed, waiting until at most `most_left` have not. */
void link_retire(VramLink *link, uint32_t most_left);

#endif
