/* A VRAM slot is pinned against eviction while it is being filled, and while the layer that chose it is
 * the current one. When a layer ends, the copy queue is told to wait for all that was launched until then,
 * so a slot that is not pinned can safely be overwritten. */
#include "cache/vram/vram_cache.h"

#include <stdlib.h>

#include "cache/vram/vram_link.h"
#include "io/base/basics.h"

/* Background copies stop at this many transfers, since an upload that a layer waits for queues behind them.
 */
enum { MAX_BACKGROUND = 4 };

/* The gain of the bus is averaged over about the last ten tokens of a model with 48 layers. */
#define GAIN_WEIGHT 0.002

struct VramCache {
    const ExpertLayout *layout;
    VramOptions options;
    Gpu *gpu;
    ExpertCache *ram;
    Slots *slots;
    VramLink link;
    VramCounters counters;
    double cpu_seconds_per_work;

    /* The current layer. */
    uint32_t layer;
    uint16_t *chosen; /* its hits first */
    uint32_t chosen_count, hit_count, hits_taken;

    bool decoding; /* an expert is being admitted between two tokens of a reply, so no copy may block */
    bool is_full;  /* the last expert that asked for a free slot got none */
    uint32_t upload_half;
    GpuMark before_last_upload;

    /* The experts of the next layer, or else of this one, that were uploaded ahead of it. */
    ExpertKey staged[MAX_ARRIVALS];
    uint32_t staged_count;
    GpuMark staged_done;

    SlotTable table;
    bool frozen;
    ExpertKey waiting[MAX_BACKGROUND]; /* for promotion at the thaw, the most valuable first */
    uint32_t waiting_count;
    double gain_of_bus;
};

static ExpertKey key_of(const VramCache *vram, uint32_t expert) {
    return shape_key(vram->layout->shape, vram->layer, expert);
}

static bool is_chosen(const VramCache *vram, ExpertKey key) {
    for (uint32_t i = 0; i < vram->chosen_count; i++)
        if (key_of(vram, vram->chosen[i]) == key)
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
        slots_pin(vram->slots, transfer.key, is_chosen(vram, transfer.key));
}

static void end_layer(VramCache *vram) {
    Gpu *gpu = vram->gpu;
    gpu->ops->hold_until(gpu, GPU_COPY, gpu->ops->mark(gpu, GPU_COMPUTE));
    for (uint32_t i = 0; i < vram->chosen_count; i++) {
        ExpertKey key = key_of(vram, vram->chosen[i]);
        if (slots_find(vram->slots, key))
            slots_pin(vram->slots, key, link_find(&vram->link, key));
    }
    vram->chosen_count = vram->hit_count = vram->hits_taken = 0;
}

/* Lists an expert that the current layer needs. If it is in VRAM, it is pinned and joins the hits. */
static void choose(VramCache *vram, uint32_t expert) {
    ExpertKey key = key_of(vram, expert);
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
        if (uses[expert] > 0 && !slots_find(vram->slots, key_of(vram, expert)))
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
    end_layer(vram);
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
    end_layer(vram);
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
    return layout_expert_bytes(vram->layout, key_of(vram, 0));
}

bool vram_cache_has_all(const VramCache *vram) {
    return vram->hit_count == vram->chosen_count;
}

static Arrival arrival_at(const VramCache *vram, uint16_t expert, uint8_t *slot) {
    Arrival arrival = {.expert = expert, .first = true, .whole = true};
    link_find_extents(&vram->link, key_of(vram, expert), slot, (uint8_t **)arrival.extents);
    return arrival;
}

uint32_t vram_cache_take_hits(VramCache *vram, Arrival *arrivals, uint32_t most) {
    uint32_t count = min_u64(most, vram->hit_count - vram->hits_taken);
    for (uint32_t i = 0; i < count; i++) {
        uint16_t expert = vram->chosen[vram->hits_taken++];
        arrivals[i] = arrival_at(vram, expert, slots_find(vram->slots, key_of(vram, expert)));
    }
    return count;
}

/* Returns a VRAM slot for the expert, or NULL if it is not worth one. A prompt passes through most
 * experts, so prefill only fills slots that are free, unless the layer will run again for more of the prompt.
 */
static uint8_t *admit(VramCache *vram, ExpertKey key, bool decoding) {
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

static void promote(VramCache *vram, ExpertKey key, bool decoding) {
    uint8_t *slot = admit(vram, key, decoding);
    uint8_t *extents[MAX_EXPERT_EXTENTS];
    if (!slot)
        return;
    expert_cache_hold(vram->ram, key, extents);
    link_copy_in(&vram->link, key, slot, (const uint8_t *const *)extents);
    link_add(&vram->link, key, TRANSFER_PROMOTION);
}

bool vram_cache_is_pinned(const VramCache *vram, const Arrival *arrival) {
    return is_pinned(vram, key_of(vram, arrival->expert), arrival->extents);
}

/* Keeps the expert in the list for the thaw, if it is among the most valuable so far. */
static void wait_for_thaw(VramCache *vram, ExpertKey key) {
    const Policy *policy = expert_cache_policy(vram->ram);
    uint32_t place = vram->waiting_count;
    vram->waiting_count = min_u64(place + 1, MAX_BACKGROUND);
    for (; place > 0 && policy_worth(policy, vram->waiting[place - 1]) < policy_worth(policy, key); place--)
        if (place < MAX_BACKGROUND)
            vram->waiting[place] = vram->waiting[place - 1];
    if (place < MAX_BACKGROUND)
        vram->waiting[place] = key;
}

void vram_cache_promote(VramCache *vram, const Arrival *arrival, bool decoding) {
    vram->counters.cpu_uses++;
    if (vram->link.count >= MAX_BACKGROUND || !vram_cache_is_pinned(vram, arrival))
        return;
    if (vram->frozen)
        wait_for_thaw(vram, key_of(vram, arrival->expert));
    else
        promote(vram, key_of(vram, arrival->expert), decoding);
}

void vram_cache_freeze(VramCache *vram) {
    if (vram->chosen_count > 0)
        end_layer(vram);
    finish_transfers(vram);
    slot_table_update(&vram->table, vram->gpu, vram->slots);
    vram->frozen = true;
    vram->waiting_count = 0;
    vram->staged_count = 0;
}

void vram_cache_thaw(VramCache *vram) {
    vram->frozen = false;
    for (const ExpertKey *key = vram->waiting; key < vram->waiting + vram->waiting_count; key++)
        if (expert_cache_holds(vram->ram, *key) && !vram_cache_holds(vram, *key) &&
            !link_find(&vram->link, *key))
            promote(vram, *key, true);
}

double vram_cache_gain_of_bus(const VramCache *vram) {
    return vram->gain_of_bus;
}

LayerTable vram_cache_layer_table(const VramCache *vram, uint32_t layer) {
    LayerTable table = {.slots = slot_table_of_layer(&vram->table, layer)};
    link_find_extents(&vram->link, shape_key(vram->layout->shape, layer, 0), vram->options.upload_memory,
                      table.extents);
    return table;
}

/* An uploaded expert that is worth a slot need not cross the bus again. */
static void keep_upload(VramCache *vram, ExpertKey key, const uint8_t *uploaded, bool decoding) {
    const ExpertLayout *layout = vram->layout;
    uint8_t *slot = admit(vram, key, decoding);
    if (slot)
        vram->gpu->ops->copy_within(vram->gpu, GPU_COPY, (DeviceMemory *)slot, (const DeviceMemory *)uploaded,
                                    layout->classes[layout->layer_classes[vram->layer]].slot_bytes);
    link_add(&vram->link, key, slot ? TRANSFER_PROMOTION : TRANSFER_UPLOAD);
}

/* The upload memory has two halves: one is filled while kernels read the other. */
static uint8_t *upload_place(const VramCache *vram, uint32_t index) {
    size_t place = (size_t)vram->upload_half * vram->options.upload_experts + index;
    return vram->options.upload_memory + place * vram->layout->largest_slot;
}

static void switch_upload_half(VramCache *vram) {
    Gpu *gpu = vram->gpu;
    vram->upload_half ^= 1;
    vram->staged_count = 0;
    /* One upload stays queued behind the one in progress; more would only hold RAM slots. */
    link_retire(&vram->link, vram->options.upload_experts + MAX_BACKGROUND);
    gpu->ops->hold_until(gpu, GPU_COPY, vram->before_last_upload);
    vram->before_last_upload = gpu->ops->mark(gpu, GPU_COMPUTE);
}

static void copy_to_upload_place(VramCache *vram, ExpertKey key, uint32_t index) {
    uint8_t *extents[MAX_EXPERT_EXTENTS];
    expert_cache_hold(vram->ram, key, extents);
    link_copy_in(&vram->link, key, upload_place(vram, index), (const uint8_t *const *)extents);
}

uint32_t vram_cache_upload(VramCache *vram, Arrival *arrivals, uint32_t count, bool decoding) {
    Gpu *gpu = vram->gpu;
    count = min_u64(count, vram->options.upload_experts);
    switch_upload_half(vram);
    for (uint32_t i = 0; i < count; i++) {
        copy_to_upload_place(vram, key_of(vram, arrivals[i].expert), i);
        arrivals[i] = arrival_at(vram, arrivals[i].expert, upload_place(vram, i));
    }
    gpu->ops->hold_until(gpu, GPU_COMPUTE, gpu->ops->mark(gpu, GPU_COPY));
    for (uint32_t i = 0; i < count; i++)
        keep_upload(vram, key_of(vram, arrivals[i].expert), upload_place(vram, i), decoding);
    vram->counters.uploads += count;
    return count;
}

/* Finds the layer's expert that is worth most, of those that RAM alone holds and that are not on their way.
 */
static bool find_likeliest(const VramCache *vram, uint32_t layer, ExpertKey *likeliest) {
    const Policy *policy = expert_cache_policy(vram->ram);
    uint32_t experts = vram->layout->shape.experts;
    double most = -1;
    ExpertKey first = shape_key(vram->layout->shape, layer, 0);
    for (ExpertKey key = first; key < first + experts; key++) {
        if (policy_worth(policy, key) <= most || vram_cache_holds(vram, key) ||
            !expert_cache_holds(vram->ram, key) || link_find(&vram->link, key))
            continue;
        most = policy_worth(policy, key);
        *likeliest = key;
    }
    return most >= 0;
}

void vram_cache_stage_next_layer(VramCache *vram) {
    uint32_t layer = vram->layer + 1;
    ExpertKey key = 0;
    /* While VRAM has free slots, a plain upload is better, since the expert then stays. */
    if (layer >= vram->layout->shape.layers || !vram->is_full || !find_likeliest(vram, layer, &key))
        return;
    switch_upload_half(vram);
    while (vram->staged_count < vram->options.upload_experts && find_likeliest(vram, layer, &key)) {
        copy_to_upload_place(vram, key, vram->staged_count);
        link_add(&vram->link, key, TRANSFER_UPLOAD);
        vram->staged[vram->staged_count++] = key;
    }
    vram->staged_done = vram->gpu->ops->mark(vram->gpu, GPU_COPY);
}

uint32_t vram_cache_take_staged(VramCache *vram, Arrival arrivals[MAX_ARRIVALS]) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < vram->staged_count; i++)
        if (is_chosen(vram, vram->staged[i]))
            arrivals[count++] =
                arrival_at(vram, vram->staged[i] % vram->layout->shape.experts, upload_place(vram, i));
    if (count > 0)
        vram->gpu->ops->hold_until(vram->gpu, GPU_COMPUTE, vram->staged_done);
    vram->staged_count = 0;
    vram->counters.uploads += count;
    return count;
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
                promote(vram, *key, false);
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
