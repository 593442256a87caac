/* The KV cache of a layer with a sliding window. It owns enough frames for two windows, and each frame holds
 * one page of the sequence.
 *
 * A pass never writes over the window that it starts from, so a failed pass leaves the state as it was. The
 * pass's last pages go into the other frames. If a long pass has more pages than that, the earlier ones live
 * only in scratch. Frames that still hold older pages let a sequence be truncated a little. */
#include "runtime/layers/attention/kv_window.h"

#include <string.h>

typedef struct {
    DeviceMemory *memory;
    uint32_t end; /* one more than the number of the page that it holds; 0 for none */
} WindowFrame;

typedef struct {
    uint32_t oldest; /* a restored state has no earlier token, whatever its frames say */
    uint32_t frame_count;
    WindowFrame frames[];
} WindowState;

/* Returns the first token that the one at this position sees. */
static uint32_t first_seen(const Layer *layer, uint32_t position) {
    return position - min_u64(position, ((const KvLayer *)layer)->window - 1);
}

/* Returns the most pages that so many consecutive tokens touch. */
static uint64_t pages_touched(uint64_t tokens) {
    return divide_up(tokens, KV_PAGE_TOKENS) + 1;
}

static uint32_t page_count(const Layer *layer, uint32_t tokens) {
    return min_u64(divide_up(tokens, KV_PAGE_TOKENS),
                   2 * pages_touched(((const KvLayer *)layer)->window - 1));
}

static size_t state_bytes(const Layer *layer, uint32_t context) {
    return sizeof(WindowState) + page_count(layer, context) * sizeof(WindowFrame);
}

static size_t page_bytes(const Layer *layer, const Device *device) {
    return device->ops->kv_page_bytes(&((const KvLayer *)layer)->shape);
}

static bool reserve(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens) {
    WindowState *window = state;
    while (window->frame_count < page_count(layer, tokens)) {
        DeviceMemory *page =
            arena_take_page(memory->arena, &memory->pages, page_bytes(layer, memory->device));
        if (!page)
            return false;
        window->frames[window->frame_count++].memory = page;
    }
    return true;
}

static size_t saved_bytes(const Layer *layer, uint32_t tokens) {
    return (tokens - first_seen(layer, tokens)) * kv_token_bytes(&((const KvLayer *)layer)->shape);
}

/* The part of the window before `tokens` that lies in a frame. */
typedef struct {
    KvCache cache;
    uint32_t first, count; /* within the frame */
    size_t offset;         /* in the saved bytes */
} WindowPart;

static WindowPart part_in_frame(const Layer *layer, const WindowFrame *frame, uint32_t tokens) {
    WindowPart part = {.cache = ((const KvLayer *)layer)->shape};
    part.cache.pages = &frame->memory;
    uint32_t oldest = first_seen(layer, tokens);
    uint32_t end = min_u64(frame->end * KV_PAGE_TOKENS, tokens);
    uint32_t first = frame->end ? max_u64((frame->end - 1) * KV_PAGE_TOKENS, oldest) : end;
    if (first < end) {
        part.first = first % KV_PAGE_TOKENS;
        part.count = end - first;
        part.offset = (first - oldest) * kv_token_bytes(&part.cache);
    }
    return part;
}

static void save(const Layer *layer, const void *state, Device *device, uint32_t tokens, void *to) {
    const WindowState *window = state;
    for (uint32_t i = 0; i < window->frame_count; i++) {
        WindowPart part = part_in_frame(layer, &window->frames[i], tokens);
        if (part.count > 0)
            device->ops->kv_export(device, &part.cache, part.first, part.count, (char *)to + part.offset);
    }
}

static void restore(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from) {
    WindowState *window = state;
    window->oldest = first_seen(layer, tokens);
    for (uint32_t i = 0; i < window->frame_count; i++) {
        WindowFrame *frame = &window->frames[i];
        frame->end = window->oldest / KV_PAGE_TOKENS + i + 1;
        WindowPart part = part_in_frame(layer, frame, tokens);
        if (part.count > 0)
            device->ops->kv_import(device, &part.cache, part.first, part.count,
                                   (const char *)from + part.offset);
        else
            frame->end = 0;
    }
}

static bool can_truncate(const Layer *layer, const void *state, uint32_t tokens) {
    const WindowState *window = state;
    uint32_t first = first_seen(layer, tokens);
    uint32_t held = 0;
    for (uint32_t i = 0; i < window->frame_count; i++)
        held += part_in_frame(layer, &window->frames[i], tokens).count;
    return first >= window->oldest && held == tokens - first;
}

const StateKind window_state_kind = {.bytes = state_bytes,
                                     .page_bytes = page_bytes,
                                     .page_count = page_count,
                                     .reserve = reserve,
                                     .saved_bytes = saved_bytes,
                                     .save = save,
                                     .restore = restore,
                                     .can_truncate = can_truncate};

KvRoom window_room(const KvLayer *kv, Scratch *scratch, uint32_t rows) {
    size_t spare_pages = (rows - 1) / KV_PAGE_TOKENS;
    size_t bytes = round_up(page_bytes(&kv->layer, scratch->devices[scratch->place]), PAGE_ALIGNMENT);
    KvRoom room = {0};
    room.list = scratch_host_memory(scratch, pages_touched((size_t)kv->window + rows) * sizeof *room.list);
    room.spare_pages = scratch_buffer(scratch, spare_pages, bytes / sizeof(float));
    return room;
}

/* Returns an empty frame, or else the one with the oldest page before `page`, or NULL if there is neither. */
static WindowFrame *spare_frame(WindowState *window, uint32_t page) {
    WindowFrame *best = window->frames;
    for (WindowFrame *frame = best; frame < window->frames + window->frame_count && best->end > 0; frame++)
        if (frame->end < best->end)
            best = frame;
    return best->end <= page ? best : NULL;
}

KvView window_view(const KvLayer *kv, KvRoom room, const Sequence *sequence) {
    WindowState *window = sequence->states[kv->layer.state_index];
    uint32_t first = first_seen(&kv->layer, sequence->position) / KV_PAGE_TOKENS;
    uint32_t end = divide_up(sequence->position + sequence->rows, KV_PAGE_TOKENS);
    /* First list the pages that the frames already hold. */
    memset(room.list, 0, (end - first) * sizeof *room.list);
    for (WindowFrame *frame = window->frames; frame < window->frames + window->frame_count; frame++) {
        if (frame->end > divide_up(sequence->position, KV_PAGE_TOKENS))
            frame->end = 0; /* a failed chunk or a truncation left it */
        if (frame->end > first)
            room.list[frame->end - 1 - first] = frame->memory;
    }
    /* Then find memory for the new pages, last first, since later passes need the last ones. */
    uint32_t scratch_pages = 0;
    for (uint32_t page = end; page > first && !room.list[page - 1 - first]; page--) {
        WindowFrame *frame = scratch_pages == 0 ? spare_frame(window, first) : NULL;
        if (frame) {
            frame->end = page;
            room.list[page - 1 - first] = frame->memory;
        } else {
            room.list[page - 1 - first] = buffer_rows(room.spare_pages, scratch_pages, 1).memory;
            scratch_pages++;
        }
    }
    KvView view = {kv->shape, sequence->position - first * KV_PAGE_TOKENS};
    view.cache.pages = room.list;
    return view;
}
