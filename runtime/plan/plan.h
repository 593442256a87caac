/* Divides the RAM budget between the program, the dense weights, the KV cache, scratch and the expert slots.
 * It runs before anything large is allocated. docs/guide/memory-and-speed.md gives the rules. */
#ifndef RUNTIME_PLAN_PLAN_H
#define RUNTIME_PLAN_PLAN_H

#include "runtime/forward/network.h"

/* What the user has asked for. A zero leaves that choice to the plan. */
typedef struct {
    uint64_t budget;
    uint32_t slots, context, chunk;
    uint32_t most_context, most_chunk; /* upper limits for when the plan chooses */
} PlanWishes;

/* What is known of the model and the machine before planning. */
typedef struct {
    const char *model_path; /* for messages */
    const Network *network;
    const ExpertLayout *layout;
    Device *device;
    Gpu *gpu; /* or NULL */
    uint32_t sessions;
    bool keeps_tokens; /* sessions keep their tokens, for the CPU to compute again if the GPU fails */
    PolicyKind policy;
    uint64_t available;     /* what the machine could give when the model was opened */
    uint64_t program_bytes; /* all that the process holds, or will, outside the weights and the arena */
    uint64_t peak_bytes;    /* the most that reading the headers and the vocabulary took */
} PlanFacts;

typedef struct {
    uint64_t budget, program_bytes;
    uint32_t slots, context, chunk;
    ArenaShape arena;
} Plan;

/* Returns the budget that was asked for, or else the default. */
uint64_t plan_budget(const PlanFacts *facts, PlanWishes wishes);
/* Makes the plan. If what was asked for cannot be had, the error says what would work. */
Status plan_make(const PlanFacts *facts, PlanWishes wishes, Plan *plan);
/* Finds `bytes` for optional weights, first in what the budget has left over and then by giving up a few
 * slots. Returns false and changes nothing if that would cost too many slots, or any that were asked for. */
bool plan_spare(const PlanFacts *facts, PlanWishes wishes, uint64_t bytes, Plan *plan);

/* Returns how much of the available memory the default budget leaves free. */
uint64_t plan_headroom(uint64_t available);

#endif
