/* Time is a use's position in the trace. Each cached expert has a next use of its own, so the cache is no
 * more than a set of positions: a use hits if its position is in the set, and the victim is the highest. */
#include "bench/hits/belady.h"

#include <stdlib.h>
#include <string.h>

#include "bench/hits/policies.h"

Status recording_add(Recording *recording, const uint16_t *routes, bool in_prompt) {
    size_t ids = (size_t)recording->shape.layers * recording->shape.top_k;
    if (recording->tokens == recording->capacity) {
        size_t capacity = recording->capacity * 2 + 16;
        uint16_t *more_routes = reallocarray(recording->routes, capacity, ids * sizeof *routes);
        if (!more_routes)
            return FAIL_NO_MEMORY();
        recording->routes = more_routes;
        bool *more_marks = reallocarray(recording->in_prompt, capacity, sizeof(bool));
        if (!more_marks)
            return FAIL_NO_MEMORY();
        recording->in_prompt = more_marks;
        recording->capacity = capacity;
    }
    memcpy(recording->routes + recording->tokens * ids, routes, ids * sizeof *routes);
    recording->in_prompt[recording->tokens] = in_prompt;
    recording->tokens++;
    return STATUS_OK;
}

void recording_free(Recording *recording) {
    free(recording->routes);
    free(recording->in_prompt);
}

enum { WORD_BITS = 64, LEVELS = 6 }; /* 64^6 exceeds 2^32 */

/* The lowest level has a bit for each position. Each level above has a bit for each word below that is not
 * zero. */
typedef struct {
    uint64_t *levels[LEVELS];
    size_t word_count; /* of all levels, which are one allocation */
} PositionSet;

static Status set_create(PositionSet *set, size_t positions) {
    size_t starts[LEVELS];
    for (int level = 0; level < LEVELS; level++) {
        starts[level] = set->word_count;
        positions = positions / WORD_BITS + 1;
        set->word_count += positions;
    }
    uint64_t *words = calloc(set->word_count, sizeof *words);
    if (!words)
        return FAIL_NO_MEMORY();
    for (int level = 0; level < LEVELS; level++)
        set->levels[level] = words + starts[level];
    return STATUS_OK;
}

static uint64_t position_bit(uint32_t position) {
    return (uint64_t)1 << position % WORD_BITS;
}

static void set_add(PositionSet *set, uint32_t position) {
    for (int level = 0; level < LEVELS; level++, position /= WORD_BITS)
        set->levels[level][position / WORD_BITS] |= position_bit(position);
}

/* Returns whether the position was in the set. */
static bool set_remove(PositionSet *set, uint32_t position) {
    if (!(set->levels[0][position / WORD_BITS] & position_bit(position)))
        return false;
    for (int level = 0; level < LEVELS; level++, position /= WORD_BITS) {
        uint64_t *word = &set->levels[level][position / WORD_BITS];
        *word &= ~position_bit(position);
        if (*word != 0)
            break;
    }
    return true;
}

static uint32_t set_highest(const PositionSet *set) {
    uint32_t position = 0;
    for (int level = LEVELS - 1; level >= 0; level--)
        position = position * WORD_BITS + (WORD_BITS - 1 - __builtin_clzll(set->levels[level][position]));
    return position;
}

/* This stands for the next use of an expert that the same layer of the same token names again. Only the last
 * mention counts as a use. */
#define REPEATED UINT32_MAX

/* Finds the position of the next use after each use. `upcoming` has room for each key. An expert's last use
 * is followed by a position of its own past the end. */
static void find_next_uses(const Recording *recording, uint32_t uses, uint32_t *next, uint32_t *upcoming) {
    CacheShape shape = recording->shape;
    for (uint32_t key = 0; key < shape.layers * shape.experts; key++)
        upcoming[key] = uses + key;
    for (uint32_t end = uses; end > 0; end--) {
        uint32_t use = end - 1;
        ExpertKey key = use / shape.top_k % shape.layers * shape.experts + recording->routes[use];
        if (upcoming[key] / shape.top_k == use / shape.top_k) {
            next[use] = REPEATED;
        } else {
            next[use] = upcoming[key];
            upcoming[key] = use;
        }
    }
}

typedef struct {
    PositionSet set;
    const uint32_t *next_uses;
    uint32_t slots, held;
} BeladyPool;

/* Serves the uses from `first` up to `end`, which are one layer's of one token. */
static UseCounts serve_layer(BeladyPool *pool, uint32_t first, uint32_t end) {
    UseCounts outcome = {0};
    for (uint32_t use = first; use < end; use++) {
        if (pool->next_uses[use] == REPEATED)
            continue;
        outcome.uses++;
        if (set_remove(&pool->set, use))
            pool->held--;
        else
            outcome.misses++;
    }
    /* The layer's experts stay out of the set while victims are chosen, which pins them. */
    for (; pool->held > 0 && pool->held + outcome.uses > pool->slots; pool->held--)
        set_remove(&pool->set, set_highest(&pool->set));
    for (uint32_t use = first; use < end; use++)
        if (pool->next_uses[use] != REPEATED)
            set_add(&pool->set, pool->next_uses[use]);
    /* A pool that cannot hold them all keeps those that are needed soonest. */
    for (pool->held += outcome.uses; pool->held > pool->slots; pool->held--)
        set_remove(&pool->set, set_highest(&pool->set));
    return outcome;
}

/* Replays one tier, pool after pool. Of the VRAM tier, only the hits are counted. */
static void replay_tier(const Recording *recording, BeladyPool *pool, bool by_layer, bool vram,
                        HitCounts *counts) {
    CacheShape shape = recording->shape;
    uint32_t slots = vram ? counts->vram_slots : counts->vram_slots + counts->slots;
    uint32_t pools = by_layer ? shape.layers : 1;
    uint32_t layers_per_pool = by_layer ? 1 : shape.layers;
    for (uint32_t index = 0; index < pools; index++) {
        memset(pool->set.levels[0], 0, pool->set.word_count * sizeof(uint64_t));
        pool->slots = slots_of_pool(slots, pools, index);
        pool->held = 0;
        uint64_t decoded = 0;
        for (uint32_t token = 0; token < recording->tokens; token++) {
            bool in_prompt = recording->in_prompt[token];
            for (uint32_t layer = index * layers_per_pool; layer < (index + 1) * layers_per_pool; layer++) {
                uint32_t first = (token * shape.layers + layer) * shape.top_k;
                UseCounts outcome = serve_layer(pool, first, first + shape.top_k);
                if (vram)
                    outcome = (UseCounts){.vram_hits = outcome.uses - outcome.misses};
                if (in_prompt)
                    counts->prompt_misses += outcome.misses;
                else
                    counts_add(counts, decoded, layer, outcome);
            }
            if (!in_prompt)
                decoded++;
        }
    }
}

Status belady_replay(const Recording *recording, bool by_layer, HitCounts *counts, size_t count) {
    CacheShape shape = recording->shape;
    size_t keys = (size_t)shape.layers * shape.experts;
    uint64_t uses = (uint64_t)recording->tokens * shape.layers * shape.top_k;
    if (uses + keys >= REPEATED)
        return FAIL(STATUS_UNSUPPORTED, "%zu tokens are too many for belady; split the trace",
                    recording->tokens);
    uint32_t *next_uses = calloc(uses + keys, sizeof *next_uses);
    BeladyPool pool = {.next_uses = next_uses};
    Status status = next_uses ? set_create(&pool.set, uses + keys) : FAIL_NO_MEMORY();
    if (status == STATUS_OK) {
        find_next_uses(recording, (uint32_t)uses, next_uses, next_uses + uses);
        for (size_t size = 0; size < count; size++) {
            replay_tier(recording, &pool, by_layer, false, &counts[size]);
            if (counts[size].vram_slots > 0)
                replay_tier(recording, &pool, by_layer, true, &counts[size]);
        }
    }
    free(pool.set.levels[0]);
    free(next_uses);
    return status;
}
