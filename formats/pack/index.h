/* Reads a pack's header and index, trusting neither. */
#ifndef FORMATS_PACK_INDEX_H
#define FORMATS_PACK_INDEX_H

#include "formats/pack/format.h"

/* A tensor, or an attached file, which has only a name and data. Its extent has no file: it is a range of
 * what the segments make up. */
typedef struct {
    bool is_file;
    Tensor tensor;
} IndexEntry;

typedef struct {
    IndexEntry *entries; /* in the order of their ranges */
    size_t entry_count;
    char *names;
    SegmentMap *map; /* sealed, with no copies yet */
} PackIndex;

/* Reads and checks the header, and checks that the file has the size which the header states. */
Status pack_read_header(const File *file, PackHeader *header);
/* On failure there is nothing to release. */
Status pack_read_index(const File *file, const PackHeader *header, PackIndex *index);
void pack_index_release(PackIndex *index);

#endif
