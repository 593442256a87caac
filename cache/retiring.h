/* Gives the memory of slots back to the system when other programs need it. Such a slab is "retired". */
#ifndef CACHE_RETIRING_H
#define CACHE_RETIRING_H

#include "cache/expert_cache.h"

/* Retires slabs or restores them until `wanted` are retired, but always leaves room for a token's experts.
 * Slabs before `first_allowed`, and those with an expert in use, are left for a later call. Call it wherever
 * a poll may be made, and after scratch or states have grown. */
void expert_cache_set_retired(ExpertCache *cache, uint32_t wanted, uint32_t first_allowed);
/* Returns the lowest slab that the function above would retire if no expert were in use, or the number of
 * slabs if it would retire none. */
uint32_t expert_cache_first_to_retire(const ExpertCache *cache, uint32_t wanted);

#endif
