#include "runtime/forward/scratch.h"

#include <assert.h>

#include "io/base/basics.h"
#include "io/file.h"

enum { SCRATCH_ALIGNMENT = 64 };

static void *address(const Scratch *scratch, Place place, size_t offset) {
    if (!scratch->memory[place])
        return NULL;
    /* This fails only if some layer's `forward` takes more than its `measure`. */
    assert(scratch->stack.bytes[place] + scratch->lasting.bytes[place] <= scratch->size.bytes[place]);
    return scratch->memory[place] + offset;
}

static void *take(Scratch *scratch, Place place, size_t bytes) {
    size_t start = scratch->stack.bytes[place];
    scratch->stack.bytes[place] += round_up(bytes, SCRATCH_ALIGNMENT);
    scratch->peak.bytes[place] = max_u64(scratch->peak.bytes[place], scratch->stack.bytes[place]);
    return address(scratch, place, start);
}

static void *take_lasting(Scratch *scratch, Place place, size_t bytes) {
    scratch->lasting.bytes[place] += round_up(bytes, SCRATCH_ALIGNMENT);
    return address(scratch, place, scratch->size.bytes[place] - scratch->lasting.bytes[place]);
}

static Buffer as_buffer(void *memory, size_t rows, size_t columns) {
    return (Buffer){
        .memory = memory, .rows = (uint32_t)rows, .columns = (uint32_t)columns, .stride = (uint32_t)columns};
}

void *scratch_host_memory(Scratch *scratch, size_t bytes) {
    return take(scratch, ON_CPU, bytes);
}

uint8_t *scratch_read_room(Scratch *scratch, size_t bytes) {
    uint8_t *room = scratch_host_memory(scratch, bytes + DIRECT_ALIGNMENT);
    return room ? room + (round_up((uintptr_t)room, DIRECT_ALIGNMENT) - (uintptr_t)room) : NULL;
}

Buffer scratch_buffer(Scratch *scratch, size_t rows, size_t columns) {
    return as_buffer(take(scratch, scratch->place, rows * columns * sizeof(float)), rows, columns);
}

Operand scratch_operand(Scratch *scratch, Buffer values) {
    Device *device = scratch->devices[scratch->place];
    Operand operand = {
        values, take(scratch, scratch->place, device->ops->operand_bytes(values.rows, values.columns))};
    if (operand.workspace)
        device->ops->reset_operand(device, &operand);
    return operand;
}

Operand scratch_new_operand(Scratch *scratch, size_t rows, size_t columns) {
    return scratch_operand(scratch, scratch_buffer(scratch, rows, columns));
}

void *scratch_lasting_host_memory(Scratch *scratch, size_t bytes) {
    return take_lasting(scratch, ON_CPU, bytes);
}

Buffer scratch_lasting_buffer(Scratch *scratch, size_t rows, size_t columns) {
    return as_buffer(take_lasting(scratch, scratch->place, rows * columns * sizeof(float)), rows, columns);
}

SharedRows scratch_shared_rows(Scratch *scratch, size_t rows, size_t columns) {
    SharedRows shared = {.here = scratch_buffer(scratch, rows, columns)};
    if (scratch->split) {
        Place other = scratch->place == ON_CPU ? ON_GPU : ON_CPU;
        shared.elsewhere = as_buffer(take(scratch, other, rows * columns * sizeof(float)), rows, columns);
    }
    return shared;
}

ScratchSize scratch_needed(const Scratch *scratch) {
    ScratchSize needed;
    for (Place place = 0; place < PLACE_COUNT; place++)
        needed.bytes[place] = scratch->peak.bytes[place] + scratch->lasting.bytes[place];
    return needed;
}
