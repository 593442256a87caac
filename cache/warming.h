/* Fills free slots before they are needed, from the usage profile of a model's earlier runs. */
#ifndef CACHE_WARMING_H
#define CACHE_WARMING_H

#include "cache/expert_cache.h"
#include "io/base/report.h"

/* Reads the saved usage of this model, and from then on fills free slots from it while the disk idles.
 * False if there is none. */
bool expert_cache_load_profile(ExpertCache *cache, uint64_t model_id);
void expert_cache_save_profile(ExpertCache *cache, uint64_t model_id);
/* Fills free slots at full speed: with the profile's experts, then, if `all`, with any. */
Status expert_cache_fill(ExpertCache *cache, bool all, const Observer *observer);

/* The order in which the last fill went, or will go, through the experts. */
const ExpertKey *expert_cache_fill_order(const ExpertCache *cache, uint32_t *count);

#endif
