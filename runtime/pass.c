#include "runtime/pass.h"

enum { SCRATCH_ALIGNMENT = 64 };

/* Host and device memory are one block for as long as the only device is the CPU. */
void *pass_host_memory(Pass *pass, size_t bytes) {
    size_t start = pass->scratch_used;
    pass->scratch_used += round_up(bytes, SCRATCH_ALIGNMENT);
    pass->scratch_peak = max_u64(pass->scratch_peak, pass->scratch_used);
    return pass_is_measuring(pass) ? NULL : pass->scratch + start;
}

Buffer pass_buffer(Pass *pass, size_t rows, size_t columns) {
    return (Buffer){pass_host_memory(pass, rows * columns * sizeof(float)), (uint32_t)rows, (uint32_t)columns,
                    (uint32_t)columns};
}

Operand pass_operand(Pass *pass, Buffer values) {
    const DeviceOps *ops = pass->device->ops;
    Operand operand = {values, pass_host_memory(pass, ops->operand_bytes(values.rows, values.columns))};
    if (!pass_is_measuring(pass))
        ops->reset_operand(pass->device, &operand);
    return operand;
}

Status pass_fail_not_finite(const Pass *pass, const char *what) {
    return FAIL(STATUS_DAMAGED,
                "%s: %s is not finite. Either the weights are damaged, so fetch them again, or a value "
                "overflowed the "
                "KV cache, so use --kv-type f32",
                pass->model_path, what);
}

void pass_charge(Pass *pass, Work work) {
    double now = clock_seconds();
    pass->seconds[work] += now - pass->charged_until;
    pass->charged_until = now;
}
