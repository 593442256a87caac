/* Shares the memory budget out, once, before anything large is allocated. */
#ifndef RUNTIME_PLAN_PLAN_H
#define RUNTIME_PLAN_PLAN_H

#include "runtime/forward/network.h"

/* Zeros leave the choice to the plan. */
typedef struct {
    uint64_t budget;
    uint32_t slots, context, chunk;
    uint32_t most_context, most_chunk; /* limits on that choice */
} PlanWishes;

typedef struct {
    const char *model_path; /* for messages */
    const Network *network;
    const ExpertLayout *layout;
    Device *device;
    Gpu *gpu; /* or NULL */
    uint32_t sessions;
    bool keeps_tokens; /* sessions remember theirs, so that the CPU can compute them again */
    PolicyKind policy;
    uint64_t available;     /* what the machine could give when the model was opened */
    uint64_t program_bytes; /* all that the process holds, or will, outside the weights and the arena */
    uint64_t peak_bytes;    /* that reading the headers and the vocabulary took */
} PlanFacts;

typedef struct {
    uint64_t budget, program_bytes;
    uint32_t slots, context, chunk;
    ArenaShape arena;
} Plan;

/* The budget, as it was wished for or by default. */
uint64_t plan_budget(const PlanFacts *facts, PlanWishes wishes);
/* A wish that cannot be met is refused with what would work. */
Status plan_make(const PlanFacts *facts, PlanWishes wishes, Plan *plan);
/* Finds room for optional weights, from what the budget has left over and then from a few slots. False, with
 * the plan unchanged, if that would cost too many, or any of those that were wished for. */
bool plan_spare(const PlanFacts *facts, PlanWishes wishes, uint64_t bytes, Plan *plan);

/* What the default budget leaves free of this much memory. */
uint64_t plan_headroom(uint64_t available);

#endif
