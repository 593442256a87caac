#include "runtime/plan/slab_sizing.h"

#include "runtime/offload.h"

enum { MIN_DEFAULT_CONTEXT = 256, MAX_SLOTS_PER_SLAB = 32 };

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

uint64_t cut_state_slabs(Cut cut, uint32_t context) {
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

uint64_t cut_scratch_slabs(Cut cut, uint32_t chunk) {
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

uint64_t cut_state_and_saving_slabs(Cut cut, uint32_t context) {
    return cut_state_slabs(cut, context) + saving_slabs(cut, context);
}

ArenaShape cut_shape(Cut cut, uint32_t context, uint32_t chunk) {
    return (ArenaShape){.slab_bytes = cut.slab_bytes,
                        .scratch_slabs =
                            (uint32_t)max_u64(cut_scratch_slabs(cut, chunk), saving_slabs(cut, context)),
                        .state_slabs = (uint32_t)cut_state_slabs(cut, context)};
}

uint64_t cut_slot_slabs(Cut cut, uint32_t slots) {
    return layout_slabs_for_slots(cut.facts->layout, cut.slab_bytes, slots);
}

uint32_t cut_most_tokens(Cut cut, SlabsFor *need, uint64_t slabs, uint32_t least, uint32_t most) {
    while (least < most) {
        uint32_t middle = most - (most - least) / 2;
        if (need(cut, middle) <= slabs)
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

uint32_t cut_most_slots(Cut cut, uint64_t slabs) {
    cut.sessions = 1;
    uint64_t left = subtract(slabs, cut_scratch_slabs(cut, 1) + cut_state_slabs(cut, 1));
    return layout_slots_in_slabs(cut.facts->layout, cut.slab_bytes, (uint32_t)left);
}

Cut cut_finest(const PlanFacts *facts, Place place) {
    Cut cut = {facts, place, .sessions = max_u64(facts->sessions, 1)};
    cut.slab_bytes = round_up(max_u64(facts->layout->largest_slot, largest_page(cut)), DIRECT_ALIGNMENT);
    return cut;
}

bool cut_candidate(Cut finest, uint32_t index, Cut *cut) {
    const ExpertLayout *layout = finest.facts->layout;
    if (index >= layout->class_count * MAX_SLOTS_PER_SLAB)
        return false;
    *cut = finest;
    cut->slab_bytes =
        max_u64(layout->classes[index / MAX_SLOTS_PER_SLAB].slot_bytes * (index % MAX_SLOTS_PER_SLAB + 1),
                finest.slab_bytes);
    return true;
}
