/* The operations of mixing.h, against double precision. */
#include <math.h>
#include <string.h>

#include "kernels/mixing.h"
#include "tests/unit/kernels/harness.h"

enum { ROWS = 7, RUNS = 5, SIZE = 77, COLUMNS = RUNS * SIZE };

static void check_blocks(Device *device, BlockQuery query) {
    Buffer blocks = random_buffer(ROWS, COLUMNS);
    Buffer out = random_buffer(ROWS, SIZE);
    /* A block that has not begun is zeros. */
    device->ops->mixing->clear(device, buffer_columns(blocks, SIZE, SIZE));
    device->ops->mixing->attend_blocks(device, out, blocks, &query);
    for (size_t row = 0; row < ROWS; row++) {
        assert_true(dot(row_of(blocks, row) + SIZE, row_of(blocks, row) + SIZE, SIZE) == 0);
        double sums[SIZE] = {0};
        double total = 0;
        for (size_t run = 0; run < RUNS; run++) {
            const float *block = row_of(blocks, row) + run * SIZE;
            double rms = sqrt(dot(block, block, SIZE) / SIZE + query.epsilon);
            double score = 0;
            for (size_t i = 0; i < SIZE; i++)
                score += block[i] / rms * row_of(query.query, 0)[i] *
                         (query.key_weight.memory ? row_of(query.key_weight, 0)[i] : 1);
            double weight = exp(query.scale * score);
            total += weight;
            for (size_t i = 0; i < SIZE; i++)
                sums[i] += weight * block[i] / (query.normalises_values ? rms : 1);
        }
        float expected[SIZE];
        for (size_t i = 0; i < SIZE; i++)
            expected[i] = (float)(sums[i] / total);
        assert_close(row_of(out, row), expected, SIZE, 1e-4);
    }
    assert_gaps_untouched(out);
    assert_gaps_untouched(blocks);
}

static void attends_to_blocks(CpuLevel level) {
    Device *device = open_device(level, 3);
    BlockQuery query = {
        .query = random_buffer(1, SIZE), .epsilon = 0.01f, .scale = 0.3f, .normalises_values = true};
    check_blocks(device, query);
    query.key_weight = random_buffer(1, SIZE);
    query.normalises_values = false;
    check_blocks(device, query);
    /* These scores would overflow a float's exponential. */
    query.scale = 40;
    check_blocks(device, query);
}

static void clips_long_heads_and_grows_late_ones(CpuLevel level) {
    Device *device = open_device(level, 3);
    Buffer in = random_buffer(ROWS, COLUMNS);
    Buffer x = random_buffer(ROWS, COLUMNS);
    device->ops->copy(device, x, in);
    HeadClip clip = {.size = SIZE,
                     .weight = random_buffer(1, COLUMNS),
                     .limit = sqrtf(SIZE) / 3,
                     .growth = 0.5f,
                     .growth_start = 13,
                     .position = 10};
    device->ops->mixing->clip_heads(device, x, &clip);
    size_t clipped = 0;
    for (size_t row = 0; row < ROWS; row++) {
        float expected[COLUMNS];
        for (size_t i = 0; i < COLUMNS; i++)
            expected[i] = row_of(in, row)[i] * row_of(clip.weight, 0)[i];
        double growth = row < 3 ? 1 : 1 + 0.5 * log((11.0 + (double)row) / 13);
        for (float *head = expected; head < expected + COLUMNS; head += SIZE) {
            double shrinking = fmin(1, clip.limit / sqrt(dot(head, head, SIZE)));
            if (shrinking < 1)
                clipped++;
            for (size_t i = 0; i < SIZE; i++)
                head[i] = (float)(head[i] * shrinking * growth);
        }
        assert_close(row_of(x, row), expected, COLUMNS, 4e-6);
    }
    assert_in_range(clipped, 1, ROWS * RUNS - 1);
    assert_gaps_untouched(x);
}

static void adds_a_message(CpuLevel level) {
    Device *device = open_device(level, 3);
    Buffer in = random_buffer(ROWS, SIZE);
    Buffer x = random_buffer(ROWS, SIZE);
    Buffer message = random_buffer(ROWS, SIZE);
    Buffer factors = random_buffer(ROWS, 2 * SIZE);
    device->ops->copy(device, x, in);
    device->ops->mixing->add_message(device, x, message, factors);
    for (size_t row = 0; row < ROWS; row++) {
        float expected[SIZE];
        for (size_t i = 0; i < SIZE; i++)
            expected[i] = (float)((1.0 - row_of(factors, row)[SIZE + i]) * row_of(in, row)[i] +
                                  (double)row_of(factors, row)[i] * row_of(message, row)[i]);
        assert_close(row_of(x, row), expected, SIZE, 2e-6);
    }
    assert_gaps_untouched(x);
}

static void applies_each_tokens_taps_across_calls(CpuLevel level) {
    enum { TAPS = 4, FIRST_CALL = 5 };
    Device *device = open_device(level, 3);
    Buffer in = random_buffer(ROWS, COLUMNS);
    Buffer convolved = random_buffer(ROWS, COLUMNS);
    Buffer out = random_buffer(ROWS, COLUMNS);
    Buffer taps = random_buffer(ROWS, RUNS * TAPS);
    device->ops->copy(device, out, convolved);
    ConvolutionBypass bypass = {.scale = 0.4f, .token_taps = taps, .before = {.rows = TAPS - 1}};
    device->ops->mixing->bypass_convolution(device, buffer_rows(out, 0, FIRST_CALL), in, &bypass);
    bypass.token_taps = buffer_rows(taps, FIRST_CALL, ROWS - FIRST_CALL);
    bypass.before = buffer_rows(in, FIRST_CALL - (TAPS - 1), TAPS - 1);
    device->ops->mixing->bypass_convolution(device, buffer_rows(out, FIRST_CALL, ROWS - FIRST_CALL),
                                            buffer_rows(in, FIRST_CALL, ROWS - FIRST_CALL), &bypass);
    for (size_t row = 0; row < ROWS; row++) {
        float expected[COLUMNS];
        for (size_t i = 0; i < COLUMNS; i++) {
            double sum = (double)row_of(convolved, row)[i] + row_of(in, row)[i];
            for (size_t lag = 0; lag < TAPS && lag <= row; lag++)
                sum += (double)row_of(taps, row)[i / SIZE * TAPS + lag] * row_of(in, row - lag)[i];
            expected[i] = (float)(bypass.scale * sum);
        }
        assert_close(row_of(out, row), expected, COLUMNS, 2e-6);
    }
    assert_gaps_untouched(out);
}

int main(void) {
    static const LevelTest tests[] = {
        LEVEL_TEST(attends_to_blocks), LEVEL_TEST(clips_long_heads_and_grows_late_ones),
        LEVEL_TEST(adds_a_message), LEVEL_TEST(applies_each_tokens_taps_across_calls)};
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE);
}
