/* Decides which experts have VRAM slots, and follows the RAM cache from layer to layer.
 *
 * A VRAM slot is pinned against eviction while it is being filled, and while the layer that chose it is
 * the current one. When a layer ends, the copy queue is told to wait for all that was launched until then,
 * so a slot that is not pinned can safely be overwritten. */
#include <stdlib.h>

#include "cache/vram/vram_cache_state.h"

/* The gain of the bus is averaged over about the last ten tokens of a model with 48 layers. */
#define GAIN_WEIGHT 0.002

bool vram_is_chosen(const VramCache *vram, ExpertKey key) {
    for (uint32_t i = 0; i < vram->chosen_count; i++)
        if (vram_key(vram, vram->chosen[i]) == key)
            return true;
    return false;
}

/* Returns whether the expert's RAM is page-locked for the GPU. That part is the start of the arena, so the
 * expert's last byte decides. */
static bool is_pinned(const VramCache *vram, ExpertKey key, const uint8_t *const *extents) {
    uint32_t last = layout_layer(vram->layout, key)->extent_count - 1;
    Region pinned = vram->options.pinned;
    return pinned.size > 0 &&
           extents[last] + layout_extents(vram->layout, key)[last].length <= pinned.data + pinned.size;
}

static void transfer_landed(void *owner, VramTransfer transfer) {
    VramCache *vram = owner;
    bool promoted = transfer.kind == TRANSFER_PROMOTION;
    expert_cache_let_go(vram->ram, transfer.key, !promoted || !vram->options.exclusive);
    if (promoted)
        slots_pin(vram->slots, transfer.key, vram_is_chosen(vram, transfer.key));
}

void vram_end_layer(VramCache *vram) {
    Gpu *gpu = vram->gpu;
    gpu->ops->hold_until(gpu, GPU_COPY, gpu->ops->mark(gpu, GPU_COMPUTE));
    for (uint32_t i = 0; i < vram->chosen_count; i++) {
        ExpertKey key = vram_key(vram, vram->chosen[i]);
        if (slots_find(vram->slots, key))
            slots_pin(vram->slots, key, link_find(&vram->link, key));
    }
    vram->chosen_count = vram->hit_count = vram->hits_taken = 0;
}

/* Lists an expert that the current layer needs. If it is in VRAM, it is pinned and joins the hits. */
static void choose(VramCache *vram, uint32_t expert) {
    ExpertKey key = vram_key(vram, expert);
    const VramTransfer *transfer = link_find(&vram->link, key);
    uint32_t place = vram->chosen_count++;
    vram->chosen[place] = (uint16_t)expert;
    if (!slots_find(vram->slots, key)) {
        /* The CPU may be about to read what is being demoted. */
        while (transfer && transfer->kind == TRANSFER_DEMOTION && link_find(&vram->link, key))
            link_retire(&vram->link, vram->link.count - 1);
        return;
    }
    if (transfer)
        vram->gpu->ops->hold_until(vram->gpu, GPU_COMPUTE, transfer->done);
    slots_pin(vram->slots, key, true);
    vram->chosen[place] = vram->chosen[vram->hit_count];
    vram->chosen[vram->hit_count++] = (uint16_t)expert;
}

/* Only a pass of one token tells what the bus is worth in decoding. */
static void note_gain_of_bus(VramCache *vram, const uint32_t *uses) {
    uint32_t all_uses = 0;
    uint32_t misses = 0;
    for (uint32_t expert = 0; expert < vram->layout->shape.experts; expert++) {
        all_uses += uses[expert];
        if (uses[expert] > 0 && !slots_find(vram->slots, vram_key(vram, expert)))
            misses++;
    }
    if (all_uses > vram->layout->shape.top_k)
        return;
    WorkShare share = {.cpu_seconds_per_work = vram->cpu_seconds_per_work,
                       .link_seconds_per_byte = vram->link.seconds_per_byte};
    uint64_t bytes = vram_cache_expert_bytes(vram);
    /* An expert that gets a free slot spares the CPU at its later uses too. */
    double gain = vram->is_full ? share_gain_of_link(share, bytes, misses)
                                : misses * share_work(bytes, 1) * share.cpu_seconds_per_work;
    vram->gain_of_bus += GAIN_WEIGHT * (gain - vram->gain_of_bus);
}

static void begin_layer(void *user, uint32_t layer, const uint32_t *uses) {
    VramCache *vram = user;
    if (vram->frozen) {
        vram->layer = layer;
        note_gain_of_bus(vram, uses);
        return;
    }
    vram_end_layer(vram);
    link_retire(&vram->link, MAX_TRANSFERS);
    if (layer != vram->layer + 1)
        vram->staged_count = 0;
    vram->layer = layer;
    for (uint32_t expert = 0; expert < vram->layout->shape.experts; expert++)
        if (uses[expert] > 0)
            choose(vram, expert);
    note_gain_of_bus(vram, uses);
}

static void finish_transfers(void *user) {
    link_retire(&((VramCache *)user)->link, 0);
}

/* What leaves VRAM is still among the most used experts, so RAM takes it rather than the disk. */
static void demote(void *user, ExpertKey key) {
    VramCache *vram = user;
    uint8_t *extents[MAX_EXPERT_EXTENTS];
    if (!expert_cache_adopt(vram->ram, key, extents))
        return;
    if (vram->decoding && !is_pinned(vram, key, (const uint8_t *const *)extents)) {
        expert_cache_let_go(vram->ram, key, false);
        return;
    }
    link_copy_out(&vram->link, key, extents, slots_find(vram->slots, key));
    link_add(&vram->link, key, TRANSFER_DEMOTION);
    vram->counters.demotions++;
}

static void reclaim_slab(void *user, uint32_t slab) {
    VramCache *vram = user;
    vram_end_layer(vram);
    slots_vacate(vram->slots, slab);
    finish_transfers(vram);
}

static void move_slot(void *user, uint8_t *to, const uint8_t *from, size_t bytes) {
    Gpu *gpu = user;
    gpu->ops->copy_within(gpu, GPU_COPY, (DeviceMemory *)to, (const DeviceMemory *)from, bytes);
    gpu->ops->hold_until(gpu, GPU_COMPUTE, gpu->ops->mark(gpu, GPU_COPY));
}

Status vram_arena_create(Gpu *gpu, ArenaShape shape, uint8_t *memory, Arena **arena) {
    return arena_create_in(shape, (ForeignMemory){.start = memory, .copy = move_slot, .user = gpu}, arena);
}

size_t vram_cache_bytes(const ExpertLayout *layout, ArenaShape arena) {
    return sizeof(VramCache) + layout->shape.experts * sizeof(uint16_t) + slots_bytes(layout, arena) +
           slot_table_bytes(layout);
}

Status vram_cache_create(const ExpertLayout *layout, Arena *arena, ExpertCache *ram, VramOptions options,
                         VramCache **out) {
    VramCache *vram = malloc(sizeof *vram);
    if (!vram)
        return FAIL_NO_MEMORY();
    *vram =
        (VramCache){.layout = layout,
                    .options = options,
                    .gpu = options.gpu,
                    .ram = ram,
                    .link = {.gpu = options.gpu, .layout = layout, .landed = transfer_landed, .owner = vram},
                    .chosen = calloc(layout->shape.experts, sizeof(uint16_t))};
    Status status = vram->chosen
                        ? slots_create(arena, layout, expert_cache_policy(ram), options.slots, &vram->slots)
                        : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        status = slot_table_init(&vram->table, layout,
                                 options.upload_memory +
                                     2 * (size_t)options.upload_experts * layout->largest_slot);
    if (status != STATUS_OK) {
        vram_cache_destroy(vram);
        return status;
    }
    slots_watch(vram->slots, demote, vram);
    arena_set_borrower(arena, reclaim_slab, vram);
    expert_cache_set_upper_tier(
        ram,
        (UpperTier){.slots = vram->slots, .begin = begin_layer, .let_go = finish_transfers, .user = vram});
    *out = vram;
    return STATUS_OK;
}

void vram_cache_destroy(VramCache *vram) {
    if (!vram)
        return;
    slots_destroy(vram->slots);
    slot_table_release(&vram->table);
    free(vram->chosen);
    free(vram);
}

uint64_t vram_cache_expert_bytes(const VramCache *vram) {
    return layout_expert_bytes(vram->layout, vram_key(vram, 0));
}

bool vram_cache_has_all(const VramCache *vram) {
    return vram->hit_count == vram->chosen_count;
}

Arrival vram_arrival_at(const VramCache *vram, uint16_t expert, uint8_t *slot) {
    Arrival arrival = {.expert = expert, .first = true, .whole = true};
    link_find_extents(&vram->link, vram_key(vram, expert), slot, (uint8_t **)arrival.extents);
    return arrival;
}

uint32_t vram_cache_take_hits(VramCache *vram, Arrival *arrivals, uint32_t most) {
    uint32_t count = min_u64(most, vram->hit_count - vram->hits_taken);
    for (uint32_t i = 0; i < count; i++) {
        uint16_t expert = vram->chosen[vram->hits_taken++];
        arrivals[i] = vram_arrival_at(vram, expert, slots_find(vram->slots, vram_key(vram, expert)));
    }
    return count;
}

uint8_t *vram_admit(VramCache *vram, ExpertKey key, bool decoding) {
    vram->decoding = decoding;
    uint8_t *slot = slots_admit(vram->slots, key, ADMIT_TO_FREE);
    vram->is_full = !slot;
    if (!slot && expert_cache_expects_more_rows(vram->ram))
        slot = slots_admit(vram->slots, key, ADMIT_DEMAND);
    const Policy *policy = expert_cache_policy(vram->ram);
    double gain = vram->options.policy == POLICY_LFU ? SWAP_GAIN : 1;
    ExpertKey coldest;
    if (!slot && decoding && slots_coldest(vram->slots, &coldest) &&
        policy_worth(policy, key) > gain * policy_worth(policy, coldest))
        slot = slots_admit(vram->slots, key, ADMIT_DEMAND);
    vram->decoding = false;
    if (slot)
        vram->counters.promotions++;
    return slot;
}

void vram_start_promotion(VramCache *vram, ExpertKey key, bool decoding) {
    uint8_t *slot = vram_admit(vram, key, decoding);
    uint8_t *extents[MAX_EXPERT_EXTENTS];
    if (!slot)
        return;
    expert_cache_hold(vram->ram, key, extents);
    link_copy_in(&vram->link, key, slot, (const uint8_t *const *)extents);
    link_add(&vram->link, key, TRANSFER_PROMOTION);
}

bool vram_cache_is_pinned(const VramCache *vram, const Arrival *arrival) {
    return is_pinned(vram, vram_key(vram, arrival->expert), arrival->extents);
}

void vram_cache_promote(VramCache *vram, const Arrival *arrival, bool decoding) {
    vram->counters.cpu_uses++;
    if (vram->link.count >= MAX_BACKGROUND || !vram_cache_is_pinned(vram, arrival))
        return;
    if (vram->frozen)
        vram_wait_for_thaw(vram, vram_key(vram, arrival->expert));
    else
        vram_start_promotion(vram, vram_key(vram, arrival->expert), decoding);
}

double vram_cache_gain_of_bus(const VramCache *vram) {
    return vram->gain_of_bus;
}

WorkShare vram_cache_start_share(VramCache *vram) {
    link_retire(&vram->link, MAX_TRANSFERS);
    return (WorkShare){.cpu_seconds_per_work = vram->cpu_seconds_per_work,
                       .link_seconds_per_byte = vram->link.seconds_per_byte,
                       .link_bytes = vram->link.bytes};
}

void vram_cache_end_share(VramCache *vram, const WorkShare *share, double cpu_seconds) {
    vram->cpu_seconds_per_work = share_cpu_rate(share, cpu_seconds);
}

void vram_cache_finish_copies(VramCache *vram) {
    finish_transfers(vram);
}

void vram_cache_set_pinned(VramCache *vram, Region pinned) {
    vram->options.pinned = pinned;
}

Status vram_cache_fill(VramCache *vram, const bool *on_gpu, const Observer *observer) {
    /* Promotions may free RAM slots for more experts, so this repeats until VRAM gains none. */
    uint32_t held;
    do {
        held = slots_held(vram->slots);
        TRY(expert_cache_fill(vram->ram, true, observer));
        uint32_t count;
        const ExpertKey *order = expert_cache_fill_order(vram->ram, &count);
        for (const ExpertKey *key = order; key < order + count; key++)
            if (on_gpu[*key / vram->layout->shape.experts] && expert_cache_holds(vram->ram, *key) &&
                !vram_cache_holds(vram, *key))
                vram_start_promotion(vram, *key, false);
        finish_transfers(vram);
    } while (held != slots_held(vram->slots));
    return vram->gpu->device.ops->wait(&vram->gpu->device);
}

bool vram_cache_holds(const VramCache *vram, ExpertKey key) {
    return slots_find(vram->slots, key);
}

const VramCounters *vram_cache_counters(const VramCache *vram) {
    return &vram->counters;
}
