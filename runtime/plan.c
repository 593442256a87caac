#include "runtime/plan.h"

#include <inttypes.h>

enum {
    MAX_DEFAULT_CONTEXT = 65536,
    MIN_DEFAULT_CONTEXT = 256,
    MAX_DEFAULT_CHUNK = 4096,
    USEFUL_CHUNK = 64, /* a default context leaves room for a chunk of this size */
    LEAST_SLABS = 32,  /* slabs stay small enough to be shared out finely */
    MAX_SLOTS_PER_SLAB = 32,
};

#define LEAST_HEADROOM (512 * MIB)
/* An explicit slot count may take the default budget this close to the available memory. */
#define SLOTS_HEADROOM (256 * MIB)
/* The process's own size differs a little from run to run. */
#define RUN_TO_RUN_MARGIN MIB

/* An arena, cut into slabs of one size. */
typedef struct {
    const PlanFacts *facts;
    Place place;
    uint32_t sessions;
    size_t slab_bytes;
} Cut;

typedef uint64_t SlabsFor(Cut cut, uint32_t tokens);

/* 0 for a state that lives in the other arena. */
static size_t page_bytes(Cut cut, uint32_t index) {
    const Layer *layer = cut.facts->network->stateful[index];
    if (network_state_place(cut.facts->network, index) != cut.place)
        return 0;
    const Device *device = cut.place == ON_GPU ? &cut.facts->gpu->device : cut.facts->device;
    return round_up(layer->state->page_bytes(layer, device), PAGE_ALIGNMENT);
}

static size_t largest_page(Cut cut) {
    size_t largest = PAGE_ALIGNMENT;
    for (uint32_t i = 0; i < cut.facts->network->stateful_count; i++)
        largest = max_u64(largest, page_bytes(cut, i));
    return largest;
}

/* Of a context that the sessions share in any way: each may leave its last page nearly empty. */
static uint64_t page_count(Cut cut, const Layer *layer, uint32_t context) {
    uint64_t alone = layer->state->page_count(layer, context);
    if (cut.sessions == 1)
        return alone;
    uint64_t each = layer->state->page_count(layer, (uint32_t)divide_up(context, cut.sessions));
    return max_u64(alone, cut.sessions * min_u64(each + 1, alone));
}

static uint64_t state_slabs(Cut cut, uint32_t context) {
    uint64_t pages = 0, bytes = 0, largest = largest_page(cut);
    for (uint32_t i = 0; i < cut.facts->network->stateful_count; i++) {
        uint64_t count = page_bytes(cut, i) ? page_count(cut, cut.facts->network->stateful[i], context) : 0;
        pages += count;
        bytes += count * page_bytes(cut, i);
    }
    /* Pages fill slabs in turn, so a slab wastes less than a page, and two in a row less than one slab. */
    uint64_t least_filled = max_u64(cut.slab_bytes - largest + PAGE_ALIGNMENT, cut.slab_bytes / 2);
    uint64_t slabs = min_u64(divide_up(pages, cut.slab_bytes / largest), bytes / least_filled + 1);
    return slabs > 0 ? slabs + cut.sessions - 1 : 0;
}

static uint64_t scratch_slabs(Cut cut, uint32_t chunk) {
    const PlanFacts *facts = cut.facts;
    uint32_t tokens = max_u64(chunk, min_u64(cut.sessions, MAX_BATCH));
    return divide_up(network_scratch_size(facts->network, facts->device, facts->gpu, tokens).bytes[cut.place],
                     cut.slab_bytes);
}

/* A saved state passes through the host's scratch, a layer at a time. */
static uint64_t saving_slabs(Cut cut, uint32_t context) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; cut.place == ON_CPU && i < cut.facts->network->stateful_count; i++) {
        const Layer *layer = cut.facts->network->stateful[i];
        bytes = max_u64(bytes, layer->state->saved_bytes(layer, context));
    }
    return divide_up(bytes, cut.slab_bytes);
}

static uint64_t state_and_saving_slabs(Cut cut, uint32_t context) {
    return state_slabs(cut, context) + saving_slabs(cut, context);
}

static ArenaShape reserved_shape(Cut cut, uint32_t context, uint32_t chunk) {
    return (ArenaShape){.slab_bytes = cut.slab_bytes,
                        .scratch_slabs =
                            (uint32_t)max_u64(scratch_slabs(cut, chunk), saving_slabs(cut, context)),
                        .state_slabs = (uint32_t)state_slabs(cut, context)};
}

static uint64_t slot_slabs(Cut cut, uint32_t slots) {
    return layout_slabs_for_slots(cut.facts->layout, cut.slab_bytes, slots);
}

/* The most tokens, from `least` to `most`, that need at most `slabs`; `least` if none does. */
static uint32_t most_tokens(Cut cut, SlabsFor *need, uint64_t slabs, uint32_t least, uint32_t most) {
    while (least < most) {
        uint32_t middle = most - (most - least) / 2;
        if (need(cut, middle) <= slabs)
            least = middle;
        else
            most = middle - 1;
    }
    return least;
}

static uint64_t subtract(uint64_t from, uint64_t amount) {
    return from > amount ? from - amount : 0;
}

static uint32_t longest_context(const PlanFacts *facts, PlanWishes wishes) {
    return wishes.context ? wishes.context : min_u64(facts->network->trained_context, MAX_DEFAULT_CONTEXT);
}

static uint32_t shortest_context(const PlanFacts *facts, PlanWishes wishes) {
    return wishes.context ? wishes.context : min_u64(facts->network->trained_context, MIN_DEFAULT_CONTEXT);
}

/* What lies outside the arena, apart from the weights: the program, the cache's books and the sessions'. */
static uint64_t program_bytes(Cut cut, PlanWishes wishes, uint64_t slabs) {
    const PlanFacts *facts = cut.facts;
    uint64_t bytes = facts->program_bytes + slabs * sizeof(uint64_t);
    for (uint32_t i = 0; i < facts->network->stateful_count; i++) {
        const Layer *layer = facts->network->stateful[i];
        bytes += cut.sessions * layer->state->bytes(layer, longest_context(facts, wishes));
    }
    if (facts->layout->class_count > 0)
        bytes += expert_cache_bytes(facts->layout, (ArenaShape){cut.slab_bytes, .slabs = (uint32_t)slabs},
                                    facts->policy);
    return bytes;
}

static uint64_t budget_for_slabs(Cut cut, PlanWishes wishes, uint64_t slabs) {
    return program_bytes(cut, wishes, slabs) + network_resident_bytes(cut.facts->network) +
           slabs * cut.slab_bytes;
}

static uint64_t slabs_in_budget(Cut cut, PlanWishes wishes, uint64_t budget) {
    uint64_t base = budget_for_slabs(cut, wishes, 0);
    return min_u64(subtract(budget, base) / (budget_for_slabs(cut, wishes, 1) - base), UINT32_MAX);
}

static uint64_t least_slabs(Cut cut, PlanWishes wishes) {
    ArenaShape shape = reserved_shape(cut, shortest_context(cut.facts, wishes),
                                      min_u64(max_u64(wishes.chunk, 1), longest_context(cut.facts, wishes)));
    return (uint64_t)shape.state_slabs + shape.scratch_slabs +
           slot_slabs(cut, cut.facts->layout->shape.top_k);
}

static Cut finest_cut(const PlanFacts *facts) {
    Cut cut = {facts, ON_CPU, .sessions = max_u64(facts->sessions, 1)};
    cut.slab_bytes = round_up(max_u64(facts->layout->largest_slot, largest_page(cut)), DIRECT_ALIGNMENT);
    return cut;
}

/* The slab size that the size classes fill with the least waste. */
static Cut best_cut(const PlanFacts *facts, PlanWishes wishes, uint64_t budget) {
    const ExpertLayout *layout = facts->layout;
    Cut finest = finest_cut(facts), best = finest;
    double best_share = 0;
    for (uint32_t i = 0; i < layout->class_count * MAX_SLOTS_PER_SLAB; i++) {
        size_t bytes = layout->classes[i / MAX_SLOTS_PER_SLAB].slot_bytes * (i % MAX_SLOTS_PER_SLAB + 1);
        Cut cut = finest;
        cut.slab_bytes = max_u64(bytes, finest.slab_bytes);
        uint64_t slabs = slabs_in_budget(cut, wishes, budget),
                 all = slot_slabs(cut, layout_expert_count(layout));
        if (bytes > finest.slab_bytes &&
            (min_u64(slabs, all) < LEAST_SLABS || slabs < 2 * least_slabs(cut, wishes)))
            continue;
        /* Scratch and states each leave one slab partly empty. */
        double share = (double)subtract(slabs, 2) / (double)all;
        if (share > best_share * 1.002) {
            best = cut;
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

static void choose_lengths(Cut cut, PlanWishes wishes, uint64_t slabs, Plan *plan) {
    uint64_t spare = slabs - slot_slabs(cut, cut.facts->layout->shape.top_k);
    uint32_t longest = longest_context(cut.facts, wishes);
    uint64_t for_states =
        subtract(spare, scratch_slabs(cut, min_u64(wishes.chunk ? wishes.chunk : USEFUL_CHUNK, longest)));
    for_states = min_u64(for_states, plan->budget / 4 / cut.slab_bytes);
    plan->context = most_tokens(cut, state_slabs, for_states, shortest_context(cut.facts, wishes), longest);
    plan->context =
        most_tokens(cut, state_and_saving_slabs, spare, shortest_context(cut.facts, wishes), plan->context);
    /* Half the arena stays with the slots, so that a long prompt does not empty the cache. */
    uint64_t for_scratch = spare - state_slabs(cut, plan->context);
    if (cut.facts->layout->class_count > 0)
        for_scratch = min_u64(for_scratch, slabs / 2);
    plan->chunk = wishes.chunk ? min_u64(wishes.chunk, plan->context)
                               : most_tokens(cut, scratch_slabs, for_scratch, 1,
                                             min_u64(MAX_DEFAULT_CHUNK, plan->context));
}

/* While decoding at the start of a context. */
static uint32_t most_slots(Cut cut, uint64_t slabs) {
    const ExpertLayout *layout = cut.facts->layout;
    cut.sessions = 1;
    uint64_t left = slabs - scratch_slabs(cut, 1) - state_slabs(cut, 1);
    return max_u64(layout_slots_in_slabs(layout, cut.slab_bytes, (uint32_t)left), layout->shape.top_k);
}

static Status choose_slots(const PlanFacts *facts, PlanWishes wishes, uint32_t most, Plan *plan) {
    uint32_t least = facts->layout->shape.top_k;
    plan->slots = wishes.slots ? min_u64(wishes.slots, most) : most;
    if (wishes.slots == 0)
        return STATUS_OK;
    if (wishes.slots < least || (wishes.slots > most && wishes.budget))
        return FAIL(wishes.slots < least ? STATUS_INVALID : STATUS_NO_MEMORY,
                    "%s: --cache-slots must be from %u to %u: a token uses %u experts in each layer, and a "
                    "budget of %s "
                    "holds %u",
                    facts->model_path, least, most, least, size_text(plan->budget).text, most);
    if (wishes.slots > most)
        report_note("%u cache slots do not fit in the %s that are free; using %u", wishes.slots,
                    size_text(facts->available).text, most);
    return STATUS_OK;
}

static uint64_t default_budget(const PlanFacts *facts) {
    return subtract(facts->available, max_u64(LEAST_HEADROOM, facts->available / 10));
}

Status plan_make(const PlanFacts *facts, PlanWishes wishes, Plan *plan) {
    wishes.slots = min_u64(wishes.slots, layout_expert_count(facts->layout));
    *plan = (Plan){.budget = wishes.budget ? wishes.budget : default_budget(facts)};
    Cut finest = finest_cut(facts);
    uint64_t least =
        max_u64(budget_for_slabs(finest, wishes, least_slabs(finest, wishes)), facts->peak_bytes);
    if (plan->budget < least)
        return refuse_budget(facts, wishes, plan->budget, least);

    Cut cut = best_cut(facts, wishes, plan->budget);
    uint64_t slabs = slabs_in_budget(cut, wishes, plan->budget);
    choose_lengths(cut, wishes, slabs, plan);
    plan->arena = reserved_shape(cut, plan->context, plan->chunk);
    uint32_t wanted_slots = wishes.slots ? wishes.slots : layout_expert_count(facts->layout);
    uint64_t useful_slabs = (uint64_t)plan->arena.scratch_slabs + plan->arena.state_slabs +
                            layout_slabs_for_any_slots(facts->layout, cut.slab_bytes, wanted_slots);
    if (wishes.slots && !wishes.budget && useful_slabs > slabs) {
        uint64_t most = subtract(facts->available, SLOTS_HEADROOM);
        plan->budget = min_u64(budget_for_slabs(cut, wishes, useful_slabs), most);
        slabs = slabs_in_budget(cut, wishes, plan->budget);
    }
    plan->arena.slabs = (uint32_t)min_u64(slabs, useful_slabs);
    plan->program_bytes = program_bytes(cut, wishes, plan->arena.slabs);
    return choose_slots(facts, wishes, most_slots(cut, slabs), plan);
}
