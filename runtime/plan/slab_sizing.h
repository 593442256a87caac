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
} Cut;

/* The smallest slabs that hold any slot and any page. */
Cut cut_finest(const PlanFacts *facts, Place place);
/* The coarser ones worth trying, from index 0: whole numbers of some class's slots. False after the last. */
bool cut_candidate(Cut finest, uint32_t index, Cut *cut);

typedef uint64_t SlabsFor(Cut cut, uint32_t tokens);

SlabsFor cut_state_slabs, cut_scratch_slabs, cut_state_and_saving_slabs;
uint64_t cut_slot_slabs(Cut cut, uint32_t slots);
/* All but the number of slabs. */
ArenaShape cut_shape(Cut cut, uint32_t context, uint32_t chunk);
/* The most tokens, from `least` to `most`, that need at most `slabs`; `least` if none does. */
uint32_t cut_most_tokens(Cut cut, SlabsFor *need, uint64_t slabs, uint32_t least, uint32_t most);
/* While one session decodes at the start of a context. */
uint32_t cut_most_slots(Cut cut, uint64_t slabs);

/* The range that a context is chosen from. */
uint32_t shortest_context(const PlanFacts *facts, PlanWishes wishes);
uint32_t longest_context(const PlanFacts *facts, PlanWishes wishes);

#endif
