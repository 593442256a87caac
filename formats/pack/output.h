/* The files that a pack is written to. Each has a temporary name, under a lock, until all are whole. */
#ifndef FORMATS_PACK_OUTPUT_H
#define FORMATS_PACK_OUTPUT_H

#include <limits.h>

#include "formats/pack/format.h"

typedef struct {
    const char *path;
    char partial[PATH_MAX];
    File file; /* the partial file, for reading back too */
} OutputCopy;

typedef struct {
    OutputCopy copies[MAX_COPIES];
    uint32_t count;
} PackOutput;

/* Refuses a path that is one of the source's files, or any other file but a pack or an empty one. Close
 * the output on failure too. */
Status pack_output_open(PackOutput *output, const char *const *paths, size_t count,
                        const ModelSource *source);
/* Refuses disks that lack room for `least` bytes a copy, and warns of those that lack it for `most`. */
Status pack_output_reserve(PackOutput *output, uint64_t least, uint64_t most);
/* These apply to every copy. */
Status pack_output_write(PackOutput *output, uint64_t offset, const void *data, size_t size);
Status pack_output_sync(PackOutput *output);
Status pack_output_truncate(PackOutput *output, uint64_t size);
/* Frees the range's blocks, if the file system supports holes. Its bytes are then unspecified. */
void pack_output_discard(PackOutput *output, uint64_t offset, uint64_t size);
/* These tell whether the segment matches its checksum and its padding is zero, in one copy or in all. The
 * segment is read into `buffer`. */
bool output_copy_holds(const OutputCopy *copy, const PackSegment *record, uint8_t *buffer);
bool pack_output_holds(const PackOutput *output, const PackSegment *record, uint8_t *buffer);
/* Syncs the copies and gives them their names. */
Status pack_output_commit(PackOutput *output);
/* Unless `keep`, removes whatever has not been committed. */
void pack_output_close(PackOutput *output, bool keep);

#endif
