/* The operations of recurrent layers. */
#include "kernels/recurrent.h"
#include "tests/cuda/twins.h"

typedef struct {
    uint32_t tokens, channels, taps, dilation;
    bool continues;
} ConvolutionCase;

static void convolution_scene(Device *device, const void *setting) {
    const ConvolutionCase *test = setting;
    uint32_t history = (test->taps - 1) * test->dilation;
    Convolution convolution = {twin_buffer(test->taps, test->channels), test->dilation,
                               .silu = test->continues};
    if (test->continues)
        convolution.before = twin_buffer(history, test->channels);
    convolution.after = twin_buffer_of(NULL, history, test->channels);
    Buffer in = twin_buffer(test->tokens, test->channels);
    device->ops->recurrent->convolve(device, twin_buffer_of(NULL, in.rows, in.columns), in, &convolution);
}

static void convolutions(void **state) {
    (void)state;
    static const ConvolutionCase cases[] = {{1, 300, 4, 1, true},
                                            {2, 7, 4, 3, false},
                                            {5, 7, 4, 3, true},
                                            {20, 33, MAX_TAPS, 1, true},
                                            {3, 5, 1, 1, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_twins(convolution_scene, &cases[i], ROUNDING_TOLERANCE);
}

typedef struct {
    DeltaRule rule;
    uint32_t tokens;
    bool continues, decays_by_row;
} DeltaCase;

static DeviceMemory *const *random_states(const DeltaRule *rule) {
    DeviceMemory **states = twin_host_memory(rule->value_heads * sizeof *states);
    for (uint32_t head = 0; head < rule->value_heads; head++)
        states[head] = twin_buffer(1, rule->key_size * rule->value_size).memory;
    return states;
}

static void delta_scene(Device *device, const void *setting) {
    const DeltaCase *test = setting;
    DeltaRule rule = test->rule;
    rule.queries = twin_buffer(test->tokens, rule.key_heads * rule.key_size);
    rule.keys = twin_buffer(test->tokens, rule.queries.columns);
    rule.values = twin_buffer(test->tokens, rule.value_heads * rule.value_size);
    rule.strengths = twin_buffer(test->tokens, rule.value_heads);
    rule.decays = twin_buffer(test->tokens, rule.value_heads * (test->decays_by_row ? rule.key_size : 1));
    rule.decay_bias = twin_buffer(1, rule.decays.columns);
    float *rates = twin_floats(rule.value_heads);
    for (uint32_t head = 0; head < rule.value_heads; head++)
        rates[head] = (rates[head] - 1) / 4;
    rule.rates = twin_buffer_of(rates, 1, rule.value_heads);
    rule.before = test->continues ? random_states(&rule) : NULL;
    rule.after = random_states(&rule);
    device->ops->recurrent->delta_rule(device, twin_buffer_of(NULL, test->tokens, rule.values.columns),
                                       &rule);
}

static void delta_rules(void **state) {
    (void)state;
    static const DeltaCase cases[] = {
        {{.key_heads = 2, .value_heads = 4, .key_size = 32, .value_size = 32}, 1, true, false},
        {{.key_heads = 2, .value_heads = 6, .key_size = 19, .value_size = 45, .tiled = true},
         19,
         false,
         true},
        {{.key_heads = 1, .value_heads = 1, .key_size = 128, .value_size = 128}, 9, true, true},
        {{.key_heads = 1, .value_heads = 2, .key_size = MAX_DELTA_HEAD_SIZE, .value_size = 5},
         3,
         true,
         false},
        {{.key_heads = 4, .value_heads = MAX_DELTA_HEADS, .key_size = 2, .value_size = 3}, 2, true, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_twins(delta_scene, &cases[i], ROUNDING_TOLERANCE);
}

static void run_scene(Device *device, const void *setting) {
    uint32_t size = *(const uint32_t *)setting;
    Buffer weight = twin_buffer(1, size), gates = twin_buffer(2, 3 * size), other = twin_buffer(2, 3 * size);
    device->ops->recurrent->gated_norm(device, twin_buffer(2, 3 * size), weight, 0.01f, gates,
                                       NORM_GATE_SIGMOID);
    device->ops->recurrent->gated_norm(device, twin_buffer(2, 3 * size), weight, 0.01f, gates,
                                       NORM_GATE_SILU);
    device->ops->scale(device, buffer_columns(other, 0, size), 0);
    device->ops->scale(device, buffer_columns(other, size, size), 1e-9f);
    device->ops->recurrent->agreement(device, twin_buffer_of(NULL, 2, 3), gates, other);
}

static void gated_norms_and_agreements(void **state) {
    (void)state;
    assert_twins(run_scene, &(uint32_t){5}, ROUNDING_TOLERANCE);
    assert_twins(run_scene, &(uint32_t){333}, ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(convolutions),
    cmocka_unit_test(delta_rules),
    cmocka_unit_test(gated_norms_and_agreements),
};
const Suite recurrent_suite = {TESTS, COUNT_OF(TESTS)};
