/* Turns any model that the runtime can run into a pack. */
#ifndef RUNTIME_PACKER_PACKER_H
#define RUNTIME_PACKER_PACKER_H

#include "formats/pack/pack.h"
#include "runtime/packer/contents.h"

typedef struct {
    const char *source;
    const char *const *paths; /* of the pack, then of its mirrors; at most MAX_COPIES */
    size_t path_count;
    PackTypes types;
    bool compress;
    uint32_t threads;
    const Observer *observer; /* progress is STAGE_LOAD, in bytes before compression */
} PackRequest;

Status pack_create(const PackRequest *request, PackSummary *summary);

#endif
