#include "runtime/forward/pass.h"

#include "runtime/forward/network.h"

void pass_use(Pass *pass, Place place) {
    pass->scratch.place = place;
    pass->device = pass->scratch.devices[place];
}

void pass_begin_preparations(Pass *pass) {
    const Network *network = pass->resources.network;
    for (uint32_t i = 0; i < network->preparation_count; i++)
        network->preparations[i]->begin(network->preparations[i], pass);
}

Status pass_check_abandoned(const Pass *pass) {
    return pass->resources.cpu->abandoned ? FAIL(STATUS_CANCELLED, "cancelled") : STATUS_OK;
}

Status pass_check(const Pass *pass) {
    TRY(pass_check_abandoned(pass));
    return observer_check(pass->request.observer);
}

Status pass_fail_not_finite(Pass *pass, const char *what) {
    if (pass->resources.gpu) {
        pass->gpu_fault = GPU_FAULT_NOT_FINITE;
        return FAIL(STATUS_IO, "on GPU %u, %s is not finite", pass->resources.gpu->card.number, what);
    }
    return FAIL(STATUS_DAMAGED,
                "%s: %s is not finite. Either the weights are damaged, so fetch them again, or a value "
                "overflowed the KV cache, so use --kv-type f32",
                pass->resources.model_path, what);
}

void pass_add_time(Pass *pass, Work work) {
    double now = clock_seconds();
    pass->seconds[work] += now - pass->timed_until;
    pass->timed_until = now;
}

RowRange sequence_rows_within(const Sequence *sequence, RowRange range) {
    uint32_t first = max_u64(sequence->first_row, range.first);
    uint32_t end = min_u64(sequence->first_row + sequence->rows, range.first + range.count);
    return (RowRange){first, subtract(end, first)};
}
