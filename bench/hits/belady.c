/* Belady's rule. Time is a use's position in the trace, so each resident expert has a next use of its
 * own, and the cache is no more than a set of positions: a use hits if its position is in the set, and
 * the victim is the highest. */
#include <stdlib.h>
#include <string.h>

#include "bench/hits/replay.h"

enum { WORD_BITS = 64, LEVELS = 6 }; /* 64^6 exceeds 2^32 */

/* A bit for each position, and above them a bit for each word that is not zero. */
typedef struct {
    uint64_t *levels[LEVELS];
} PositionSet;

static uint64_t position_bit(uint32_t position) {
    return (uint64_t)1 << position % WORD_BITS;
}

static void set_add(PositionSet *set, uint32_t position) {
    for (int level = 0; level < LEVELS; level++, position /= WORD_BITS)
        set->levels[level][position / WORD_BITS] |= position_bit(position);
}

/* Returns whether it was there. */
static bool set_remove(PositionSet *set, uint32_t position) {
    if (!(set->levels[0][position / WORD_BITS] & position_bit(position)))
        return false;
    for (int level = 0; level < LEVELS; level++, position /= WORD_BITS)
        if (set->levels[level][position / WORD_BITS] &= ~position_bit(position))
            break;
    return true;
}

static uint32_t set_highest(const PositionSet *set) {
    uint32_t position = 0;
    for (int level = LEVELS - 1; level >= 0; level--)
        position = position * WORD_BITS + (WORD_BITS - 1 - __builtin_clzll(set->levels[level][position]));
    return position;
}

/* Returns the number of words that the set takes; with words, also points the levels at them. */
static size_t set_lay_out(PositionSet *set, size_t positions, uint64_t *words) {
    size_t total = 0;
    for (int level = 0; level < LEVELS; level++) {
        set->levels[level] = words ? words + total : NULL;
        positions = positions / WORD_BITS + 1;
        total += positions;
    }
    return total;
}

/* An expert's last use is followed by a position of its own past the end. */
static void find_next_uses(const Recording *recording, size_t uses, uint32_t *next, uint32_t *upcoming) {
    const TraceHeader *header = &recording->header;
    for (uint32_t key = 0; key < header->layers * header->experts; key++)
        upcoming[key] = (uint32_t)uses + key;
    for (uint32_t use = (uint32_t)uses; use-- > 0;) {
        ExpertKey key = use / header->top_k % header->layers * header->experts + recording->routes[use];
        next[use] = upcoming[key];
        upcoming[key] = use;
    }
}

static void replay_size(const Recording *recording, const uint32_t *next, PositionSet *set,
                        HitCounts *tally) {
    uint32_t top_k = recording->header.top_k, resident = 0, first = 0;
    for (size_t token = 0; token < recording->tokens; token++) {
        uint64_t *misses = recording->roles[token] == TOKEN_DECODED ? &tally->misses : &tally->prompt_misses;
        for (uint32_t layer = 0; layer < recording->header.layers; layer++, first += top_k) {
            /* The layer's experts stay out of the set while victims are chosen, which pins them. */
            for (uint32_t use = first; use < first + top_k; use++) {
                bool missed = !set_remove(set, use);
                *misses += missed;
                resident += missed;
            }
            for (; resident > tally->slots; resident--)
                set_remove(set, set_highest(set));
            for (uint32_t use = first; use < first + top_k; use++)
                set_add(set, next[use]);
        }
    }
}

Status replay_belady(const Recording *recording, HitCounts *tallies, size_t count) {
    const TraceHeader *header = &recording->header;
    size_t keys = (size_t)header->layers * header->experts;
    uint64_t uses = (uint64_t)recording->tokens * header->layers * header->top_k;
    if (uses + keys > UINT32_MAX)
        return FAIL(STATUS_UNSUPPORTED, "%zu tokens are too many for belady; split the trace",
                    recording->tokens);
    PositionSet set;
    size_t word_count = set_lay_out(&set, uses + keys, NULL);
    uint64_t *words = calloc(word_count, sizeof *words);
    uint32_t *next = calloc(uses + keys, sizeof *next);
    Status status = words && next ? STATUS_OK : FAIL_NO_MEMORY();
    if (status == STATUS_OK) {
        set_lay_out(&set, uses + keys, words);
        find_next_uses(recording, uses, next, next + uses);
        for (size_t size = 0; size < count; size++) {
            memset(words, 0, word_count * sizeof *words);
            replay_size(recording, next, &set, &tallies[size]);
        }
    }
    free(words);
    free(next);
    return status;
}
