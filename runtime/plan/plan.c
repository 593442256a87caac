#include "runtime/plan/plan.h"

#include <inttypes.h>

#include "runtime/forward/scratch_plan.h"
#include "runtime/plan/slab_sizing.h"

enum {
    USEFUL_CHUNK = 64,           /* a default context leaves room for a chunk of this size */
    SLABS_FOR_EACH_SPARED = 100, /* optional weights may take one in this many of the slots' slabs */
};

/* The default budget leaves other programs a tenth of the available memory, and at least this much. */
#define LEAST_HEADROOM (512 * MIB)
/* An explicit slot count may take the default budget this close to the available memory. */
#define SLOTS_HEADROOM (256 * MIB)
/* The process's own size differs a little from run to run. */
#define RUN_TO_RUN_MARGIN MIB
/* Smaller slabs are shared out more finely, so a later candidate has to hold this many times more experts. */
#define LEAST_SLAB_GAIN 1.002

/* Returns the bytes outside the arena, apart from the weights: the program itself, and the metadata of the
 * cache and of the sessions. */
static uint64_t program_bytes(SlabSizing sizing, PlanWishes wishes, uint64_t slabs) {
    const PlanFacts *facts = sizing.facts;
    uint64_t bytes = facts->program_bytes + slabs * sizeof(uint64_t);
    for (uint32_t i = 0; i < facts->network->stateful_count; i++) {
        const Layer *layer = facts->network->stateful[i];
        bytes += sizing.sessions * layer->state->bytes(layer, longest_context(facts, wishes));
    }
    if (facts->keeps_tokens)
        bytes += (uint64_t)sizing.sessions * longest_context(facts, wishes) * sizeof(int32_t);
    if (facts->layout->class_count > 0)
        bytes += expert_cache_bytes(facts->layout,
                                    (ArenaShape){.slab_bytes = sizing.slab_bytes, .slabs = (uint32_t)slabs},
                                    facts->policy, facts->sessions);
    return bytes;
}

static uint64_t budget_for_slabs(SlabSizing sizing, PlanWishes wishes, uint64_t slabs) {
    return program_bytes(sizing, wishes, slabs) + network_resident_bytes(sizing.facts->network) +
           slabs * sizing.slab_bytes;
}

/* The inverse of budget_for_slabs, which grows by the same amount for every slab. */
static uint64_t slabs_in_budget(SlabSizing sizing, PlanWishes wishes, uint64_t budget) {
    uint64_t base = budget_for_slabs(sizing, wishes, 0);
    return min_u64(subtract(budget, base) / (budget_for_slabs(sizing, wishes, 1) - base), UINT32_MAX);
}

/* Returns the slabs for the shortest context, the shortest chunk and one token's experts of one layer. */
static uint64_t least_slabs(SlabSizing sizing, PlanWishes wishes) {
    ArenaShape shape = sizing_shape(sizing, shortest_context(sizing.facts, wishes),
                                    min_u64(max_u64(wishes.chunk, 1), longest_context(sizing.facts, wishes)));
    return (uint64_t)shape.state_slabs + shape.scratch_slabs +
           sizing_slot_slabs(sizing, sizing.facts->layout->shape.top_k);
}

/* Returns the slab size with which the budget holds the most experts. A slab holds a whole number of slots of
 * one size class, so other sizes waste more. */
static SlabSizing best_sizing(const PlanFacts *facts, PlanWishes wishes, uint64_t budget) {
    const ExpertLayout *layout = facts->layout;
    SlabSizing finest = sizing_finest(facts, ON_CPU);
    SlabSizing best = finest;
    SlabSizing sizing;
    double best_share = 0;
    for (uint32_t i = 0; sizing_candidate(finest, i, &sizing); i++) {
        uint64_t slabs = slabs_in_budget(sizing, wishes, budget);
        uint64_t all = sizing_slot_slabs(sizing, layout_expert_count(layout));
        if (sizing.slab_bytes > finest.slab_bytes &&
            (min_u64(slabs, all) < LEAST_SLABS || slabs < 2 * least_slabs(sizing, wishes)))
            continue;
        /* Scratch and states each leave one slab partly empty. */
        double share = (double)subtract(slabs, 2) / (double)all;
        if (share > best_share * LEAST_SLAB_GAIN) {
            best = sizing;
            best_share = share;
        }
    }
    return best;
}

static Status refuse_budget(const PlanFacts *facts, PlanWishes wishes, uint64_t budget, uint64_t least) {
    uint64_t mebibytes = divide_up(least + RUN_TO_RUN_MARGIN, MIB);
    return FAIL(STATUS_NO_MEMORY,
                "%s: %s of %s is too small; the least that works is --mem %" PRIu64
                "M (resident weights take %s%s)",
                facts->model_path, wishes.budget ? "a budget" : "this machine's default budget",
                size_text(budget).text, mebibytes, size_text(network_resident_bytes(facts->network)).text,
                wishes.context || wishes.chunk ? "; a smaller -c or -b may need less" : "");
}

/* Chooses the context and then the chunk, each as long as the arena allows, unless it was asked for. */
static void choose_lengths(SlabSizing sizing, PlanWishes wishes, uint64_t slabs, Plan *plan) {
    uint64_t spare = slabs - sizing_slot_slabs(sizing, sizing.facts->layout->shape.top_k);
    uint32_t longest = longest_context(sizing.facts, wishes);
    uint64_t for_states = subtract(
        spare, sizing_scratch_slabs(sizing, min_u64(wishes.chunk ? wishes.chunk : USEFUL_CHUNK, longest)));
    for_states = min_u64(for_states, plan->budget / CONTEXT_SHARE / sizing.slab_bytes);
    plan->context = sizing_most_tokens(sizing, sizing_state_slabs, for_states,
                                       shortest_context(sizing.facts, wishes), longest);
    plan->context = sizing_most_tokens(sizing, sizing_state_and_saving_slabs, spare,
                                       shortest_context(sizing.facts, wishes), plan->context);
    /* Half the arena stays with the slots, so that a long prompt does not empty the cache. */
    uint64_t for_scratch = spare - sizing_state_slabs(sizing, plan->context);
    if (sizing.facts->layout->class_count > 0)
        for_scratch = min_u64(for_scratch, slabs / 2);
    uint32_t largest = wishes.most_chunk ? wishes.most_chunk : MAX_DEFAULT_CHUNK;
    plan->chunk = wishes.chunk ? min_u64(wishes.chunk, plan->context)
                               : sizing_most_tokens(sizing, sizing_scratch_slabs, for_scratch, 1,
                                                    min_u64(largest, plan->context));
}

/* With a GPU, a chunk takes little scratch in RAM, and that would cut short a prompt which goes through the
 * model in pieces. So scratch may grow to what a whole context needs there, if half the arena stays free. */
static void allow_long_prompts(SlabSizing sizing, uint64_t slabs, Plan *plan) {
    const PlanFacts *facts = sizing.facts;
    if (!facts->gpu || facts->layout->class_count == 0 || plan->context <= plan->chunk)
        return;
    ScratchSize size = scratch_measure_pieces(facts->network, facts->device, facts->gpu, plan->context,
                                              plan->context, plan->chunk);
    uint64_t room = min_u64(
        subtract(slabs / 2, plan->arena.state_slabs),
        subtract(slabs, plan->arena.state_slabs + sizing_slot_slabs(sizing, facts->layout->shape.top_k)));
    uint64_t wanted = min_u64(divide_up(size.bytes[ON_CPU], sizing.slab_bytes), room);
    plan->arena.scratch_slabs = max_u64(plan->arena.scratch_slabs, wanted);
}

/* Sets the number of slots, of which the budget holds `most`. */
static Status choose_slots(const PlanFacts *facts, PlanWishes wishes, uint32_t most, Plan *plan) {
    uint32_t least = facts->layout->shape.top_k;
    plan->slots = wishes.slots ? min_u64(wishes.slots, most) : most;
    if (wishes.slots == 0)
        return STATUS_OK;
    if (wishes.slots < least || (wishes.slots > most && wishes.budget))
        return FAIL(wishes.slots < least ? STATUS_INVALID : STATUS_NO_MEMORY,
                    "%s: --cache-slots must be from %u to %u: a token uses %u experts in each layer, and a "
                    "budget of %s holds %u",
                    facts->model_path, least, most, least, size_text(plan->budget).text, most);
    if (wishes.slots > most)
        report_note("%u cache slots do not fit in the %s that are free; using %u", wishes.slots,
                    size_text(facts->available).text, most);
    return STATUS_OK;
}

uint64_t plan_headroom(uint64_t available) {
    return max_u64(LEAST_HEADROOM, available / 10);
}

uint64_t plan_budget(const PlanFacts *facts, PlanWishes wishes) {
    if (wishes.budget)
        return wishes.budget;
    return subtract(facts->available, plan_headroom(facts->available));
}

Status plan_make(const PlanFacts *facts, PlanWishes wishes, Plan *plan) {
    wishes.slots = min_u64(wishes.slots, layout_expert_count(facts->layout));
    *plan = (Plan){.budget = plan_budget(facts, wishes)};
    SlabSizing finest = sizing_finest(facts, ON_CPU);
    uint64_t least =
        max_u64(budget_for_slabs(finest, wishes, least_slabs(finest, wishes)), facts->peak_bytes);
    /* The GPU's weights pass through RAM while loading, before any of the arena is in use. */
    least = max_u64(least, budget_for_slabs(finest, wishes, 0) + network_staging_bytes(facts->network));
    if (plan->budget < least)
        return refuse_budget(facts, wishes, plan->budget, least);

    SlabSizing sizing = best_sizing(facts, wishes, plan->budget);
    uint64_t slabs = slabs_in_budget(sizing, wishes, plan->budget);
    choose_lengths(sizing, wishes, slabs, plan);
    plan->arena = sizing_shape(sizing, plan->context, plan->chunk);
    allow_long_prompts(sizing, slabs, plan);
    uint32_t wanted_slots = wishes.slots ? wishes.slots : layout_expert_count(facts->layout);
    uint64_t useful_slabs = (uint64_t)plan->arena.scratch_slabs + plan->arena.state_slabs +
                            layout_slabs_for_any_slots(facts->layout, sizing.slab_bytes, wanted_slots);
    /* A default budget grows to hold the slots that were asked for. */
    if (wishes.slots && !wishes.budget && useful_slabs > slabs) {
        uint64_t most = subtract(facts->available, SLOTS_HEADROOM);
        plan->budget = min_u64(budget_for_slabs(sizing, wishes, useful_slabs), most);
        slabs = slabs_in_budget(sizing, wishes, plan->budget);
    }
    plan->arena.slabs = (uint32_t)min_u64(slabs, useful_slabs);
    plan->program_bytes = program_bytes(sizing, wishes, plan->arena.slabs);
    return choose_slots(facts, wishes, max_u64(sizing_most_slots(sizing, slabs), facts->layout->shape.top_k),
                        plan);
}

bool plan_spare(const PlanFacts *facts, PlanWishes wishes, uint64_t bytes, Plan *plan) {
    SlabSizing sizing = sizing_finest(facts, ON_CPU);
    sizing.slab_bytes = plan->arena.slab_bytes;
    uint64_t slabs = plan->arena.slabs;
    uint64_t needed = budget_for_slabs(sizing, wishes, slabs) + bytes;
    uint64_t given_up = divide_up(subtract(needed, plan->budget), sizing.slab_bytes);
    if (given_up == 0)
        return true;
    uint64_t slot_slabs = slabs - plan->arena.scratch_slabs - plan->arena.state_slabs;
    uint32_t most = sizing_most_slots(sizing, subtract(slabs, given_up));
    if (given_up * SLABS_FOR_EACH_SPARED > slot_slabs ||
        most < max_u64(wishes.slots, facts->layout->shape.top_k))
        return false;
    plan->arena.slabs -= (uint32_t)given_up;
    plan->slots = min_u64(plan->slots, most);
    return true;
}
