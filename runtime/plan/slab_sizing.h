/* What states, scratch and slots need of an arena, in RAM or in VRAM, once its slab size is chosen. */
#ifndef RUNTIME_PLAN_SLAB_SIZING_H
#define RUNTIME_PLAN_SLAB_SIZING_H

#include "runtime/plan/plan.h"

enum {
    MAX_DEFAULT_CHUNK = 4096,
    LEAST_SLABS = 32, /* slabs stay small enough to be shared out finely */
};

typedef struct {
    const PlanFacts *facts;
    Place place;
    uint32_t sessions;
    size_t slab_bytes;
} SlabSizing;

/* The smallest slabs that hold any slot and any page. */
SlabSizing sizing_finest(const PlanFacts *facts, Place place);
/* The coarser ones worth trying, from index 0: whole numbers of some class's slots. False after the last. */
bool sizing_candidate(SlabSizing finest, uint32_t index, SlabSizing *sizing);

typedef uint64_t SlabsFor(SlabSizing sizing, uint32_t tokens);

SlabsFor sizing_state_slabs, sizing_scratch_slabs, sizing_state_and_saving_slabs;
uint64_t sizing_slot_slabs(SlabSizing sizing, uint32_t slots);
/* All but the number of slabs. */
ArenaShape sizing_shape(SlabSizing sizing, uint32_t context, uint32_t chunk);
/* The most tokens, from `least` to `most`, that need at most `slabs`; `least` if none does. */
uint32_t sizing_most_tokens(SlabSizing sizing, SlabsFor *need, uint64_t slabs, uint32_t least, uint32_t most);
/* While one session decodes at the start of a context. */
uint32_t sizing_most_slots(SlabSizing sizing, uint64_t slabs);

/* The range that a context is chosen from. */
uint32_t shortest_context(const PlanFacts *facts, PlanWishes wishes);
uint32_t longest_context(const PlanFacts *facts, PlanWishes wishes);

#endif
