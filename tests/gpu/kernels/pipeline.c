#include "tests/gpu/kernels/pipeline.h"

#include <stdlib.h>

#include "tests/unit/support.h"

enum { SLOTS = 2, PINNED_ROWS = 5, ROWS = 12, COLUMNS = 1024, ROW_BYTES = COLUMNS * sizeof(float) };

bool pipeline_sums_right(Gpu *gpu, unsigned waits) {
    const GpuOps *ops = gpu->ops;
    Device *device = &gpu->device;
    float *pinned = aligned_alloc(ROW_BYTES, PINNED_ROWS * ROW_BYTES), sums[COLUMNS] = {0};
    Buffer vram = {NULL, SLOTS + 1, COLUMNS, COLUMNS};
    assert_ok(ops->pin(gpu, pinned, PINNED_ROWS * ROW_BYTES));
    assert_ok(ops->allocate(gpu, vram.rows * ROW_BYTES, &vram.memory));
    Buffer total = buffer_rows(vram, SLOTS, 1);
    device->ops->upload(device, total, sums);
    GpuMark sent[PINNED_ROWS] = {0}, consumed[SLOTS] = {0};
    for (uint32_t row = 0; row < ROWS; row++) {
        float *source = pinned + row % PINNED_ROWS * COLUMNS;
        Buffer slot = buffer_rows(vram, row % SLOTS, 1);
        if (waits & UNTIL_SENT)
            assert_ok(ops->wait_for(gpu, sent[row % PINNED_ROWS]));
        for (size_t i = 0; i < COLUMNS; i++)
            source[i] = (float)(1 << row);
        if (waits & UNTIL_CONSUMED)
            ops->hold_until(gpu, GPU_COPY, consumed[row % SLOTS]);
        ops->copy_in(gpu, GPU_COPY, slot.memory, source, ROW_BYTES);
        sent[row % PINNED_ROWS] = ops->mark(gpu, GPU_COPY);
        if (waits & UNTIL_FILLED)
            ops->hold_until(gpu, GPU_COMPUTE, sent[row % PINNED_ROWS]);
        device->ops->add(device, total, slot, 1);
        consumed[row % SLOTS] = ops->mark(gpu, GPU_COMPUTE);
    }
    device->ops->download(device, sums, total);
    ops->release(gpu, vram.memory);
    ops->unpin(gpu, pinned);
    free(pinned);
    assert_ok(device->ops->wait(device));
    bool right = true;
    for (size_t i = 0; i < COLUMNS; i++)
        right &= sums[i] == (1 << ROWS) - 1;
    return right;
}
