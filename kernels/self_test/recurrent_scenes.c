/* Scenes of the operations of recurrent layers, and of hyper-connections. */
#include "kernels/self_test/scenes.h"

void convolution_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const ConvolutionCase *test = setting;
    uint32_t history = (test->taps - 1) * test->dilation;
    Convolution convolution = {twin_buffer(twin, test->taps, test->channels), test->dilation,
                               .silu = test->continues};
    if (test->continues)
        convolution.before = twin_buffer(twin, history, test->channels);
    convolution.after = twin_buffer_of(twin, NULL, history, test->channels);
    Buffer in = twin_buffer(twin, test->tokens, test->channels);
    Buffer out = twin_buffer_of(twin, NULL, in.rows, in.columns);
    twin_start_clock(twin);
    device->ops->recurrent->convolve(device, out, in, &convolution);
}

static DeviceMemory *const *random_states(Twin *twin, const DeltaRule *rule) {
    DeviceMemory **states = twin_host_memory(twin, rule->value_heads * sizeof *states);
    for (uint32_t head = 0; head < rule->value_heads; head++)
        states[head] = twin_buffer(twin, 1, rule->key_size * rule->value_size).memory;
    return states;
}

void delta_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const DeltaCase *test = setting;
    DeltaRule rule = test->rule;
    rule.queries = twin_buffer(twin, test->tokens, rule.key_heads * rule.key_size);
    rule.keys = twin_buffer(twin, test->tokens, rule.queries.columns);
    rule.values = twin_buffer(twin, test->tokens, rule.value_heads * rule.value_size);
    rule.strengths = twin_buffer(twin, test->tokens, rule.value_heads);
    rule.decays =
        twin_buffer(twin, test->tokens, rule.value_heads * (test->decays_by_row ? rule.key_size : 1));
    rule.decay_bias = twin_buffer(twin, 1, rule.decays.columns);
    float *rates = twin_floats(twin, rule.value_heads);
    for (uint32_t head = 0; head < rule.value_heads; head++)
        rates[head] = (rates[head] - 1) / 4;
    rule.rates = twin_buffer_of(twin, rates, 1, rule.value_heads);
    rule.before = test->continues ? random_states(twin, &rule) : NULL;
    rule.after = random_states(twin, &rule);
    Buffer out = twin_buffer_of(twin, NULL, test->tokens, rule.values.columns);
    twin_start_clock(twin);
    device->ops->recurrent->delta_rule(device, out, &rule);
}

void gated_norm_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const RecurrentOps *ops = device->ops->recurrent;
    const RowsCase *test = setting;
    uint32_t columns = test->runs * test->size;
    Buffer weight = twin_buffer(twin, 1, test->size);
    Buffer gates = twin_buffer(twin, test->tokens, columns);
    /* An agreement has a floor, which a run of zeros and a run of tiny values both meet. */
    float *values = twin_floats(twin, (size_t)test->tokens * columns);
    for (size_t i = 0; i < min_u64(2 * (size_t)test->size, columns); i++)
        values[i] *= i < test->size ? 0 : 1e-9f;
    Buffer other = twin_buffer_of(twin, values, test->tokens, columns);
    ops->agreement(device, twin_buffer_of(twin, NULL, test->tokens, test->runs), gates, other);
    for (NormGate gate = NORM_GATE_SIGMOID; gate <= NORM_GATE_SILU; gate++) {
        Buffer x = twin_buffer(twin, test->tokens, columns);
        twin_start_clock(twin);
        ops->gated_norm(device, x, weight, 0.01f, gates, gate);
    }
}

void streams_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const SparseOps *ops = device->ops->sparse;
    const StreamsCase *test = setting;
    uint32_t count = test->streams;
    uint32_t weight_count = (2 + count) * count;
    StreamWeighing weighing = {.streams = count, .rounds = test->rounds, .epsilon = 0.01f};
    weighing.scales = twin_buffer(twin, 1, 3);
    weighing.bases = twin_buffer(twin, 1, weight_count);
    ops->weigh_streams(device, twin_buffer(twin, test->tokens, count), &weighing);
    ops->centre(device, twin_buffer(twin, test->tokens, count * test->width));

    Buffer logits = twin_buffer(twin, test->tokens, weight_count);
    Buffer streams = twin_buffer(twin, test->tokens, count * test->width);
    Buffer one = twin_buffer_of(twin, NULL, test->tokens, test->width);
    Buffer mixing = twin_buffer(twin, test->tokens, count * count);
    Buffer writing = twin_buffer(twin, test->tokens, count);
    twin_start_clock(twin);
    ops->weigh_streams(device, logits, &weighing);
    ops->mix_streams(device, one, streams, (Buffer){0}, test->width, false);
    ops->mix_streams(device, streams, streams, mixing, test->width, false);
    ops->mix_streams(device, streams, one, writing, test->width, true);
}
