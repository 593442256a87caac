/* How a forward pass gets its experts from the cache:
 *
 *     begin_pass
 *         begin_layer -> start_reads -> (take -> compute -> release)*     for each MoE layer, in order
 *     end_pass
 *
 * `take` hands out experts in whatever order they are ready, so a layer may need more experts than there are
 * slots. */
#ifndef CACHE_SERVING_H
#define CACHE_SERVING_H

#include "cache/expert_cache.h"

typedef enum {
    PASS_PREFILL, /* reads prompts */
    PASS_DECODE,  /* reads the newest token of each reply */
    PASS_VERIFY,  /* reads drafted tokens exactly as decoding would, and can take the last ones back */
    PASS_DRAFT,   /* runs only the model's draft head, which guesses the token after each reply's newest */
} PassKind;

/* Begins a pass whose rows are those of `count` sequences, in order. There are at most MAX_TEXTS. A prompt
 * uses nearly every expert once, so in prefill the misses pass through a few slots and leave the rest of
 * the cache alone. */
void expert_cache_begin_pass(ExpertCache *cache, PassKind kind, const TextRows *sequences, uint32_t count);

/* A verify pass has at most this many rows in all. */
enum { MAX_VERIFIED_ROWS = 64 };

/* Rejected drafts must teach the policy and the profile nothing, so while a verify pass runs they learn
 * only from each sequence's first row. Call this after its last layer and before it ends, to teach them
 * the accepted drafts too. kept_rows[i] counts the rows that sequence i keeps, its first included.
 * `routes` is all the pass's rows x MoE layers x top-k. */
void expert_cache_learn_kept_rows(ExpertCache *cache, const uint16_t *routes, const uint32_t *kept_rows);
/* Ends the pass, finished or not. Afterwards nothing is pinned or being read. */
void expert_cache_end_pass(ExpertCache *cache);

/* One layer's choices, for every row of the pass. */
typedef struct {
    const uint16_t *routes; /* tokens x top_k, best first */
    uint32_t tokens;
    const ExpertGuess *near_misses; /* optional, for one token: the best experts that were passed over */
    uint32_t near_miss_count;
} Routing;

/* Returns how ready an expert is for use, as preference.h counts it. One that is being read counts as being
 * in RAM, since its read is paid for. */
float expert_cache_readiness(const ExpertCache *cache, uint32_t layer, uint16_t expert);

/* A layer may begin several times in a row, each time for further rows of a long prompt. Until the last time,
 * `more` is true: then the layer's experts stay in their slots as far as there is room, and the policy waits.
 */
void expert_cache_expect_more_rows(ExpertCache *cache, bool more);
/* Tells the cache which experts the layer has chosen. It pins those that it has. */
void expert_cache_begin_layer(ExpertCache *cache, uint32_t layer, Routing routing);
/* Gives the layer's missing experts slots, and starts reading them. What cannot start yet follows at later
 * polls. */
void expert_cache_start_reads(ExpertCache *cache);
/* Keeps reads flowing during long arithmetic, and while the host waits for a GPU. It is cheap when there is
 * nothing to do, and may be called outside a pass. */
void expert_cache_poll(ExpertCache *cache);

/* An expert that is ready for use, and the addresses of its extents. */
typedef struct {
    uint16_t expert;
    bool first; /* it has not been handed out before */
    bool whole; /* otherwise only its early extents have landed, and it will come again */
    const uint8_t *extents[MAX_EXPERT_EXTENTS];
} Arrival;

enum { MAX_ARRIVALS = 16 };

/* Waits until at least one of the layer's experts is ready, and hands out those that are. *count is 0 once
 * all have been released. It fails if a read does, or if no slot can be had. */
Status expert_cache_take(ExpertCache *cache, Arrival arrivals[MAX_ARRIVALS], uint32_t *count);
/* Lets the expert be evicted again. Call it for each whole arrival before the next take, once nothing
 * reads its memory any more. */
void expert_cache_release(ExpertCache *cache, uint16_t expert);

#endif
