/* A large file while it arrives, in ranges of equal size that fill in any order. It lies beside the blobs:
 *
 *   ID.offload.incomplete   the content, with holes
 *   ID.ranges.incomplete    native 64-bit numbers: the size of a range, then the bytes received of each
 *
 * ID.incomplete is never written, since other programs take that to be a prefix with no holes and append to
 * it. One that is found is taken over. The caller holds the blob's lock, and keeps threads apart. */
#ifndef FORMATS_HUB_PARTIAL_H
#define FORMATS_HUB_PARTIAL_H

#include "formats/hub/repository.h"

typedef struct {
    char blob[PATH_MAX], content_path[PATH_MAX], record_path[PATH_MAX], prefix_path[PATH_MAX];
    int fd; /* of the content; -1 until partial_open */
    uint64_t size, range_bytes;
    size_t range_count;
    uint64_t *received; /* for each range, counted from its start */
    bool from_prefix;   /* what has been received is in ID.incomplete */
} PartialFile;

/* Finds what earlier runs left, and changes nothing on disk. Call partial_release on failure too. */
Status partial_find(const Repository *repository, const RepositoryFile *file, PartialFile *partial);
/* Opens the content for reading and writing. */
Status partial_open(PartialFile *partial);
void partial_release(PartialFile *partial);

uint64_t partial_range_end(const PartialFile *partial, size_t range);
/* Returns the offset of the first byte that a range lacks, which is its end if it is whole. */
uint64_t partial_range_position(const PartialFile *partial, size_t range);
uint64_t partial_received_bytes(const PartialFile *partial);
/* Returns the number of bytes before the first hole. */
uint64_t partial_prefix_bytes(const PartialFile *partial);

/* Records a copy of `received` for the next run, once the content that it counts is on disk. */
Status partial_save(const PartialFile *partial, const uint64_t *received);
/* Forgets and frees all that has been received. */
Status partial_clear(PartialFile *partial);
/* Deletes the files. */
void partial_remove(const PartialFile *partial);
/* Makes the content, which the caller has checked, the blob. */
Status partial_commit(const PartialFile *partial);

#endif
