#include "runtime/layers/attention/kv_state.h"

#include "runtime/layers/attention/kv_calibration.h"
#include "runtime/layers/attention/kv_window.h"

enum { ENDLESS_WINDOW = 1 << 24 }; /* no context is longer */

typedef struct {
    uint32_t page_count;
    DeviceMemory *pages[];
} KvState;

static KvCache cache_of(const Layer *layer, const KvState *state) {
    KvCache cache = ((const KvLayer *)layer)->shape;
    cache.pages = state->pages;
    return cache;
}

static uint32_t entry_count(const Layer *layer, uint32_t tokens) {
    return tokens / ((const KvLayer *)layer)->ratio;
}

static uint32_t page_count(const Layer *layer, uint32_t tokens) {
    return (uint32_t)divide_up(entry_count(layer, tokens), KV_PAGE_TOKENS);
}

static size_t state_bytes(const Layer *layer, uint32_t context) {
    return sizeof(KvState) + page_count(layer, context) * sizeof(DeviceMemory *);
}

static size_t page_bytes(const Layer *layer, const Device *device) {
    return device->ops->kv_page_bytes(&((const KvLayer *)layer)->shape);
}

static bool reserve(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens) {
    KvState *kv = state;
    while (kv->page_count < page_count(layer, tokens)) {
        DeviceMemory *page =
            arena_take_page(memory->arena, &memory->pages, page_bytes(layer, memory->device));
        if (!page)
            return false;
        kv->pages[kv->page_count++] = page;
    }
    return true;
}

static size_t saved_bytes(const Layer *layer, uint32_t tokens) {
    return entry_count(layer, tokens) * kv_token_bytes(&((const KvLayer *)layer)->shape);
}

static void save(const Layer *layer, const void *state, Device *device, uint32_t tokens, void *to) {
    KvCache cache = cache_of(layer, state);
    device->ops->kv_export(device, &cache, 0, entry_count(layer, tokens), to);
}

static void restore(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from) {
    KvCache cache = cache_of(layer, state);
    device->ops->kv_import(device, &cache, 0, entry_count(layer, tokens), from);
}

static void shrink(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens) {
    KvState *kv = state;
    uint32_t kept = page_count(layer, tokens);
    if (kept >= kv->page_count)
        return;
    arena_release_pages_from(memory->arena, &memory->pages, kv->pages[kept]);
    kv->page_count = kept;
}

static const StateKind kv_state_kind = {.bytes = state_bytes,
                                        .page_bytes = page_bytes,
                                        .page_count = page_count,
                                        .reserve = reserve,
                                        .saved_bytes = saved_bytes,
                                        .save = save,
                                        .restore = restore,
                                        .shrink = shrink};

static void check_type(NetworkBuilder *builder, const KvCache *shape, uint32_t size) {
    const char *need = kv_unmet_need(shape->type, size);
    const char *remedy = kv_flag(kv_unmet_need(KV_Q8_0, size) ? KV_F16 : KV_Q8_0);
    if (shape->latent && kv_is_rotated(shape->type))
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%s cannot hold the latent cache of a %s model, whose keys are also its values; use %s",
                     kv_flag(shape->type), builder->network->family, remedy);
    else if (need)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%s needs a head size that is %s, and this model's is %u; use %s", kv_flag(shape->type),
                     need, size, remedy);
}

void kv_layer_init(KvLayer *kv, NetworkBuilder *builder, KvCache shape, uint32_t window) {
    if (shape.key_size == 0 || shape.key_size > MAX_HEAD_SIZE)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "attention heads of %u values are not supported, only 1 to %d", shape.key_size,
                     MAX_HEAD_SIZE);
    if (shape.value_size > MAX_HEAD_SIZE)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "attention heads whose values have %u numbers are not supported, only up to %d",
                     shape.value_size, MAX_HEAD_SIZE);
    check_type(builder, &shape, shape.key_size);
    check_type(builder, &shape, shape.value_size);
    window = window < ENDLESS_WINDOW ? window : 0;
    kv->layer.state = window ? &window_state_kind : &kv_state_kind;
    kv->layer.forgets = window > 0;
    kv->shape = shape;
    kv->window = window;
    kv->ratio = 1;
    builder_add_state(builder, &kv->layer);
}

KvRoom kv_layer_room(const KvLayer *kv, Scratch *scratch, uint32_t rows) {
    if (kv->calibration)
        return (KvRoom){.calibration = kv_calibration_room(kv->calibration, scratch)};
    return kv->window ? window_room(kv, scratch, rows) : (KvRoom){0};
}

KvView kv_layer_view(const KvLayer *kv, KvRoom room, const Sequence *sequence) {
    if (kv->window)
        return window_view(kv, room, sequence);
    return (KvView){cache_of(&kv->layer, sequence->states[kv->layer.state_index]), sequence->position};
}
