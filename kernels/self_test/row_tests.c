/* Tests of the operations that treat each row by itself. */
#include <math.h>

#include "kernels/self_test/kernel_tests.h"

static Buffer shaped(Harness *harness, const RowsCase *shape) {
    return harness_buffer(harness, shape->tokens, shape->runs * shape->size);
}

static Buffer with_a_nan(Harness *harness, const RowsCase *shape) {
    Buffer buffer = shaped(harness, shape);
    harness_poke(harness, buffer, shape->tokens - 1, 1, NAN);
    return buffer;
}

void values_test(Harness *harness, const void *shape) {
    Device *device = harness_device(harness);
    const DeviceOps *ops = device->ops;
    Buffer to = shaped(harness, shape);
    Buffer addend = shaped(harness, shape);
    Buffer capped = with_a_nan(harness, shape);
    ops->copy(device, to, addend);
    ops->scale(device, shaped(harness, shape), -2.5f);
    ops->clamp(device, with_a_nan(harness, shape), 0.5f);
    harness_poke(harness, capped, 0, 0, INFINITY);
    ops->soft_cap(device, capped, 0.7f);
    ops->add(device, shaped(harness, shape), addend, 0.3f);
}

void gate_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RowsCase *shape = setting;
    Buffer own = shaped(harness, shape);
    Buffer x = shaped(harness, shape);
    Buffer y = shaped(harness, shape);
    device->ops->sigmoid_gate(device, own, own);
    device->ops->sigmoid_gate(device, x, harness_buffer(harness, shape->tokens, shape->runs));
    device->ops->sigmoid_gate(device, y, harness_buffer(harness, shape->tokens, 1));
}

void norm_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RowsCase *shape = setting;
    Buffer in = with_a_nan(harness, shape);
    Buffer out = shaped(harness, shape);
    Buffer own = shaped(harness, shape);
    Buffer weight = harness_buffer(harness, 1, shape->size);
    device->ops->rms_norm(device, own, own, (Buffer){.columns = own.columns}, 1e-6f);
    harness_start_clock(harness);
    device->ops->rms_norm(device, out, in, weight, 0.01f);
}

void rope_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RowsCase *shape = setting;
    for (RopePairing pairing = ROPE_HALVES; pairing <= ROPE_NEIGHBOURS; pairing++) {
        uint32_t part = round_up(shape->size / 3 + 1, 2);
        uint32_t skipped = shape->size - part;
        Buffer whole = shaped(harness, shape);
        Buffer tails = shaped(harness, shape);
        device->ops->rope(device, whole, shape->size, harness_buffer(harness, shape->tokens, shape->size),
                          pairing);
        device->ops->rope(device, buffer_columns(tails, skipped, tails.columns - skipped), shape->size,
                          harness_buffer(harness, shape->tokens, part), pairing);
    }
}

void sum_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RowsCase *shape = setting;
    size_t count = (size_t)shape->tokens * shape->runs;
    uint32_t *part_rows = harness_host_memory(harness, count * sizeof *part_rows);
    for (size_t i = 0; i < count; i++)
        part_rows[i] = harness_random(harness, 9);
    Buffer out = harness_buffer_of(harness, NULL, shape->tokens, shape->size);
    device->ops->sum_rows(device, out, harness_buffer(harness, 9, shape->size), part_rows, shape->runs);
    /* The caller may reuse its list at once. */
    for (size_t i = 0; i < count; i++)
        part_rows[i] = 0;
}
