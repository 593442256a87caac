/* Scenes of the operations that treat each row by itself. */
#include <math.h>

#include "kernels/self_test/scenes.h"

static Buffer shaped(Twin *twin, const RowsCase *shape) {
    return twin_buffer(twin, shape->tokens, shape->runs * shape->size);
}

static Buffer with_a_nan(Twin *twin, const RowsCase *shape) {
    Buffer buffer = shaped(twin, shape);
    twin_poke(twin, buffer, shape->tokens - 1, 1, NAN);
    return buffer;
}

void values_scene(Twin *twin, const void *shape) {
    Device *device = twin_device(twin);
    const DeviceOps *ops = device->ops;
    Buffer to = shaped(twin, shape);
    Buffer addend = shaped(twin, shape);
    Buffer capped = with_a_nan(twin, shape);
    ops->copy(device, to, addend);
    ops->scale(device, shaped(twin, shape), -2.5f);
    ops->clamp(device, with_a_nan(twin, shape), 0.5f);
    twin_poke(twin, capped, 0, 0, INFINITY);
    ops->soft_cap(device, capped, 0.7f);
    ops->add(device, shaped(twin, shape), addend, 0.3f);
}

void gate_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const RowsCase *shape = setting;
    Buffer own = shaped(twin, shape);
    Buffer x = shaped(twin, shape);
    Buffer y = shaped(twin, shape);
    device->ops->sigmoid_gate(device, own, own);
    device->ops->sigmoid_gate(device, x, twin_buffer(twin, shape->tokens, shape->runs));
    device->ops->sigmoid_gate(device, y, twin_buffer(twin, shape->tokens, 1));
}

void norm_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const RowsCase *shape = setting;
    Buffer in = with_a_nan(twin, shape);
    Buffer out = shaped(twin, shape);
    Buffer own = shaped(twin, shape);
    Buffer weight = twin_buffer(twin, 1, shape->size);
    device->ops->rms_norm(device, own, own, (Buffer){.columns = own.columns}, 1e-6f);
    twin_start_clock(twin);
    device->ops->rms_norm(device, out, in, weight, 0.01f);
}

void rope_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const RowsCase *shape = setting;
    for (RopePairing pairing = ROPE_HALVES; pairing <= ROPE_NEIGHBOURS; pairing++) {
        uint32_t part = round_up(shape->size / 3 + 1, 2);
        uint32_t skipped = shape->size - part;
        Buffer whole = shaped(twin, shape);
        Buffer tails = shaped(twin, shape);
        device->ops->rope(device, whole, shape->size, twin_buffer(twin, shape->tokens, shape->size), pairing);
        device->ops->rope(device, buffer_columns(tails, skipped, tails.columns - skipped), shape->size,
                          twin_buffer(twin, shape->tokens, part), pairing);
    }
}

void sum_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const RowsCase *shape = setting;
    size_t count = (size_t)shape->tokens * shape->runs;
    uint32_t *part_rows = twin_host_memory(twin, count * sizeof *part_rows);
    for (size_t i = 0; i < count; i++)
        part_rows[i] = twin_random(twin, 9);
    Buffer out = twin_buffer_of(twin, NULL, shape->tokens, shape->size);
    device->ops->sum_rows(device, out, twin_buffer(twin, 9, shape->size), part_rows, shape->runs);
    /* The caller may reuse its list at once. */
    for (size_t i = 0; i < count; i++)
        part_rows[i] = 0;
}
