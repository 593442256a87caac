/* Memory, copies and marks. */
#include <string.h>

#include "io/base/region.h"
#include "tests/gpu/kernels/agreement.h"
#include "tests/gpu/kernels/pipeline.h"

static void rows_stream_through_two_slots(void **state) {
    (void)state;
    assert_true(pipeline_sums_right(test_gpu(), ALL_WAITS));
}

/* More than the staging ring holds, in rows that do not divide its segments. */
static void transfer_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    (void)setting;
    enum { ROWS = 541, COLUMNS = 1001 };
    Buffer buffer = harness_buffer_of(harness, NULL, ROWS, COLUMNS);
    float *values = harness_floats(harness, ROWS * COLUMNS);
    device->ops->upload(device, buffer, values);
    memset(values, 0, ROWS * COLUMNS * sizeof *values);
    device->ops->download(device, values, buffer_rows(buffer, 1, 140));
    harness_buffer_of(harness, values, 140, COLUMNS);
}

static void large_transfers(void **state) {
    (void)state;
    assert_devices_agree(transfer_test, NULL, 0);
}

static void copies_are_counted_and_timed(void **state) {
    (void)state;
    enum { BYTES = 100001 };
    static uint8_t sent[BYTES], received[BYTES];
    Gpu *gpu = test_gpu();
    const GpuOps *ops = gpu->ops;
    uint64_t in = gpu->bytes_in, out = gpu->bytes_out;
    DeviceMemory *first, *second;
    assert_ok(ops->allocate(gpu, BYTES, &first));
    assert_ok(ops->allocate(gpu, BYTES, &second));
    for (size_t i = 0; i < BYTES; i++)
        sent[i] = i % 251;
    GpuMark start = ops->timed_mark(gpu, GPU_COPY);
    ops->copy_in(gpu, GPU_COPY, first, sent, BYTES);
    ops->copy_within(gpu, GPU_COPY, second, first, BYTES);
    GpuMark end = ops->timed_mark(gpu, GPU_COPY);
    while (!ops->reached(gpu, end))
        continue;
    ops->copy_out(gpu, GPU_COMPUTE, received, second, BYTES);
    assert_memory_equal(received, sent, BYTES);
    assert_true(ops->seconds_between(gpu, start, end) > 0);
    GpuMark untimed = ops->mark(gpu, GPU_COMPUTE);
    assert_ok(ops->wait_for(gpu, untimed));
    assert_true(ops->seconds_between(gpu, start, untimed) == 0);
    assert_int_equal(ops->mark(gpu, GPU_COMPUTE).number, untimed.number);
    assert_int_equal(gpu->bytes_in - in, BYTES);
    assert_int_equal(gpu->bytes_out - out, BYTES);
    ops->release(gpu, first);
    ops->release(gpu, second);
}

/* Each router has one favoured expert, and the same array serves them all. */
static void router_biases_cross_the_bus_only_when_they_change(void **state) {
    (void)state;
    enum { EXPERTS = 640, ROUTERS = 300 };
    static float bias[EXPERTS];
    Gpu *gpu = test_gpu();
    Device *device = &gpu->device;
    Buffer rows = {NULL, 3, EXPERTS, EXPERTS};
    assert_ok(gpu->ops->allocate(gpu, rows.rows * sizeof bias, &rows.memory));
    Buffer logits = buffer_rows(rows, 0, 1);
    Buffer ranking = buffer_columns(buffer_rows(rows, 1, 1), 0, 2);
    Router router = {.experts = EXPERTS, .top_k = 1, .scale = 1, .scoring = SCORE_SIGMOID, .bias = bias};
    device->ops->upload(device, logits, bias);
    for (uint32_t favoured = 0; favoured < ROUTERS; favoured++) {
        float chosen[2];
        uint64_t sent = gpu->bytes_in;
        bias[favoured] = 1;
        device->ops->route(device, ranking, logits, buffer_rows(rows, 2, 1), &router);
        if (favoured < 2) {
            device->ops->route(device, ranking, logits, buffer_rows(rows, 2, 1), &router);
            assert_int_equal(gpu->bytes_in - sent, sizeof bias);
        }
        bias[favoured] = 0;
        device->ops->download(device, chosen, ranking);
        assert_int_equal((uint32_t)chosen[0], favoured);
    }
    gpu->ops->release(gpu, rows.memory);
}

static void old_marks_stay_valid(void **state) {
    (void)state;
    Gpu *gpu = test_gpu();
    const GpuOps *ops = gpu->ops;
    GpuMark old = ops->timed_mark(gpu, GPU_COPY), latest = old;
    for (int i = 0; i < 3000; i++)
        latest = ops->timed_mark(gpu, GPU_COPY);
    assert_true(ops->reached(gpu, old));
    assert_true(ops->reached(gpu, (GpuMark){0}));
    ops->hold_until(gpu, GPU_COMPUTE, old);
    assert_ok(ops->wait_for(gpu, latest));
    assert_true(ops->seconds_between(gpu, old, latest) == 0);
}

static void too_much_vram_is_refused_without_harm(void **state) {
    (void)state;
    Gpu *gpu = test_gpu();
    uint64_t available;
    DeviceMemory *memory;
    assert_ok(gpu->ops->free_bytes(gpu, &available));
    assert_in_range(available, 1, gpu->card.total_bytes - 1);
    assert_fails(gpu->ops->allocate(gpu, 64 * gpu->card.total_bytes, &memory), STATUS_NO_MEMORY,
                 "bytes of VRAM");
    assert_null(memory);
    assert_true(pipeline_sums_right(gpu, ALL_WAITS));
}

static void a_misaligned_matrix_is_refused(void **state) {
    (void)state;
    Gpu *gpu = test_gpu();
    Buffer row = {NULL, 1, 256, 256};
    assert_ok(gpu->ops->allocate(gpu, 4096, &row.memory));
    Matrix weights = sample_shape(TYPE_Q4_K, 1, 256);
    matrix_place(&weights, (uint8_t *)row.memory + 8);
    gpu->device.ops->multiply(&gpu->device, &(Operand){row, row.memory},
                              &(Product){.weights = &weights, .out = row}, 1);
    assert_fails(gpu->device.ops->wait(&gpu->device), STATUS_IO, "Q4_K is misaligned");
    gpu->ops->release(gpu, row.memory);
}

/* Two pinned pieces, and then one that is not. */
static void a_copy_may_cross_the_edges_of_pinned_pieces(void **state) {
    (void)state;
    Gpu *gpu = test_gpu();
    size_t step = gpu->pin_step = 64 * KIB, bytes = 2 * step;
    Region ram;
    DeviceMemory *vram;
    assert_ok(region_map(3 * step, &ram));
    assert_ok(gpu->ops->allocate(gpu, bytes, &vram));
    assert_ok(gpu->ops->pin(gpu, ram.data, step));
    assert_ok(gpu->ops->pin(gpu, ram.data + step, step));
    for (size_t i = 0; i < bytes; i++)
        ram.data[100 + i] = i % 251;
    gpu->ops->copy_in(gpu, GPU_COMPUTE, vram, ram.data + 100, bytes);
    gpu->ops->copy_out(gpu, GPU_COMPUTE, ram.data + 7, vram, bytes);
    assert_ok(gpu->device.ops->wait(&gpu->device));
    for (size_t i = 0; i < bytes; i++)
        assert_int_equal(ram.data[7 + i], i % 251);
    gpu->ops->unpin(gpu, ram.data);
    gpu->ops->unpin(gpu, ram.data + step);
    gpu->ops->release(gpu, vram);
    region_unmap(&ram);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(a_copy_may_cross_the_edges_of_pinned_pieces),
    cmocka_unit_test(rows_stream_through_two_slots),
    cmocka_unit_test(large_transfers),
    cmocka_unit_test(copies_are_counted_and_timed),
    cmocka_unit_test(old_marks_stay_valid),
    cmocka_unit_test(router_biases_cross_the_bus_only_when_they_change),
    cmocka_unit_test(too_much_vram_is_refused_without_harm),
    cmocka_unit_test(a_misaligned_matrix_is_refused),
};
const Suite queue_suite = {TESTS, COUNT_OF(TESTS)};
