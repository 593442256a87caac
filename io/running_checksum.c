/* This reaches into the library's state. Should a later version give that another meaning, no checksum would
 * match, and every segment would be left to segment_checksum. */
#include "io/running_checksum.h"

#include "io/basics.h"

void running_checksum_start(RunningChecksum *sum, HashBlocks *hash_blocks, const uint8_t *data,
                            uint32_t length) {
    XXH3_64bits_reset(&sum->state);
    sum->hash_blocks = hash_blocks;
    sum->data = data;
    sum->length = length;
    /* The library needs more than a block to know the last stripe, which may overlap the one before. */
    sum->blocks = (uint32_t)max_u64(divide_up(length, XXH3_BLOCK_BYTES), 2) - 2;
    sum->hashed = 0;
    sum->seconds = 0;
    atomic_init(&sum->reached, 0);
    atomic_init(&sum->busy, false);
}

/* False if some thread had come as far already. */
static bool reach(RunningChecksum *sum, unsigned end) {
    for (unsigned reached = atomic_load(&sum->reached); reached < end;)
        if (atomic_compare_exchange_weak(&sum->reached, &reached, end))
            return true;
    return false;
}

void running_checksum_advance(RunningChecksum *sum, const uint8_t *bytes, size_t count) {
    if (bytes + count <= sum->data || bytes >= sum->data + sum->length)
        return;
    bool behind = reach(sum, min_u64((size_t)(bytes + count - sum->data) / XXH3_BLOCK_BYTES, sum->blocks));
    while (behind && !atomic_exchange(&sum->busy, true)) {
        double start = clock_seconds();
        unsigned end = atomic_load(&sum->reached);
        sum->hash_blocks(sum->state.acc, sum->state.extSecret,
                         sum->data + (size_t)sum->hashed * XXH3_BLOCK_BYTES, end - sum->hashed);
        sum->hashed = end;
        sum->seconds += clock_seconds() - start;
        atomic_store(&sum->busy, false);
        /* Only now can no other thread leave a part unnoticed. */
        behind = atomic_load(&sum->reached) > end;
    }
}

bool running_checksum_matches(RunningChecksum *sum, uint64_t expected) {
    if (sum->hashed < sum->blocks)
        return false;
    size_t done = sum->state.totalLen = (size_t)sum->blocks * XXH3_BLOCK_BYTES;
    XXH3_64bits_update(&sum->state, sum->data + done, sum->length - done);
    return XXH3_64bits_digest(&sum->state) == expected;
}
