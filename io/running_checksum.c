/* This reaches into the library's state. Should a later version give that another meaning, no checksum would
 * match, and every segment would be left to segment_checksum. */
#include "io/running_checksum.h"

#include "io/basics.h"

#define BUSY (1u << 31)

enum { STEPS_FOR_EACH_TIMED = 5 }; /* reading the clock twice costs a tenth of a step */

void running_checksum_start(RunningChecksum *sum, HashBlocks *hash_blocks, const uint8_t *data,
                            uint32_t length) {
    sum->hash_blocks = hash_blocks;
    sum->data = data;
    sum->length = length;
    /* The library needs more than a block to know the last stripe, which may overlap the one before. */
    sum->blocks = (uint32_t)max_u64(divide_up(length, XXH3_BLOCK_BYTES), 2) - 2;
    sum->hashed = 0;
    /* The sample starts anywhere, since the first and the last step take longer than the rest. */
    sum->steps = (uintptr_t)data % STEPS_FOR_EACH_TIMED;
    sum->seconds = 0;
    atomic_init(&sum->reached, 0);
}

static void hash_up_to(RunningChecksum *sum, unsigned end) {
    if (sum->hashed == 0)
        XXH3_64bits_reset(&sum->state);
    sum->hash_blocks(sum->state.acc, sum->state.extSecret, sum->data + (size_t)sum->hashed * XXH3_BLOCK_BYTES,
                     end - sum->hashed);
    sum->hashed = end;
    if (end < sum->blocks)
        return;
    size_t done = sum->state.totalLen = (size_t)end * XXH3_BLOCK_BYTES;
    XXH3_64bits_update(&sum->state, sum->data + done, sum->length - done);
    sum->checksum = XXH3_64bits_digest(&sum->state);
}

static void take_step(RunningChecksum *sum, unsigned end) {
    if (sum->steps++ % STEPS_FOR_EACH_TIMED > 0) {
        hash_up_to(sum, end);
        return;
    }
    double start = clock_seconds();
    hash_up_to(sum, end);
    sum->seconds += (clock_seconds() - start) * STEPS_FOR_EACH_TIMED;
}

void running_checksum_advance(RunningChecksum *sum, const uint8_t *bytes, size_t count) {
    if (bytes + count <= sum->data || bytes >= sum->data + sum->length)
        return;
    unsigned end = min_u64((size_t)(bytes + count - sum->data) / XXH3_BLOCK_BYTES, sum->blocks);
    unsigned before = atomic_load(&sum->reached);
    do {
        if (end <= (before & ~BUSY))
            return;
    } while (!atomic_compare_exchange_weak(&sum->reached, &before, end | BUSY));
    if (before & BUSY)
        return;
    /* Letting go fails if another thread has left a part in the meantime. */
    for (unsigned seen = end | BUSY;; end = seen & ~BUSY) {
        take_step(sum, end);
        if (atomic_compare_exchange_strong(&sum->reached, &seen, end))
            return;
    }
}

bool running_checksum_matches(const RunningChecksum *sum, uint64_t expected) {
    if (sum->blocks == 0)
        return XXH3_64bits(sum->data, sum->length) == expected;
    return sum->hashed == sum->blocks && sum->checksum == expected;
}
