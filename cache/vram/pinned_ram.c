#include "cache/vram/pinned_ram.h"

#include "io/base/basics.h"

enum {
    /* Pieces whose pages are faulted in together, on several threads. The driver would use only one. */
    POPULATED_PIECES = 16,
    /* A driver that refuses has reached a limit which its own buffers count against too, as under WSL2. So an
     * eighth of what was pinned is given back, or this many pieces if that is more, but at most half. */
    LEAST_RETURNED_PIECES = 8,
};

static uint8_t *end_of(Region region) {
    return region.data + region.size;
}

static Status pin_next_piece(Gpu *gpu, Region region, Region *pinned) {
    uint8_t *start = end_of(*pinned);
    size_t bytes = min_u64(gpu->pin_step - (uintptr_t)start % gpu->pin_step, region.size - pinned->size);
    TRY(gpu->ops->pin(gpu, start, bytes));
    pinned->size += bytes;
    return STATUS_OK;
}

static void unpin_last_piece(Gpu *gpu, Region *pinned) {
    size_t bytes = min_u64(((uintptr_t)end_of(*pinned) - 1) % gpu->pin_step + 1, pinned->size);
    pinned->size -= bytes;
    gpu->ops->unpin(gpu, end_of(*pinned));
}

void ram_unpin_to(Gpu *gpu, Region *pinned, size_t bytes) {
    while (pinned->size > bytes)
        unpin_last_piece(gpu, pinned);
}

static void leave_room_for_driver(Gpu *gpu, Region *pinned) {
    size_t returned = max_u64(pinned->size / 8, LEAST_RETURNED_PIECES * gpu->pin_step);
    ram_unpin_to(gpu, pinned, pinned->size - min_u64(returned, pinned->size / 2));
}

Status ram_pin(Gpu *gpu, Region region, uint32_t threads, const Observer *observer, Region *pinned) {
    *pinned = (Region){.data = region.data};
    size_t populated = 0;
    while (pinned->size < region.size) {
        TRY(observer_check(observer));
        if (populated < min_u64(pinned->size + gpu->pin_step, region.size)) {
            size_t bytes = min_u64(POPULATED_PIECES * gpu->pin_step, region.size - populated);
            TRY(region_populate((Region){region.data + populated, bytes}, threads, NULL));
            populated += bytes;
        }
        if (pin_next_piece(gpu, region, pinned) != STATUS_OK) {
            leave_room_for_driver(gpu, pinned);
            observer_progress(observer, STAGE_LOAD, region.size, region.size);
            break;
        }
        observer_progress(observer, STAGE_LOAD, pinned->size, region.size);
    }
    return STATUS_OK;
}

bool ram_pin_more(Gpu *gpu, Region region, Region *pinned) {
    return pin_next_piece(gpu, region, pinned) == STATUS_OK;
}

void ram_unpin(Gpu *gpu, Region *pinned) {
    ram_unpin_to(gpu, pinned, 0);
}
