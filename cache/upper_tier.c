/* What a faster tier may ask of the cache: its experts to copy from, and slots to copy into. */
#include "cache/expert_cache_state.h"

void expert_cache_set_upper_tier(ExpertCache *cache, UpperTier tier) {
    cache->upper = tier;
}

Policy *expert_cache_policy(const ExpertCache *cache) {
    return cache->policy;
}

bool expert_cache_expects_more_rows(const ExpertCache *cache) {
    return cache->more_rows;
}

void expert_cache_hold(ExpertCache *cache, ExpertKey key, uint8_t *extents[MAX_EXPERT_EXTENTS]) {
    cache->states[key].held = true;
    cache_update_pin(cache, key);
    cache_find_extents(cache, key, extents);
}

bool expert_cache_adopt(ExpertCache *cache, ExpertKey key, uint8_t *extents[MAX_EXPERT_EXTENTS]) {
    if (slots_find(cache->slots, key) || !slots_admit(cache->slots, key, ADMIT_OVER_COLDER))
        return false;
    cache->states[key].hinted = false;
    expert_cache_hold(cache, key, extents);
    return true;
}

void expert_cache_let_go(ExpertCache *cache, ExpertKey key, bool keep) {
    cache->states[key].held = false;
    if (keep || cache->states[key].needed)
        cache_update_pin(cache, key);
    else
        slots_drop(cache->slots, key);
}

const ExpertKey *expert_cache_fill_order(const ExpertCache *cache, uint32_t *count) {
    *count = cache->warming_count;
    return cache->warming_order;
}
