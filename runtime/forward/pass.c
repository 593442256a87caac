#include "runtime/forward/pass.h"

#include <assert.h>

enum { SCRATCH_ALIGNMENT = 64 };

static void *take_scratch(Pass *pass, Place place, size_t bytes) {
    size_t start = pass->scratch_used.bytes[place], end = start + round_up(bytes, SCRATCH_ALIGNMENT);
    pass->scratch_used.bytes[place] = end;
    pass->scratch_peak.bytes[place] = max_u64(pass->scratch_peak.bytes[place], end);
    return pass_is_measuring(pass) ? NULL : pass->scratch[place] + start;
}

static Buffer take_buffer(Pass *pass, Place place, size_t rows, size_t columns) {
    return (Buffer){take_scratch(pass, place, rows * columns * sizeof(float)), (uint32_t)rows,
                    (uint32_t)columns, (uint32_t)columns};
}

void *pass_host_memory(Pass *pass, size_t bytes) {
    return take_scratch(pass, ON_CPU, bytes);
}

uint8_t *pass_read_room(Pass *pass, size_t bytes) {
    uint8_t *room = pass_host_memory(pass, bytes + DIRECT_ALIGNMENT);
    return room ? room + (round_up((uintptr_t)room, DIRECT_ALIGNMENT) - (uintptr_t)room) : NULL;
}

Buffer pass_buffer(Pass *pass, size_t rows, size_t columns) {
    return take_buffer(pass, pass->place, rows, columns);
}

Operand pass_operand(Pass *pass, Buffer values) {
    const DeviceOps *ops = pass->device->ops;
    Operand operand = {values,
                       take_scratch(pass, pass->place, ops->operand_bytes(values.rows, values.columns))};
    if (!pass_is_measuring(pass))
        ops->reset_operand(pass->device, &operand);
    return operand;
}

void pass_share_rows(Pass *pass, Buffer *rows) {
    assert(pass->shared_count < MAX_SHARED_ROWS && rows->stride == rows->columns);
    SharedRows *shared = &pass->shared[pass->shared_count++];
    shared->rows = rows;
    if (pass->split)
        shared->elsewhere =
            take_buffer(pass, pass->place == ON_CPU ? ON_GPU : ON_CPU, rows->rows, rows->columns);
}

void pass_use(Pass *pass, Place place) {
    pass->place = place;
    pass->device = place == ON_GPU ? &pass->gpu->device : pass->cpu;
}

void pass_move(Pass *pass, Place place) {
    if (place == pass->place)
        return;
    Device *gpu = &pass->gpu->device;
    for (SharedRows *shared = pass->shared; shared < pass->shared + pass->shared_count; shared++) {
        Buffer from = *shared->rows, to = shared->elsewhere;
        if (!pass_is_measuring(pass) && place == ON_GPU)
            gpu->ops->upload(gpu, to, (const float *)from.memory);
        else if (!pass_is_measuring(pass))
            gpu->ops->download(gpu, (float *)to.memory, from);
        *shared->rows = to;
        shared->elsewhere = from;
    }
    pass_use(pass, place);
}

Status pass_check_abandoned(const Pass *pass) {
    return pass->cpu->abandoned ? FAIL(STATUS_CANCELLED, "cancelled") : STATUS_OK;
}

Status pass_check(const Pass *pass) {
    TRY(pass_check_abandoned(pass));
    return observer_check(pass->observer);
}

void pass_poll_observer(Pass *pass) {
    double now = clock_seconds();
    if (now < pass->next_observer_poll || pass->cpu->abandoned)
        return;
    pass->next_observer_poll = now + OBSERVER_POLL_SECONDS;
    pass->cpu->abandoned = observer_check(pass->observer) != STATUS_OK;
}

Status pass_fail_not_finite(Pass *pass, const char *what) {
    if (pass->gpu) {
        pass->gpu_fault = GPU_FAULT_NOT_FINITE;
        return FAIL(STATUS_IO, "on GPU %u, %s is not finite", pass->gpu->card.number, what);
    }
    return FAIL(STATUS_DAMAGED,
                "%s: %s is not finite. Either the weights are damaged, so fetch them again, or a value "
                "overflowed the KV cache, so use --kv-type f32",
                pass->model_path, what);
}

void pass_add_time(Pass *pass, Work work) {
    double now = clock_seconds();
    pass->seconds[work] += now - pass->charged_until;
    pass->charged_until = now;
}
