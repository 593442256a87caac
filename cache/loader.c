#include "cache/loader.h"

#include <stdlib.h>

struct Loader {
    const ExpertLayout *layout;
    ReadQueue *queue;
    LoadEnded *ended;
    void *owner;
    uint32_t capacity, active;
    Load **by_key;
    Load *spare;
    Load loads[];
};

Status loader_create(const ExpertLayout *layout, ReadQueue *queue, uint32_t capacity, LoadEnded *ended,
                     void *owner, Loader **out) {
    Loader *loader = calloc(1, sizeof *loader + capacity * sizeof(Load));
    Load **by_key = calloc(layout_key_count(layout), sizeof *by_key);
    if (!loader || !by_key) {
        free(loader);
        free(by_key);
        return FAIL_NO_MEMORY();
    }
    *loader = (Loader){.layout = layout,
                       .queue = queue,
                       .ended = ended,
                       .owner = owner,
                       .capacity = capacity,
                       .by_key = by_key};
    for (Load *load = loader->loads; load < loader->loads + capacity; load++) {
        load->next_spare = loader->spare;
        loader->spare = load;
    }
    *out = loader;
    return STATUS_OK;
}

size_t loader_bytes(const ExpertLayout *layout, uint32_t capacity) {
    return sizeof(Loader) + capacity * sizeof(Load) + layout_key_count(layout) * sizeof(Load *);
}

void loader_destroy(Loader *loader) {
    if (!loader)
        return;
    loader_abandon_all(loader);
    free(loader->by_key);
    free(loader);
}

uint32_t loader_active(const Loader *loader) {
    return loader->active;
}

Load *loader_find(const Loader *loader, ExpertKey key) {
    return loader->by_key[key];
}

static void extent_returned(ReadRequest *request) {
    Load *load = request->user;
    Loader *loader = load->loader;
    if (request->error && !load->failure) {
        load->failure = request;
        load_cancel(load);
    }
    if (request < load->requests + load->early_count)
        load->pending_early--;
    load->pending--;
    if (load->pending > 0)
        return;
    loader->by_key[load->key] = NULL;
    loader->ended(loader->owner, load);
    load->request_count = 0;
    load->next_spare = loader->spare;
    loader->spare = load;
    loader->active--;
}

/* Whether reading both as one would put the second's bytes where a read of its own puts them. */
static bool runs_on(Extent first, Extent second) {
    return first.file == second.file && first.offset + first.length == second.offset &&
           read_skip(second) == 0 && read_span(first) == read_skip(first) + first.length;
}

/* Adds the requests that read these extents to `slot`, and returns the address that follows them. */
static uint8_t *add_requests(Load *load, const Extent *extents, uint32_t count, uint8_t *slot) {
    for (uint32_t i = 0; i < count; i++) {
        if (i > 0 && runs_on(extents[i - 1], extents[i]))
            load->requests[load->request_count - 1].extent.length += extents[i].length;
        else
            load->requests[load->request_count++] =
                (ReadRequest){.extent = extents[i], .buffer = slot, .done = extent_returned, .user = load};
        slot += read_span(extents[i]);
    }
    return slot;
}

void loader_start(Loader *loader, ExpertKey key, uint8_t *slot, ReadUrgency urgency, uint32_t tag) {
    const LayerExperts *layer = layout_layer(loader->layout, key);
    const Extent *extents = layout_extents(loader->layout, key);
    Load *load = loader->spare;
    loader->spare = load->next_spare;
    loader->by_key[key] = load;
    loader->active++;
    *load = (Load){.key = key, .tag = tag, .loader = loader};
    slot = add_requests(load, extents, layer->early_count, slot);
    load->pending_early = load->early_count = load->request_count;
    add_requests(load, extents + layer->early_count, layer->extent_count - layer->early_count, slot);
    load->pending = load->request_count;
    for (uint32_t i = 0; i < load->request_count; i++)
        read_queue_submit(loader->queue, &load->requests[i], urgency);
}

void loader_abandon_all(Loader *loader) {
    for (uint32_t i = 0; loader->active > 0 && i < loader->capacity; i++)
        load_cancel(&loader->loads[i]);
    while (loader->active > 0)
        read_queue_advance(loader->queue, true);
}

bool load_has_early_extents(const Load *load) {
    return !load->failure && !load->cancelled && load->pending_early == 0;
}

void load_promote(Load *load) {
    for (uint32_t i = 0; i < load->request_count; i++)
        read_queue_promote(load->loader->queue, &load->requests[i]);
}

static void stop_requests(Load *load, void (*stop)(ReadQueue *queue, ReadRequest *request)) {
    for (uint32_t i = 0; i < load->request_count; i++) {
        stop(load->loader->queue, &load->requests[i]);
        if (load->requests[i].cancelled)
            load->cancelled = true;
    }
}

void load_cancel(Load *load) {
    stop_requests(load, read_queue_cancel);
}

void load_discard(Load *load) {
    stop_requests(load, read_queue_discard);
}

uint64_t load_bytes_issued(const Load *load) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < load->request_count; i++)
        bytes += min_u64(load->requests[i].issued, load->requests[i].extent.length);
    return bytes;
}

uint64_t load_bytes_landed(const Load *load) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < load->request_count; i++)
        bytes += min_u64(load->requests[i].landed, load->requests[i].extent.length);
    return bytes;
}

Status expert_read(ReadQueue *queue, const LayerExperts *layer, uint32_t expert, uint8_t *slot,
                   const uint8_t *extents[MAX_EXPERT_EXTENTS]) {
    ReadRequest requests[MAX_EXPERT_EXTENTS];
    for (uint32_t i = 0; i < layer->extent_count; i++) {
        Extent extent = layer->extents[(size_t)expert * layer->extent_count + i];
        requests[i] = (ReadRequest){.extent = extent, .buffer = slot};
        extents[i] = slot + read_skip(extent);
        slot += read_span(extent);
    }
    return read_queue_read_all(queue, requests, layer->extent_count);
}
