/* How the cache in VRAM follows the cache in RAM, and trades experts with it. */
#ifndef CACHE_UPPER_TIER_H
#define CACHE_UPPER_TIER_H

#include "cache/expert_cache.h"

/* A faster tier, whose experts count as hits and are neither read nor handed out. */
typedef struct {
    const Slots *slots;
    /* Called as each layer begins, with the tokens that chose each of its experts. */
    void (*begin)(void *user, uint32_t layer, const uint32_t *uses);
    /* Lets go of every expert that the tier holds here. */
    void (*let_go)(void *user);
    void *user;
} UpperTier;

void expert_cache_set_upper_tier(ExpertCache *cache, UpperTier tier);
Policy *expert_cache_policy(const ExpertCache *cache);
/* Returns whether the current layer will begin again: see expert_cache_expect_more_rows. */
bool expert_cache_expects_more_rows(const ExpertCache *cache);
/* Keeps a whole expert in place while it is copied from, and says where its extents lie. */
void expert_cache_hold(ExpertCache *cache, ExpertKey key, uint8_t *extents[MAX_EXPERT_EXTENTS]);
/* Likewise gives an absent expert a slot to be copied into, unless that would evict one worth more. */
bool expert_cache_adopt(ExpertCache *cache, ExpertKey key, uint8_t *extents[MAX_EXPERT_EXTENTS]);
/* Ends a hold or an adoption. Unless `keep` is set or the current layer needs the expert, its slot is
 * freed. */
void expert_cache_let_go(ExpertCache *cache, ExpertKey key, bool keep);

#endif
