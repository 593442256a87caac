/* A simulated cache of experts: so many slots of one size, in one pool or in a pool for each layer. It holds
 * no data, and only counts what would have been read. */
#ifndef BENCH_HITS_SLOT_CACHE_H
#define BENCH_HITS_SLOT_CACHE_H

#include "bench/hits/counts.h"
#include "bench/hits/policies.h"

typedef struct SlotCache SlotCache;

/* `worth` is for a policy that evicts by worth, and is otherwise NULL. The caller keeps it up to date. Both
 * policies must outlive the cache. Destroy the cache even after a failure. */
Status slot_cache_create(const NamedPolicy *policy, const Policy *worth, CacheShape shape, uint32_t slots,
                         SlotCache **out);
void slot_cache_destroy(SlotCache *cache);

bool slot_cache_holds(const SlotCache *cache, ExpertKey key);
/* Reads an expert that the next layer to be served is guessed to use, or keeps it if it is cached. */
void slot_cache_prefetch(SlotCache *cache, ExpertKey key);
/* Serves the distinct experts that one layer uses, with up to `depth` reads in flight. It fails only if a
 * user's policy has broken the rules. */
Status slot_cache_serve(SlotCache *cache, const ExpertKey *keys, uint32_t count, uint32_t depth,
                        UseCounts *outcome);
/* Serves them as the engine's VRAM tier does, which admits a missing expert only if it is worth the copy. The
 * policy must evict by worth. */
UseCounts slot_cache_promote(SlotCache *cache, const ExpertKey *keys, uint32_t count, bool decoding);

#endif
