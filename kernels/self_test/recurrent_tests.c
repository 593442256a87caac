/* Tests of the operations of recurrent layers, and of hyper-connections. */
#include "kernels/self_test/kernel_tests.h"

void convolution_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const ConvolutionCase *test = setting;
    uint32_t history = (test->taps - 1) * test->dilation;
    Convolution convolution = {.weights = harness_buffer(harness, test->taps, test->channels),
                               .dilation = test->dilation,
                               .silu = test->continues};
    if (test->biased)
        convolution.bias = harness_buffer(harness, 1, test->channels);
    if (test->continues)
        convolution.before = harness_buffer(harness, history, test->channels);
    convolution.after = harness_buffer_of(harness, NULL, history, test->channels);
    Buffer in = harness_buffer(harness, test->tokens, test->channels);
    Buffer out = harness_buffer_of(harness, NULL, in.rows, in.columns);
    harness_start_clock(harness);
    device->ops->recurrent->convolve(device, out, in, &convolution);
}

static DeviceMemory *const *random_states(Harness *harness, const DeltaRule *rule) {
    DeviceMemory **states = harness_host_memory(harness, rule->value_heads * sizeof *states);
    for (uint32_t head = 0; head < rule->value_heads; head++)
        states[head] = harness_buffer(harness, 1, rule->key_size * rule->value_size).memory;
    return states;
}

void delta_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const DeltaCase *test = setting;
    DeltaRule rule = test->rule;
    rule.queries = harness_buffer(harness, test->tokens, rule.key_heads * rule.key_size);
    rule.keys = harness_buffer(harness, test->tokens, rule.queries.columns);
    rule.values = harness_buffer(harness, test->tokens, rule.value_heads * rule.value_size);
    if (rule.state_space)
        rule.skips = harness_buffer(harness, 1, rule.value_heads);
    else
        rule.strengths = harness_buffer(harness, test->tokens, rule.value_heads);
    rule.decays =
        harness_buffer(harness, test->tokens, rule.value_heads * (test->decays_by_row ? rule.key_size : 1));
    rule.decay_bias = harness_buffer(harness, 1, rule.decays.columns);
    float *rates = harness_floats(harness, rule.value_heads);
    for (uint32_t head = 0; head < rule.value_heads; head++)
        rates[head] = (rates[head] - 1) / 4;
    rule.rates = harness_buffer_of(harness, rates, 1, rule.value_heads);
    rule.before = test->continues ? random_states(harness, &rule) : NULL;
    rule.after = random_states(harness, &rule);
    Buffer out = harness_buffer_of(harness, NULL, test->tokens, rule.values.columns);
    harness_start_clock(harness);
    device->ops->recurrent->delta_rule(device, out, &rule);
}

void gated_norm_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RecurrentOps *ops = device->ops->recurrent;
    const RowsCase *test = setting;
    uint32_t columns = test->runs * test->size;
    Buffer weight = harness_buffer(harness, 1, test->size);
    Buffer gates = harness_buffer(harness, test->tokens, columns);
    /* An agreement has a floor, which a run of zeros and a run of tiny values both meet. */
    float *values = harness_floats(harness, (size_t)test->tokens * columns);
    for (size_t i = 0; i < min_u64(2 * (size_t)test->size, columns); i++)
        values[i] *= i < test->size ? 0 : 1e-9f;
    Buffer other = harness_buffer_of(harness, values, test->tokens, columns);
    ops->agreement(device, harness_buffer_of(harness, NULL, test->tokens, test->runs), gates, other);
    Buffer weight_by_run = harness_buffer(harness, test->runs, test->size);
    ops->gated_norm(device, harness_buffer(harness, test->tokens, columns), weight_by_run, 0.01f, gates,
                    NORM_GATE_SILU_FIRST);
    for (NormGate gate = NORM_GATE_SIGMOID; gate <= NORM_GATE_SILU; gate++) {
        Buffer x = harness_buffer(harness, test->tokens, columns);
        harness_start_clock(harness);
        ops->gated_norm(device, x, weight, 0.01f, gates, gate);
    }
}

void streams_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const SparseOps *ops = device->ops->sparse;
    const StreamsCase *test = setting;
    uint32_t count = test->streams;
    uint32_t weight_count = (2 + count) * count;
    StreamWeighing weighing = {.streams = count, .rounds = test->rounds, .epsilon = 0.01f};
    weighing.scales = harness_buffer(harness, 1, 3);
    weighing.bases = harness_buffer(harness, 1, weight_count);
    ops->weigh_streams(device, harness_buffer(harness, test->tokens, count), &weighing);
    ops->centre(device, harness_buffer(harness, test->tokens, count * test->width));

    Buffer logits = harness_buffer(harness, test->tokens, weight_count);
    Buffer streams = harness_buffer(harness, test->tokens, count * test->width);
    Buffer one = harness_buffer_of(harness, NULL, test->tokens, test->width);
    Buffer mixing = harness_buffer(harness, test->tokens, count * count);
    Buffer writing = harness_buffer(harness, test->tokens, count);
    harness_start_clock(harness);
    ops->weigh_streams(device, logits, &weighing);
    ops->mix_streams(device, one, streams, (Buffer){0}, test->width, false);
    ops->mix_streams(device, streams, streams, mixing, test->width, false);
    ops->mix_streams(device, streams, one, writing, test->width, true);
}
