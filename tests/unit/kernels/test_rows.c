/* The device's row operations, against double precision. */
#include <math.h>

#include "tests/unit/kernels/harness.h"

/* Enough rows for several pieces, and sizes that fill no whole number of vectors. */
enum { ROWS = 200, HEADS = 3, HEAD_SIZE = 58, COLUMNS = HEADS * HEAD_SIZE };

typedef struct {
    Device *device;
    const DeviceOps *ops;
    Buffer x;
    float (*expected)[COLUMNS]; /* starts as a copy of x */
} RowTest;

static RowTest random_scene(CpuLevel level) {
    Device *device = open_device(level, 3);
    RowTest scene = {device, device->ops, random_buffer(ROWS, COLUMNS),
                     guarded(sizeof(float[ROWS][COLUMNS]))};
    device->ops->download(device, (float *)scene.expected, scene.x);
    return scene;
}

static void check_scene(const RowTest *scene) {
    assert_ok(scene->ops->wait(scene->device));
    for (size_t row = 0; row < ROWS; row++)
        assert_close(row_of(scene->x, row), scene->expected[row], COLUMNS, 1e-6);
    assert_gaps_untouched(scene->x);
}

static void norms_rows_and_heads(CpuLevel level) {
    for (size_t size = HEAD_SIZE; size <= COLUMNS; size += COLUMNS - HEAD_SIZE) {
        RowTest scene = random_scene(level);
        Buffer weight = random_buffer(1, size), in = size == COLUMNS ? random_buffer(ROWS, COLUMNS) : scene.x;
        for (size_t row = 0; row < ROWS; row++) {
            for (size_t start = 0; start < COLUMNS; start += size) {
                const float *x = row_of(in, row) + start;
                double squares = 0;
                for (size_t i = 0; i < size; i++)
                    squares += (double)x[i] * x[i];
                for (size_t i = 0; i < size; i++)
                    scene.expected[row][start + i] =
                        (float)(x[i] / sqrt(squares / (double)size + 0.25) * row_of(weight, 0)[i]);
            }
        }
        scene.ops->rms_norm(scene.device, scene.x, in, weight, 0.25f);
        check_scene(&scene);
    }
}

static void rotates_part_of_each_head(CpuLevel level) {
    enum { PAIRS = 21 };
    for (RopePairing pairing = ROPE_HALVES; pairing <= ROPE_NEIGHBOURS; pairing++) {
        RowTest scene = random_scene(level);
        Buffer angles = random_buffer(ROWS, 2 * PAIRS);
        for (size_t row = 0; row < ROWS; row++) {
            for (size_t i = 0; i < HEADS * PAIRS; i++) {
                size_t pair = i % PAIRS;
                float *a =
                    &scene.expected[row][i / PAIRS * HEAD_SIZE + (pairing == ROPE_HALVES ? pair : 2 * pair)];
                float *b = a + (pairing == ROPE_HALVES ? PAIRS : 1);
                double cosine = row_of(angles, row)[pair], sine = row_of(angles, row)[PAIRS + pair],
                       first = *a;
                *a = (float)(first * cosine - *b * sine);
                *b = (float)(first * sine + *b * cosine);
            }
        }
        scene.ops->rope(scene.device, scene.x, HEAD_SIZE, angles, pairing);
        check_scene(&scene);
    }
}

static void scales_adds_clamps_and_gates(CpuLevel level) {
    RowTest scene = random_scene(level);
    Buffer addend = random_buffer(ROWS, COLUMNS), gates = random_buffer(ROWS, 1);
    for (size_t row = 0; row < ROWS; row++) {
        for (size_t i = 0; i < COLUMNS; i++) {
            double sum = 3.0 * scene.expected[row][i] - 0.5 * row_of(addend, row)[i];
            scene.expected[row][i] =
                (float)(fmin(2, fmax(-2, sum)) / (1 + exp(-(double)*row_of(gates, row))));
        }
    }
    scene.ops->scale(scene.device, scene.x, 3);
    scene.ops->add(scene.device, scene.x, addend, -0.5f);
    scene.ops->clamp(scene.device, scene.x, 2);
    scene.ops->sigmoid_gate(scene.device, scene.x, gates);
    check_scene(&scene);

    *row_of(scene.x, 0) = NAN;
    scene.ops->clamp(scene.device, scene.x, 2);
    assert_true(isnan(*row_of(scene.x, 0)));
}

static void gates_heads_and_single_values(CpuLevel level) {
    for (size_t run = 1; run <= HEAD_SIZE; run += HEAD_SIZE - 1) {
        RowTest scene = random_scene(level);
        Buffer gates = random_buffer(ROWS, COLUMNS / run);
        for (size_t row = 0; row < ROWS; row++)
            for (size_t i = 0; i < COLUMNS; i++)
                scene.expected[row][i] /= (float)(1 + exp(-(double)row_of(gates, row)[i / run]));
        scene.ops->sigmoid_gate(scene.device, scene.x, gates);
        check_scene(&scene);
    }
}

static void copies_and_caps_some_columns(CpuLevel level) {
    RowTest scene = random_scene(level);
    Buffer from = random_buffer(ROWS, HEAD_SIZE), part = buffer_columns(scene.x, 5, HEAD_SIZE);
    for (size_t row = 0; row < ROWS; row++)
        for (size_t i = 0; i < HEAD_SIZE; i++)
            scene.expected[row][5 + i] = (float)(0.3 * tanh(row_of(from, row)[i] / 0.3));
    scene.ops->copy(scene.device, part, from);
    scene.ops->soft_cap(scene.device, part, 0.3f);
    check_scene(&scene);

    *row_of(part, 0) = INFINITY;
    scene.ops->soft_cap(scene.device, part, 0.3f);
    assert_true(isnan(*row_of(part, 0)));
}

static void sums_listed_rows(CpuLevel level) {
    enum { PER_ROW = 3, PARTS = 41 };
    RowTest scene = random_scene(level);
    Buffer parts = random_buffer(PARTS, COLUMNS);
    uint32_t part_rows[ROWS * PER_ROW];
    for (size_t i = 0; i < COUNT_OF(part_rows); i++)
        part_rows[i] = i * 17 % PARTS;
    for (size_t row = 0; row < ROWS; row++) {
        for (size_t column = 0; column < COLUMNS; column++) {
            double sum = 0;
            for (size_t i = row * PER_ROW; i < (row + 1) * PER_ROW; i++)
                sum += row_of(parts, part_rows[i])[column];
            scene.expected[row][column] = (float)sum;
        }
    }
    scene.ops->sum_rows(scene.device, scene.x, parts, part_rows, PER_ROW);
    check_scene(&scene);
}

static void refuses_what_cannot_run(CpuLevel level) {
    Device *device;
    assert_fails(cpu_device_create(&(CpuOptions){level, 0, 1}, &device), STATUS_INVALID, "0 threads");
    CpuLevel foreign = cpu_level_available(CPU_NEON) ? CPU_AVX2 : CPU_NEON;
    assert_fails(cpu_device_create(&(CpuOptions){foreign, 1, 1}, &device), STATUS_UNSUPPORTED,
                 cpu_level_name(foreign));
}

int main(void) {
    static const LevelTest tests[] = {
        LEVEL_TEST(norms_rows_and_heads),          LEVEL_TEST(rotates_part_of_each_head),
        LEVEL_TEST(scales_adds_clamps_and_gates),  LEVEL_TEST(sums_listed_rows),
        LEVEL_TEST(gates_heads_and_single_values), LEVEL_TEST(copies_and_caps_some_columns),
        LEVEL_TEST(refuses_what_cannot_run),
    };
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE);
}
