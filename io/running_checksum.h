/* The segment_checksum of some bytes, which threads advance as they come to read them. */
#ifndef IO_RUNNING_CHECKSUM_H
#define IO_RUNNING_CHECKSUM_H

#include <stdatomic.h>
#include <stdbool.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "io/xxh3_blocks.h"

typedef struct {
    XXH3_state_t state;
    HashBlocks *hash_blocks;
    const uint8_t *data;
    uint32_t length;
    uint32_t blocks, hashed; /* the library takes the bytes after these, at the end */
    atomic_uint reached;     /* the most blocks that any thread has read */
    atomic_bool busy;        /* guards the state, `hashed` and `seconds` */
    double seconds;
} RunningChecksum;

void running_checksum_start(RunningChecksum *sum, HashBlocks *hash_blocks, const uint8_t *data,
                            uint32_t length);
/* Hashes up to the end of the range, if that overlaps the data. It never waits: a thread that finds another
 * at work leaves its part to that one. */
void running_checksum_advance(RunningChecksum *sum, const uint8_t *bytes, size_t count);
/* Ends it, once no thread advances it any more. False also if none has come near the end. */
bool running_checksum_matches(RunningChecksum *sum, uint64_t expected);

#endif
