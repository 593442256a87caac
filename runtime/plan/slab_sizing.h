/* Counts the slabs that layer states (such as the KV cache), scratch and slots need of an arena, in RAM or in
 * VRAM, for a given slab size. */
#ifndef RUNTIME_PLAN_SLAB_SIZING_H
#define RUNTIME_PLAN_SLAB_SIZING_H

#include "runtime/plan/plan.h"

enum {
    MAX_DEFAULT_CHUNK = 4096,
    CONTEXT_SHARE = 4, /* a default context takes at most 1 / CONTEXT_SHARE of a budget */
    LEAST_SLABS = 32,  /* an arena of fewer, larger slabs could not be shared out finely */
};

typedef struct {
    const PlanFacts *facts;
    Place place;
    uint32_t sessions;
    size_t slab_bytes;
} SlabSizing;

/* Returns the smallest slab size that holds any one slot and any one page. */
SlabSizing sizing_finest(const PlanFacts *facts, Place place);
/* Gives the larger sizes that are worth trying, counting from index 0: each holds a whole number of one size
 * class's slots. Returns false after the last. */
bool sizing_candidate(SlabSizing finest, uint32_t index, SlabSizing *sizing);

/* Returns the slabs that a context, or a chunk, of this many tokens needs. */
typedef uint64_t SlabsFor(SlabSizing sizing, uint32_t tokens);

SlabsFor sizing_state_slabs;
SlabsFor sizing_scratch_slabs;
SlabsFor sizing_state_and_saving_slabs; /* the states, and the scratch that saving them takes */
uint64_t sizing_slot_slabs(SlabSizing sizing, uint32_t slots);
/* Returns an arena's shape, apart from its total number of slabs. */
ArenaShape sizing_shape(SlabSizing sizing, uint32_t context, uint32_t chunk);
/* Returns the most tokens, from `least` to `most`, that need at most `slabs`, or `least` if none does. */
uint32_t sizing_most_tokens(SlabSizing sizing, SlabsFor *need, uint64_t slabs, uint32_t least, uint32_t most);
/* Returns the slots that an arena holds at best: while one session decodes at the start of its context. */
uint32_t sizing_most_slots(SlabSizing sizing, uint64_t slabs);

/* These return the ends of the range that the context is chosen from. */
uint32_t shortest_context(const PlanFacts *facts, PlanWishes wishes);
uint32_t longest_context(const PlanFacts *facts, PlanWishes wishes);

#endif
