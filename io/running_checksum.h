/* The segment_checksum of some bytes, which threads advance as they come to read them. */
#ifndef IO_RUNNING_CHECKSUM_H
#define IO_RUNNING_CHECKSUM_H

#include <stdatomic.h>
#include <stdbool.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "io/xxh3_blocks.h"

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the padding parts the cache lines */
typedef struct {
    /* Every thread reads these, so they share no cache line with what one of them writes. */
    HashBlocks *hash_blocks;
    const uint8_t *data;
    uint32_t length;
    uint32_t blocks; /* the library takes the bytes after these, at the end */

    /* The most blocks that any thread has read. Its top bit is set while one is hashing, and guards the rest.
     */
    _Alignas(64) atomic_uint reached;
    uint32_t hashed, steps;
    double seconds;    /* estimated from a sample of the steps */
    uint64_t checksum; /* once all blocks are hashed */
    XXH3_state_t state;
} RunningChecksum;

void running_checksum_start(RunningChecksum *sum, HashBlocks *hash_blocks, const uint8_t *data,
                            uint32_t length);
/* Hashes up to the end of the range, if that overlaps the data. It never waits: a thread that finds another
 * at work leaves its part to that one. */
void running_checksum_advance(RunningChecksum *sum, const uint8_t *bytes, size_t count);
/* Once no thread advances it any more. False also if none has come near the end. */
bool running_checksum_matches(const RunningChecksum *sum, uint64_t expected);

#endif
