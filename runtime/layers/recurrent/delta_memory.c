#include "runtime/layers/recurrent/delta_memory.h"

#include <math.h>

static void rates_from_logarithms(const void *context, const Matrix *stored, void *to) {
    (void)context;
    float *rates = to;
    matrix_decode_row(stored, 0, rates);
    for (size_t head = 0; head < stored->columns; head++)
        rates[head] = -expf(rates[head]);
}

static void check_spec(NetworkBuilder *builder, const DeltaSpec *spec) {
    if (spec->value_heads % spec->key_heads != 0)
        builder_fail(builder, STATUS_DAMAGED, "its %u linear-attention heads cannot share %u key heads",
                     spec->value_heads, spec->key_heads);
    if (spec->value_heads > MAX_DELTA_HEADS || spec->key_size > MAX_DELTA_HEAD_SIZE ||
        spec->value_size > MAX_DELTA_HEAD_SIZE || spec->value_size == 0)
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "%u linear-attention heads of %u x %u values are not supported, only up to %d of %d x %d",
            spec->value_heads, spec->key_size, spec->value_size, MAX_DELTA_HEADS, MAX_DELTA_HEAD_SIZE,
            MAX_DELTA_HEAD_SIZE);
}

/* The rule with its heads and sizes, and no inputs. */
static DeltaRule rule_shape(const DeltaSpec *spec) {
    return (DeltaRule){.key_heads = spec->key_heads,
                       .value_heads = spec->value_heads,
                       .key_size = spec->key_size,
                       .value_size = spec->value_size,
                       .tiled = spec->tiled};
}

void delta_memory_init(DeltaMemory *memory, NetworkBuilder *builder, const DeltaSpec *spec,
                       const DeltaNames *names, uint32_t decays_per_head) {
    check_spec(builder, spec);
    NETWORK_NEEDS(builder->network, builder->layer, recurrent);
    uint32_t heads = spec->value_heads;
    DeltaCase delta = {.rule = rule_shape(spec), .decays_by_row = decays_per_head > 1};
    builder_use_kernel(builder, (KernelCheck){CHECK_DELTA_RULE, .delta = delta});
    builder_use_kernel(builder,
                       (KernelCheck){CHECK_GATED_NORM, .rows = {.runs = heads, .size = spec->value_size}});
    memory->spec = *spec;
    memory->rates = (Buffer){.rows = 1, .columns = heads, .stride = heads};
    weights_keep(builder, (Resident){.stored = weights_stored(builder, names->rates, 1, heads),
                                     .vector = &memory->rates,
                                     .derive = builder_reads_gguf(builder) ? NULL : rates_from_logarithms});
    weights_vector(builder, names->decay_bias, heads * decays_per_head, &memory->decay_bias);
    weights_vector(builder, names->norm, spec->value_size, &memory->norm);
    linear_init(&memory->output, builder, names->output, spec->width, heads * spec->value_size);
    recurrent_state_init(&memory->states, builder, heads, spec->key_size, spec->value_size);
}

static void run_sequence(const DeltaMemory *memory, Device *device, const Sequence *sequence,
                         const DeltaInputs *inputs, Buffer answers) {
    uint32_t first = sequence->first_row, rows = sequence->rows;
    RecurrentPages states = recurrent_state_advance(&memory->states, sequence);
    DeltaRule rule = rule_shape(&memory->spec);
    rule.queries = buffer_rows(inputs->queries, first, rows);
    rule.keys = buffer_rows(inputs->keys, first, rows);
    rule.values = buffer_rows(inputs->values, first, rows);
    rule.strengths = buffer_rows(inputs->strengths, first, rows);
    rule.decays = buffer_rows(inputs->decays, first, rows);
    rule.decay_bias = memory->decay_bias;
    rule.rates = memory->rates;
    rule.before = states.before;
    rule.after = states.after;
    device->ops->recurrent->delta_rule(device, buffer_rows(answers, first, rows), &rule);
}

void delta_memory_apply(const DeltaMemory *memory, Pass *pass, const DeltaInputs *inputs,
                        const Operand *answers, Buffer out) {
    Device *device = pass->device;
    for (uint32_t i = 0; i < pass->sequence_count; i++)
        run_sequence(memory, device, &pass->sequences[i], inputs, answers->values);
    device->ops->recurrent->gated_norm(device, answers->values, memory->norm, memory->spec.norm_epsilon,
                                       inputs->gates, memory->spec.gate);
    pass_add_time(pass, WORK_ATTENTION);
    linear_apply(&memory->output, pass, answers, out);
    pass_add_time(pass, WORK_DENSE);
}
