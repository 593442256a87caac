/* What lies beneath a file whose bytes are kept in segments: each has its own place, checksum and codec
 * in one or more identical copies. Whoever reads such a file gets only bytes that have been checked.
 *
 * One thread at a time reads through a map. */
#ifndef IO_SEGMENTS_H
#define IO_SEGMENTS_H

#include "io/base/basics.h"
#include "io/mirrors.h"

typedef enum { CODEC_NONE, CODEC_ZSTD, CODEC_COUNT } Codec;

typedef struct {
    uint64_t start;    /* in the file that the segments make up */
    uint64_t offset;   /* in each copy: aligned, and followed by zeros up to the next aligned offset */
    uint64_t checksum; /* of the stored bytes */
    uint32_t length, stored_length;
    uint16_t layer, expert; /* for messages */
    Codec codec;
} Segment;

struct SegmentMap {
    Segment *segments; /* by start, from 0 and without gaps */
    size_t count;
    Copies copies;

    /* segments_seal sets the members below. */
    uint64_t size;
    uint32_t longest, longest_compressed;
    uint32_t *landmarks; /* the segment at each multiple of `landmark_step` */
    uint64_t landmark_step;
    uint32_t users;
};

/* Creates a map with room for `count` segments. The caller is its only user so far. */
Status segments_create(size_t count, SegmentMap **out);
/* Gives the segments their starts. Call it once their lengths are filled in. */
Status segments_seal(SegmentMap *map);
/* The last user frees the map and closes its copies. */
void segments_release(SegmentMap *map);

/* Returns the segment that holds the byte `at`, which must be below map->size. */
const Segment *segments_find(const SegmentMap *map, uint64_t at);
/* Returns the memory needed to read the whole segments that cover a range, each to an aligned address. */
size_t segments_span(const SegmentMap *map, uint64_t start, uint64_t length);
Status segments_read(SegmentMap *map, uint64_t start, void *data, size_t size);

static inline size_t segment_room(const Segment *segment) {
    return round_up(segment->length, DIRECT_ALIGNMENT);
}

static inline size_t segment_stored_room(const Segment *segment) {
    return round_up(segment->stored_length, DIRECT_ALIGNMENT);
}

/* Computes XXH3, with the widest vectors that this processor has. */
uint64_t segment_checksum(const void *data, size_t size);
Status segment_fail_damaged(const Segment *segment, const File *copy);

/* What one thread needs to decompress. It holds nothing for a map without compression. */
typedef struct {
    struct ZSTD_DCtx_s *context;
    uint8_t *staging;
} Unpacker;

Status unpacker_init(Unpacker *unpacker, const SegmentMap *map);
size_t unpacker_bytes(const SegmentMap *map);
void unpacker_release(Unpacker *unpacker);
/* Checks the stored bytes at `data` and turns them into the segment's own, in place. False if damaged. */
bool segment_unpack(const Segment *segment, uint8_t *data, const Unpacker *unpacker);

#endif
