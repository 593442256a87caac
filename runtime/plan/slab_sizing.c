#include "runtime/plan/slab_sizing.h"

#include "runtime/forward/scratch_plan.h"
#include "runtime/offload.h"

enum { MIN_DEFAULT_CONTEXT = 256, MAX_SLOTS_PER_SLAB = 32 };

/* Returns the size of a page of the layer's state, or 0 if that state lives in the other arena. */
static size_t page_bytes(SlabSizing sizing, uint32_t index) {
    const Layer *layer = sizing.facts->network->stateful[index];
    if (network_state_place(sizing.facts->network, index) != sizing.place)
        return 0;
    const Device *device = sizing.place == ON_GPU ? &sizing.facts->gpu->device : sizing.facts->device;
    return round_up(layer->state->page_bytes(layer, device), PAGE_ALIGNMENT);
}

static size_t largest_page(SlabSizing sizing) {
    size_t largest = PAGE_ALIGNMENT;
    for (uint32_t i = 0; i < sizing.facts->network->stateful_count; i++)
        largest = max_u64(largest, page_bytes(sizing, i));
    return largest;
}

/* Returns the pages that a context needs however the sessions divide it. Each of them may leave its last page
 * nearly empty. */
static uint64_t page_count(SlabSizing sizing, const Layer *layer, uint32_t context) {
    uint64_t alone = layer->state->page_count(layer, context);
    if (sizing.sessions == 1)
        return alone;
    uint64_t each = layer->state->page_count(layer, (uint32_t)divide_up(context, sizing.sessions));
    return max_u64(alone, sizing.sessions * min_u64(each + 1, alone));
}

uint64_t sizing_state_slabs(SlabSizing sizing, uint32_t context) {
    uint64_t pages = 0;
    uint64_t bytes = 0;
    uint64_t largest = largest_page(sizing);
    for (uint32_t i = 0; i < sizing.facts->network->stateful_count; i++) {
        uint64_t count =
            page_bytes(sizing, i) ? page_count(sizing, sizing.facts->network->stateful[i], context) : 0;
        pages += count;
        bytes += count * page_bytes(sizing, i);
    }
    /* Pages fill slabs in turn, so a slab wastes less than a page, and two in a row less than one slab. */
    uint64_t least_filled = max_u64(sizing.slab_bytes - largest + PAGE_ALIGNMENT, sizing.slab_bytes / 2);
    uint64_t slabs = min_u64(divide_up(pages, sizing.slab_bytes / largest), bytes / least_filled + 1);
    return slabs > 0 ? slabs + sizing.sessions - 1 : 0;
}

uint64_t sizing_scratch_slabs(SlabSizing sizing, uint32_t chunk) {
    const PlanFacts *facts = sizing.facts;
    uint32_t tokens = max_u64(chunk, min_u64(sizing.sessions, MAX_BATCH));
    ScratchSize size = scratch_measure_pass(facts->network, facts->device, facts->gpu, PASS_PREFILL, tokens);
    return divide_up(size.bytes[sizing.place], sizing.slab_bytes);
}

/* A saved state passes through the host's scratch, a layer at a time. */
static uint64_t saving_slabs(SlabSizing sizing, uint32_t context) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; sizing.place == ON_CPU && i < sizing.facts->network->stateful_count; i++) {
        const Layer *layer = sizing.facts->network->stateful[i];
        bytes = max_u64(bytes, layer->state->saved_bytes(layer, context));
    }
    return divide_up(bytes, sizing.slab_bytes);
}

uint64_t sizing_state_and_saving_slabs(SlabSizing sizing, uint32_t context) {
    return sizing_state_slabs(sizing, context) + saving_slabs(sizing, context);
}

ArenaShape sizing_shape(SlabSizing sizing, uint32_t context, uint32_t chunk) {
    return (ArenaShape){.slab_bytes = sizing.slab_bytes,
                        .scratch_slabs = (uint32_t)max_u64(sizing_scratch_slabs(sizing, chunk),
                                                           saving_slabs(sizing, context)),
                        .state_slabs = (uint32_t)sizing_state_slabs(sizing, context)};
}

uint64_t sizing_slot_slabs(SlabSizing sizing, uint32_t slots) {
    return layout_slabs_for_slots(sizing.facts->layout, sizing.slab_bytes, slots);
}

uint32_t sizing_most_tokens(SlabSizing sizing, SlabsFor *need, uint64_t slabs, uint32_t least,
                            uint32_t most) {
    while (least < most) {
        uint32_t middle = most - (most - least) / 2;
        if (need(sizing, middle) <= slabs)
            least = middle;
        else
            most = middle - 1;
    }
    return least;
}

uint32_t longest_context(const PlanFacts *facts, PlanWishes wishes) {
    uint32_t limit = wishes.most_context ? wishes.most_context : OFFLOAD_MAX_DEFAULT_CONTEXT;
    return wishes.context ? wishes.context : min_u64(facts->network->trained_context, limit);
}

uint32_t shortest_context(const PlanFacts *facts, PlanWishes wishes) {
    return wishes.context ? wishes.context : min_u64(facts->network->trained_context, MIN_DEFAULT_CONTEXT);
}

uint32_t sizing_most_slots(SlabSizing sizing, uint64_t slabs) {
    sizing.sessions = 1;
    uint64_t left = subtract(slabs, sizing_scratch_slabs(sizing, 1) + sizing_state_slabs(sizing, 1));
    return layout_slots_in_slabs(sizing.facts->layout, sizing.slab_bytes, (uint32_t)left);
}

SlabSizing sizing_finest(const PlanFacts *facts, Place place) {
    SlabSizing sizing = {.facts = facts, .place = place, .sessions = max_u64(facts->sessions, 1)};
    sizing.slab_bytes =
        round_up(max_u64(facts->layout->largest_slot, largest_page(sizing)), DIRECT_ALIGNMENT);
    return sizing;
}

bool sizing_candidate(SlabSizing finest, uint32_t index, SlabSizing *sizing) {
    const ExpertLayout *layout = finest.facts->layout;
    if (index >= layout->class_count * MAX_SLOTS_PER_SLAB)
        return false;
    *sizing = finest;
    sizing->slab_bytes =
        max_u64(layout->classes[index / MAX_SLOTS_PER_SLAB].slot_bytes * (index % MAX_SLOTS_PER_SLAB + 1),
                finest.slab_bytes);
    return true;
}
