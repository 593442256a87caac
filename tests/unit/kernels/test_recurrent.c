/* The operations of recurrent layers, against double precision. */
#include <math.h>
#include <string.h>

#include "kernels/recurrent.h"
#include "tests/unit/kernels/harness.h"

enum { TOKENS = 45, KEY_HEADS = 2, VALUE_HEADS = 4 };

/* Where a sequence is cut into calls: single tokens, fewer than a history, and more than a block. */
static const size_t cuts[] = {0, 1, 2, 5, 43, TOKENS};

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static void check_convolution(Device *device, uint32_t taps, uint32_t dilation, bool silu, bool biased) {
    enum { CHANNELS = 1003 };
    size_t history = (size_t)(taps - 1) * dilation;
    Buffer in = random_buffer(TOKENS, CHANNELS), out = random_buffer(TOKENS, CHANNELS);
    Convolution convolution = {.weights = random_buffer(taps, CHANNELS), .dilation = dilation, .silu = silu};
    if (biased)
        convolution.bias = random_buffer(1, CHANNELS);
    for (size_t i = 0; i + 1 < COUNT_OF(cuts); i++) {
        size_t count = cuts[i + 1] - cuts[i];
        convolution.after = random_buffer(max_u64(history, 1), CHANNELS);
        convolution.after.rows = (uint32_t)history;
        device->ops->recurrent->convolve(device, buffer_rows(out, cuts[i], count),
                                         buffer_rows(in, cuts[i], count), &convolution);
        convolution.before = convolution.after;
    }
    for (size_t token = 0; token < TOKENS; token++) {
        float expected[CHANNELS];
        for (size_t c = 0; c < CHANNELS; c++) {
            double sum = biased ? row_of(convolution.bias, 0)[c] : 0;
            for (size_t back = 0; back < taps && back * dilation <= token; back++)
                sum += (double)row_of(convolution.weights, taps - 1 - back)[c] *
                       row_of(in, token - back * dilation)[c];
            expected[c] = (float)(silu ? sum * sigmoid(sum) : sum);
        }
        assert_close(row_of(out, token), expected, CHANNELS, 2e-6);
    }
    assert_gaps_untouched(out);
    assert_same_rows(convolution.after, buffer_rows(in, TOKENS - history, history));
}

static void convolves_across_calls(CpuLevel level) {
    Device *device = open_device(level, 3);
    check_convolution(device, 4, 1, true, true);
    check_convolution(device, 4, 3, true, false);
    check_convolution(device, MAX_TAPS, 1, false, false);
    check_convolution(device, 1, 1, false, true);
}

static DeltaRule random_rule(uint32_t key_size, uint32_t value_size, bool per_channel, bool tiled) {
    size_t decays = (size_t)VALUE_HEADS * (per_channel ? key_size : 1);
    DeltaRule rule = {KEY_HEADS,
                      VALUE_HEADS,
                      key_size,
                      value_size,
                      tiled,
                      .queries = random_buffer(TOKENS, (size_t)KEY_HEADS * key_size),
                      .keys = random_buffer(TOKENS, (size_t)KEY_HEADS * key_size),
                      .values = random_buffer(TOKENS, (size_t)VALUE_HEADS * value_size),
                      .strengths = random_buffer(TOKENS, VALUE_HEADS),
                      .decays = random_buffer(TOKENS, decays),
                      .decay_bias = random_buffer(1, decays),
                      .rates = random_buffer(1, VALUE_HEADS)};
    memcpy(row_of(rule.rates, 0), (float[VALUE_HEADS]){-0.01f, -0.3f, -2, -60}, sizeof(float[VALUE_HEADS]));
    /* Decays from none to total, and a key and a query of length zero. */
    for (size_t i = 0; i < decays; i++) {
        row_of(rule.decays, 7)[i] *= 10;
        row_of(rule.decays, 20)[i] *= 200;
    }
    memset(row_of(rule.keys, 9), 0, key_size * sizeof(float));
    memset(row_of(rule.queries, 11), 0, key_size * sizeof(float));
    return rule;
}

/* Returns the last states. */
static DeviceMemory *const *run_rule(Device *device, DeltaRule whole, Buffer out, const size_t *ends,
                                     size_t calls) {
    DeltaRule rule = whole;
    for (size_t call = 0, first = 0; call < calls; first = ends[call++]) {
        size_t count = ends[call] - first;
        DeviceMemory **after = guarded(sizeof(DeviceMemory *[VALUE_HEADS]));
        for (size_t head = 0; head < VALUE_HEADS; head++)
            after[head] = guarded((size_t)rule.key_size * rule.value_size * sizeof(float));
        rule.after = after;
        rule.queries = buffer_rows(whole.queries, first, count);
        rule.keys = buffer_rows(whole.keys, first, count);
        rule.values = buffer_rows(whole.values, first, count);
        rule.strengths = buffer_rows(whole.strengths, first, count);
        rule.decays = buffer_rows(whole.decays, first, count);
        device->ops->recurrent->delta_rule(device, buffer_rows(out, first, count), &rule);
        rule.before = rule.after;
    }
    return rule.after;
}

/* Advances one column of a head's state by a token, and returns its output. */
static double step_column(const DeltaRule *rule, size_t head, size_t column, size_t token, double *state) {
    size_t size = rule->key_size,
           key_head = rule->tiled ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS);
    const float *q = row_of(rule->queries, token) + key_head * size;
    const float *k = row_of(rule->keys, token) + key_head * size;
    double q_length = sqrt(dot(q, q, size) + 1e-6), k_length = sqrt(dot(k, k, size) + 1e-6);
    double error = row_of(rule->values, token)[head * rule->value_size + column], out = 0;
    for (size_t i = 0; i < size; i++) {
        size_t at = rule->decays.columns == VALUE_HEADS ? head : head * size + i;
        double decay = (double)row_of(rule->decays, token)[at] + row_of(rule->decay_bias, 0)[at];
        double rate = row_of(rule->rates, 0)[head];
        state[i] *=
            exp(rule->lower_bound < 0 ? rule->lower_bound * sigmoid(-rate * decay) : rate * softplus(decay));
        error -= k[i] / k_length * state[i];
    }
    for (size_t i = 0; i < size; i++) {
        state[i] += sigmoid(row_of(rule->strengths, token)[head]) * k[i] / k_length * error;
        out += q[i] / q_length * state[i];
    }
    return out / sqrt((double)size);
}

/* Does the same by Mamba-2's rule. */
static double scan_column(const DeltaRule *rule, size_t head, size_t column, size_t token, double *state) {
    size_t first = head / (VALUE_HEADS / KEY_HEADS) * rule->key_size;
    double step = softplus((double)row_of(rule->decays, token)[head] + row_of(rule->decay_bias, 0)[head]);
    double value = row_of(rule->values, token)[head * rule->value_size + column];
    double out = row_of(rule->skips, 0)[head] * value;
    for (size_t i = 0; i < rule->key_size; i++) {
        state[i] = exp(row_of(rule->rates, 0)[head] * step) * state[i] +
                   step * row_of(rule->keys, token)[first + i] * value;
        out += row_of(rule->queries, token)[first + i] * state[i];
    }
    return out;
}

static void check_column(const DeltaRule *rule, Buffer out, const float *last_state, size_t head,
                         size_t column) {
    double state[MAX_DELTA_HEAD_SIZE] = {0};
    /* Mamba-2's states are not bounded, so its errors are relative to the largest so far. */
    double scale = 1;
    for (size_t token = 0; token < TOKENS; token++) {
        double expected = (rule->state_space ? scan_column : step_column)(rule, head, column, token, state);
        if (rule->state_space)
            for (size_t i = 0; i < rule->key_size; i++)
                scale = fmax(scale, fabs(state[i]) * sqrt(rule->key_size));
        assert_true(fabs(expected - row_of(out, token)[head * rule->value_size + column]) < 1e-6 * scale);
    }
    for (size_t i = 0; i < rule->key_size; i++)
        assert_true(fabs(state[i] - last_state[i * rule->value_size + column]) < 3e-6 * scale);
}

static void check_rule(CpuLevel level, DeltaRule rule) {
    Buffer out = random_buffer(TOKENS, rule.values.columns), cut_out = random_buffer(TOKENS, out.columns);
    DeviceMemory *const *states = run_rule(open_device(level, 1), rule, out, (size_t[]){TOKENS}, 1);
    /* With this many threads, each head is cut into parts if it has more than one band. */
    DeviceMemory *const *cut_states =
        run_rule(open_device(level, 5), rule, cut_out, cuts + 1, COUNT_OF(cuts) - 1);
    assert_gaps_untouched(out);
    assert_same_rows(out, cut_out);
    for (size_t head = 0; head < VALUE_HEADS; head++) {
        assert_memory_equal(states[head], cut_states[head],
                            (size_t)rule.key_size * rule.value_size * sizeof(float));
        /* A step that is odd reaches every lane. */
        for (size_t column = head % 2; column < rule.value_size; column += 3)
            check_column(&rule, out, (const float *)states[head], head, column);
        check_column(&rule, out, (const float *)states[head], head, rule.value_size - 1);
    }
}

static void follows_the_delta_rule_whatever_the_cuts_and_threads(CpuLevel level) {
    check_rule(level, random_rule(128, 128, false, false));
    check_rule(level, random_rule(37, 43, true, true));
    check_rule(level, random_rule(MAX_DELTA_HEAD_SIZE, 5, true, false));
    check_rule(level, random_rule(3, 32, false, true));
    DeltaRule bounded = random_rule(37, 43, true, false);
    bounded.lower_bound = -5;
    check_rule(level, bounded);
}

static DeltaRule random_scan(uint32_t key_size, uint32_t value_size) {
    DeltaRule rule = random_rule(key_size, value_size, false, false);
    rule.state_space = true;
    rule.strengths = (Buffer){0};
    rule.skips = random_buffer(1, VALUE_HEADS);
    return rule;
}

static void follows_mamba_whatever_the_cuts_and_threads(CpuLevel level) {
    check_rule(level, random_scan(128, 64));
    check_rule(level, random_scan(37, 211));
    check_rule(level, random_scan(MAX_DELTA_HEAD_SIZE, 5));
}

static void a_decay_that_is_no_number_reaches_the_output(CpuLevel level) {
    DeltaRule rule = random_rule(32, 32, true, false);
    Buffer out = random_buffer(TOKENS, rule.values.columns);
    row_of(rule.decays, 3)[17] = NAN;
    run_rule(open_device(level, 1), rule, out, (size_t[]){TOKENS}, 1);
    assert_true(isnan(row_of(out, 3)[0]) && isfinite(row_of(out, 2)[0]) && isfinite(row_of(out, 3)[32]));
}

enum { ROWS = 200, HEADS = 3, SIZE = 58, COLUMNS = HEADS * SIZE };

static void norms_and_gates_heads(CpuLevel level) {
    Device *device = open_device(level, 3);
    for (NormGate gate = NORM_GATE_SIGMOID; gate <= NORM_GATE_SILU; gate++) {
        Buffer x = random_buffer(ROWS, COLUMNS), gates = random_buffer(ROWS, COLUMNS);
        Buffer weight = random_buffer(1, SIZE);
        float(*expected)[COLUMNS] = guarded(sizeof(float[ROWS][COLUMNS]));
        for (size_t row = 0; row < ROWS; row++) {
            for (size_t i = 0; i < COLUMNS; i++) {
                const float *head = row_of(x, row) + i / SIZE * SIZE;
                double g = row_of(gates, row)[i], factor = sigmoid(g) * (gate == NORM_GATE_SILU ? g : 1);
                expected[row][i] = (float)(row_of(x, row)[i] / sqrt(dot(head, head, SIZE) / SIZE + 0.25) *
                                           row_of(weight, 0)[i % SIZE] * factor);
            }
        }
        device->ops->recurrent->gated_norm(device, x, weight, 0.25f, gates, gate);
        for (size_t row = 0; row < ROWS; row++)
            assert_close(row_of(x, row), expected[row], COLUMNS, 2e-6);
        assert_gaps_untouched(x);
    }
}

static void gates_and_then_norms_groups(CpuLevel level) {
    Device *device = open_device(level, 3);
    Buffer x = random_buffer(ROWS, COLUMNS);
    Buffer gates = random_buffer(ROWS, COLUMNS);
    Buffer weight = random_buffer(HEADS, SIZE);
    float(*expected)[COLUMNS] = guarded(sizeof(float[ROWS][COLUMNS]));
    for (size_t row = 0; row < ROWS; row++) {
        float gated[COLUMNS];
        for (size_t i = 0; i < COLUMNS; i++)
            gated[i] = (float)(sigmoid(row_of(gates, row)[i]) * row_of(gates, row)[i] * row_of(x, row)[i]);
        for (size_t i = 0; i < COLUMNS; i++) {
            const float *group = gated + i / SIZE * SIZE;
            expected[row][i] = (float)(gated[i] / sqrt(dot(group, group, SIZE) / SIZE + 0.25) *
                                       row_of(weight, i / SIZE)[i % SIZE]);
        }
    }
    device->ops->recurrent->gated_norm(device, x, weight, 0.25f, gates, NORM_GATE_SILU_FIRST);
    for (size_t row = 0; row < ROWS; row++)
        assert_close(row_of(x, row), expected[row], COLUMNS, 2e-6);
    assert_gaps_untouched(x);
}

static void measures_agreement(CpuLevel level) {
    Device *device = open_device(level, 3);
    Buffer a = random_buffer(ROWS, COLUMNS), b = random_buffer(ROWS, COLUMNS),
           out = random_buffer(ROWS, HEADS);
    memset(row_of(a, 0), 0, sizeof(float[2 * SIZE]));
    row_of(a, 0)[0] = -1e-9f * row_of(b, 0)[0];
    device->ops->recurrent->agreement(device, out, a, b);
    assert_true(fabs(row_of(out, 0)[0] + 1e-3) < 1e-9 && row_of(out, 0)[1] == 0);
    for (size_t row = 1; row < ROWS; row++) {
        for (size_t head = 0; head < HEADS; head++) {
            double d = dot(row_of(a, row) + head * SIZE, row_of(b, row) + head * SIZE, SIZE) / sqrt(SIZE);
            double root = row_of(out, row)[head];
            assert_true(fabs(root * fabs(root) - d) < 2e-6);
        }
    }
    assert_gaps_untouched(out);
}

int main(void) {
    static const LevelTest tests[] = {LEVEL_TEST(convolves_across_calls),
                                      LEVEL_TEST(follows_the_delta_rule_whatever_the_cuts_and_threads),
                                      LEVEL_TEST(a_decay_that_is_no_number_reaches_the_output),
                                      LEVEL_TEST(follows_mamba_whatever_the_cuts_and_threads),
                                      LEVEL_TEST(norms_and_gates_heads),
                                      LEVEL_TEST(gates_and_then_norms_groups),
                                      LEVEL_TEST(measures_agreement)};
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE);
}
