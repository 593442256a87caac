#include "runtime/layers/recurrent/recurrent_state.h"

typedef struct {
    uint32_t lengths[2]; /* of the sequence, for each copy; 0 if it is not in use */
    uint32_t page_count;
    DeviceMemory *pages[]; /* one copy's, then the other's */
} RecurrentCopies;

static const RecurrentState *recurrent_state_of(const Layer *layer) {
    return (const RecurrentState *)layer;
}

static DeviceMemory *const *copy_pages(const RecurrentState *recurrent, const RecurrentCopies *state,
                                       size_t copy) {
    return state->pages + copy * recurrent->pages;
}

/* Returns which copy holds the state after this many tokens. */
static size_t copy_at(const RecurrentCopies *state, uint32_t length) {
    return state->lengths[1] == length ? 1 : 0;
}

static uint32_t page_count(const Layer *layer, uint32_t tokens) {
    return tokens > 0 ? 2 * recurrent_state_of(layer)->pages : 0;
}

static size_t state_bytes(const Layer *layer, uint32_t context) {
    return sizeof(RecurrentCopies) + page_count(layer, context) * sizeof(DeviceMemory *);
}

static size_t page_bytes(const Layer *layer, const Device *device) {
    (void)device;
    return (size_t)recurrent_state_of(layer)->rows * recurrent_state_of(layer)->columns * sizeof(float);
}

static bool reserve(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens) {
    RecurrentCopies *held = state;
    while (held->page_count < page_count(layer, tokens)) {
        DeviceMemory *page = arena_take_page(memory->arena, &memory->pages, page_bytes(layer, NULL));
        if (!page)
            return false;
        held->pages[held->page_count++] = page;
    }
    return true;
}

static size_t saved_bytes(const Layer *layer, uint32_t tokens) {
    return tokens > 0 ? recurrent_state_of(layer)->pages * page_bytes(layer, NULL) : 0;
}

static void save(const Layer *layer, const void *state, Device *device, uint32_t tokens, void *to) {
    const RecurrentState *recurrent = recurrent_state_of(layer);
    DeviceMemory *const *pages = copy_pages(recurrent, state, copy_at(state, tokens));
    for (size_t i = 0; tokens > 0 && i < recurrent->pages; i++)
        device->ops->download(device, (void *)((char *)to + i * page_bytes(layer, NULL)),
                              recurrent_state_buffer(recurrent, pages + i));
}

static void restore(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from) {
    const RecurrentState *recurrent = recurrent_state_of(layer);
    RecurrentCopies *held = state;
    held->lengths[0] = tokens;
    held->lengths[1] = 0;
    for (size_t i = 0; tokens > 0 && i < recurrent->pages; i++)
        device->ops->upload(device, recurrent_state_buffer(recurrent, held->pages + i),
                            (const void *)((const char *)from + i * page_bytes(layer, NULL)));
}

static bool can_truncate(const Layer *layer, const void *state, uint32_t tokens) {
    (void)layer;
    (void)state;
    (void)tokens;
    return false;
}

void recurrent_state_init(RecurrentState *recurrent, NetworkBuilder *builder, uint32_t pages, uint32_t rows,
                          uint32_t columns) {
    static const StateKind kind = {.bytes = state_bytes,
                                   .page_bytes = page_bytes,
                                   .page_count = page_count,
                                   .reserve = reserve,
                                   .saved_bytes = saved_bytes,
                                   .save = save,
                                   .restore = restore,
                                   .can_truncate = can_truncate};
    *recurrent = (RecurrentState){
        .layer = {.state = &kind, .forgets = true}, .pages = pages, .rows = rows, .columns = columns};
    builder_add_state(builder, &recurrent->layer);
}

RecurrentPages recurrent_state_advance(const RecurrentState *recurrent, const Sequence *sequence) {
    RecurrentCopies *state = sequence->states[recurrent->layer.state_index];
    size_t before = copy_at(state, sequence->position);
    size_t after = 1 - before;
    state->lengths[after] = sequence->position + sequence->rows;
    return (RecurrentPages){sequence->position > 0 ? copy_pages(recurrent, state, before) : NULL,
                            copy_pages(recurrent, state, after)};
}
