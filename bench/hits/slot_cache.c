#include "bench/hits/slot_cache.h"

#include <math.h>
#include <stdlib.h>

#include "cache/policy/residency.h"

/* Under a policy that evicts by worth, an expert can be made to earn its slot: it must be worth more than so
 * many times the victim. */
#define ANY_GAIN 0.0
#define ONLY_FREE_SLOTS INFINITY

/* Slots that some layers share. A policy's callbacks see keys counted from the pool's first. */
typedef struct {
    ExpertKey first_key;
    uint32_t slots, held, evictable;
    void *state; /* of the policy's callbacks, if it has any */
} SlotPool;

struct SlotCache {
    const NamedPolicy *policy;
    const Policy *worth;
    Residency *residency; /* the engine's own search for a victim, if the policy evicts by worth */
    SlotPool *pools;
    uint32_t pool_count, keys_per_pool;
    bool *held, *evictable, *prefetched; /* by key */
    ExpertKey *hits, *misses, *guesses;  /* of one layer */
    uint32_t guess_count;
    bool victim_was_invalid;
};

static Status create_residency(SlotCache *cache, uint32_t layers) {
    uint32_t *groups = calloc(layers, sizeof *groups);
    if (!groups)
        return FAIL_NO_MEMORY();
    for (uint32_t layer = 0; layer < layers && cache->policy->by_layer; layer++)
        groups[layer] = layer;
    Status status = residency_create(cache->worth, groups, &cache->residency);
    free(groups);
    return status;
}

static Status create_pools(SlotCache *cache, CacheShape shape, uint32_t slots) {
    const offload_eviction_policy *callbacks = cache->policy->callbacks;
    for (uint32_t index = 0; index < cache->pool_count; index++) {
        SlotPool *pool = &cache->pools[index];
        pool->first_key = index * cache->keys_per_pool;
        pool->slots = slots_of_pool(slots, cache->pool_count, index);
        if (!callbacks || pool->slots == 0)
            continue;
        pool->state = callbacks->create(shape.layers / cache->pool_count, shape.experts, pool->slots);
        if (!pool->state)
            return FAIL(STATUS_NO_MEMORY, "the policy %s could not create a cache of %u slots",
                        cache->policy->name, pool->slots);
    }
    return STATUS_OK;
}

Status slot_cache_create(const NamedPolicy *policy, const Policy *worth, CacheShape shape, uint32_t slots,
                         SlotCache **out) {
    SlotCache *cache = malloc(sizeof *cache);
    *out = cache;
    if (!cache)
        return FAIL_NO_MEMORY();
    uint32_t keys = shape.layers * shape.experts;
    uint32_t pool_count = policy->by_layer ? shape.layers : 1;
    *cache = (SlotCache){.policy = policy,
                         .worth = worth,
                         .pools = calloc(pool_count, sizeof(SlotPool)),
                         .pool_count = pool_count,
                         .keys_per_pool = keys / pool_count,
                         .held = calloc(keys, sizeof(bool)),
                         .evictable = calloc(keys, sizeof(bool)),
                         .prefetched = calloc(keys, sizeof(bool)),
                         .hits = calloc(shape.experts, sizeof(ExpertKey)),
                         .misses = calloc(shape.experts, sizeof(ExpertKey)),
                         .guesses = calloc(shape.experts, sizeof(ExpertKey))};
    if (!cache->pools || !cache->held || !cache->evictable || !cache->prefetched || !cache->hits ||
        !cache->misses || !cache->guesses)
        return FAIL_NO_MEMORY();
    if (worth)
        TRY(create_residency(cache, shape.layers));
    return create_pools(cache, shape, slots);
}

void slot_cache_destroy(SlotCache *cache) {
    if (!cache)
        return;
    for (uint32_t index = 0; cache->pools && index < cache->pool_count; index++)
        if (cache->pools[index].state)
            cache->policy->callbacks->destroy(cache->pools[index].state);
    residency_destroy(cache->residency);
    free(cache->pools);
    free(cache->held);
    free(cache->evictable);
    free(cache->prefetched);
    free(cache->hits);
    free(cache->misses);
    free(cache->guesses);
    free(cache);
}

bool slot_cache_holds(const SlotCache *cache, ExpertKey key) {
    return cache->held[key];
}

static SlotPool *pool_of(const SlotCache *cache, ExpertKey key) {
    return &cache->pools[key / cache->keys_per_pool];
}

/* A pinned expert cannot be evicted. */
static void pin(SlotCache *cache, ExpertKey key) {
    if (!cache->evictable[key])
        return;
    cache->evictable[key] = false;
    pool_of(cache, key)->evictable--;
    if (cache->residency)
        residency_pin(cache->residency, key, true);
}

static void unpin(SlotCache *cache, ExpertKey key) {
    if (!cache->held[key] || cache->evictable[key])
        return;
    cache->evictable[key] = true;
    pool_of(cache, key)->evictable++;
    if (cache->residency)
        residency_pin(cache->residency, key, false);
}

/* Finds the expert that is to make room for `incoming`. Returns false if none may. */
static bool choose_victim(SlotCache *cache, ExpertKey incoming, double gain, ExpertKey *victim) {
    const SlotPool *pool = pool_of(cache, incoming);
    if (pool->evictable == 0)
        return false;
    if (cache->residency) {
        if (!residency_victim(cache->residency, (int)(pool - cache->pools), victim))
            return false;
        return gain == ANY_GAIN ||
               policy_worth(cache->worth, incoming) > gain * policy_worth(cache->worth, *victim);
    }
    const bool *evictable = cache->evictable + pool->first_key;
    uint32_t chosen = cache->policy->callbacks->evict(pool->state, incoming - pool->first_key, evictable);
    if (chosen >= cache->keys_per_pool || !evictable[chosen]) {
        cache->victim_was_invalid = true;
        return false;
    }
    *victim = pool->first_key + chosen;
    return true;
}

/* Gives the expert a slot, in which it starts out pinned. Returns false if there is none to be had. */
static bool admit(SlotCache *cache, ExpertKey key, double gain) {
    SlotPool *pool = pool_of(cache, key);
    if (pool->held == pool->slots) {
        ExpertKey victim;
        if (!choose_victim(cache, key, gain, &victim))
            return false;
        cache->held[victim] = false;
        cache->evictable[victim] = false;
        pool->held--;
        pool->evictable--;
        if (cache->residency)
            residency_remove(cache->residency, victim);
    }
    cache->held[key] = true;
    pool->held++;
    if (cache->residency)
        residency_add(cache->residency, key);
    else
        cache->policy->callbacks->insert(pool->state, key - pool->first_key);
    return true;
}

void slot_cache_prefetch(SlotCache *cache, ExpertKey key) {
    /* As in the engine, the default policy gives a guess only the slot of an expert that is worth less. */
    double gain = cache->policy->kind == POLICY_LFU ? 1 : ANY_GAIN;
    if (cache->evictable[key])
        pin(cache, key);
    else if (!cache->held[key] && admit(cache, key, gain))
        cache->prefetched[key] = true;
    else
        return;
    cache->guesses[cache->guess_count++] = key;
}

/* Reads the layer's misses. Each holds its slot until it has been used, and then another read can start. The
 * hits are used once the first reads have started. */
static void read_misses(SlotCache *cache, uint32_t miss_count, uint32_t hit_count, uint32_t depth) {
    uint32_t started = 0;
    for (uint32_t done = 0; done <= miss_count; done++) {
        while (started < miss_count && started - done < depth &&
               admit(cache, cache->misses[started], ANY_GAIN))
            started++;
        for (; hit_count > 0; hit_count--)
            unpin(cache, cache->hits[hit_count - 1]);
        if (done == miss_count)
            break;
        /* The hits had filled the pool. If it has no slots at all, the expert is used without being kept. */
        if (started == done) {
            admit(cache, cache->misses[done], ANY_GAIN);
            started++;
        }
        unpin(cache, cache->misses[done]);
    }
}

Status slot_cache_serve(SlotCache *cache, const ExpertKey *keys, uint32_t count, uint32_t depth,
                        UseCounts *outcome) {
    *outcome = (UseCounts){.uses = count};
    for (uint32_t i = 0; i < cache->guess_count; i++)
        unpin(cache, cache->guesses[i]);

    uint32_t hit_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        ExpertKey key = keys[i];
        if (!cache->held[key]) {
            cache->misses[outcome->misses++] = key;
            continue;
        }
        pin(cache, key);
        cache->hits[hit_count++] = key;
        /* A policy has already seen a prefetched expert inserted, and must not count the same use again. */
        const SlotPool *pool = pool_of(cache, key);
        if (cache->prefetched[key])
            outcome->prefetched++;
        else if (pool->state)
            cache->policy->callbacks->hit(pool->state, key - pool->first_key);
        cache->prefetched[key] = false;
    }

    for (uint32_t i = 0; i < cache->guess_count; i++) {
        if (cache->prefetched[cache->guesses[i]])
            outcome->wasted++;
        cache->prefetched[cache->guesses[i]] = false;
    }
    cache->guess_count = 0;

    read_misses(cache, (uint32_t)outcome->misses, hit_count, depth);
    if (cache->victim_was_invalid)
        return FAIL(STATUS_INVALID, "the policy %s chose to evict an expert that is not evictable",
                    cache->policy->name);
    return STATUS_OK;
}

UseCounts slot_cache_promote(SlotCache *cache, const ExpertKey *keys, uint32_t count, bool decoding) {
    double gain = cache->policy->kind == POLICY_LFU ? SWAP_GAIN : 1;
    UseCounts outcome = {.uses = count};
    for (uint32_t i = 0; i < count; i++)
        pin(cache, keys[i]);
    for (uint32_t i = 0; i < count; i++) {
        if (cache->held[keys[i]])
            continue;
        outcome.misses++;
        admit(cache, keys[i], decoding ? gain : ONLY_FREE_SLOTS);
    }
    for (uint32_t i = 0; i < count; i++)
        unpin(cache, keys[i]);
    return outcome;
}
