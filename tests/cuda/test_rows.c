/* The operations that treat each row by itself. */
#include <math.h>

#include "tests/cuda/twins.h"

typedef struct {
    uint32_t rows, runs, size;
} Shape;

static const Shape SHAPES[] = {{1, 1, 2}, {3, 5, 6}, {2, 3, 130}, {2, 1, 2502}};

static void play_at_each_shape(Scene *scene) {
    for (const Shape *shape = SHAPES; shape < SHAPES + COUNT_OF(SHAPES); shape++)
        assert_twins(scene, shape, ROUNDING_TOLERANCE);
}

static Buffer shaped(const Shape *shape) {
    return twin_buffer(shape->rows, shape->runs * shape->size);
}

static Buffer with_a_nan(const Shape *shape) {
    Buffer buffer = shaped(shape);
    twin_poke(buffer, shape->rows - 1, 1, NAN);
    return buffer;
}

static void values_scene(Device *device, const void *shape) {
    const DeviceOps *ops = device->ops;
    Buffer to = shaped(shape), addend = shaped(shape), capped = with_a_nan(shape);
    ops->copy(device, to, addend);
    ops->scale(device, shaped(shape), -2.5f);
    ops->clamp(device, with_a_nan(shape), 0.5f);
    twin_poke(capped, 0, 0, INFINITY);
    ops->soft_cap(device, capped, 0.7f);
    ops->add(device, shaped(shape), addend, 0.3f);
}

static void single_values(void **state) {
    (void)state;
    play_at_each_shape(values_scene);
}

static void gate_scene(Device *device, const void *setting) {
    const Shape *shape = setting;
    Buffer own = shaped(shape), x = shaped(shape), y = shaped(shape);
    device->ops->sigmoid_gate(device, own, own);
    device->ops->sigmoid_gate(device, x, twin_buffer(shape->rows, shape->runs));
    device->ops->sigmoid_gate(device, y, twin_buffer(shape->rows, 1));
}

static void sigmoid_gates(void **state) {
    (void)state;
    play_at_each_shape(gate_scene);
}

static void norm_scene(Device *device, const void *setting) {
    const Shape *shape = setting;
    Buffer in = with_a_nan(shape), out = shaped(shape), own = shaped(shape);
    device->ops->rms_norm(device, out, in, twin_buffer(1, shape->size), 0.01f);
    device->ops->rms_norm(device, own, own, (Buffer){.columns = own.columns}, 1e-6f);
}

static void norms(void **state) {
    (void)state;
    play_at_each_shape(norm_scene);
}

static void rope_scene(Device *device, const void *setting) {
    const Shape *shape = setting;
    for (RopePairing pairing = ROPE_HALVES; pairing <= ROPE_NEIGHBOURS; pairing++) {
        uint32_t part = round_up(shape->size / 3 + 1, 2), skipped = shape->size - part;
        Buffer whole = shaped(shape), tails = shaped(shape);
        device->ops->rope(device, whole, shape->size, twin_buffer(shape->rows, shape->size), pairing);
        device->ops->rope(device, buffer_columns(tails, skipped, tails.columns - skipped), shape->size,
                          twin_buffer(shape->rows, part), pairing);
    }
}

static void rope(void **state) {
    (void)state;
    play_at_each_shape(rope_scene);
}

static void sum_scene(Device *device, const void *setting) {
    const Shape *shape = setting;
    size_t count = (size_t)shape->rows * shape->runs;
    uint32_t *part_rows = twin_host_memory(count * sizeof *part_rows);
    for (size_t i = 0; i < count; i++)
        part_rows[i] = twin_random(9);
    Buffer out = twin_buffer_of(NULL, shape->rows, shape->size);
    device->ops->sum_rows(device, out, twin_buffer(9, shape->size), part_rows, shape->runs);
    /* The caller may reuse its list at once. */
    for (size_t i = 0; i < count; i++)
        part_rows[i] = 0;
}

static void sums_with_lists_of_any_length(void **state) {
    (void)state;
    play_at_each_shape(sum_scene);
    assert_twins(sum_scene, (&(Shape){13, 5, 7}), ROUNDING_TOLERANCE);
    assert_twins(sum_scene, (&(Shape){2800, 24, 2}), ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(single_values),
    cmocka_unit_test(sigmoid_gates),
    cmocka_unit_test(norms),
    cmocka_unit_test(rope),
    cmocka_unit_test(sums_with_lists_of_any_length),
};
const Suite row_suite = {TESTS, COUNT_OF(TESTS)};
