/* How the look-ahead tells the cache which experts later layers of this pass are likely to need. */
#ifndef CACHE_GUESSES_H
#define CACHE_GUESSES_H

#include "cache/expert_cache.h"

/* Returns whether guesses about an MoE layer are worth making from `distance` layers before it. */
bool expert_cache_wants_guesses(const ExpertCache *cache, uint32_t layer, uint32_t distance);
/* Takes the experts that the layer `distance` after the current one may choose, likeliest first. Before the
 * first layer has begun, that layer is at distance 1. Outside prefill only the first MAX_GUESSES count.
 * `margins` are those of GuessClues, or NULL. `seconds` is what the guessing took. */
void expert_cache_guess(ExpertCache *cache, uint32_t distance, const uint16_t *experts, const float *margins,
                        uint32_t count, double seconds);
/* The same for experts that that layer is sure to choose: they are read unless prefetch is off. */
void expert_cache_foretell(ExpertCache *cache, uint32_t distance, const uint16_t *experts, uint32_t count);

#endif
