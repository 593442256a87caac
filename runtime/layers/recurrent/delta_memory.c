#include "runtime/layers/recurrent/delta_memory.h"

#include <math.h>

#include "runtime/forward/rollback.h"

static void rates_from_logarithms(const void *context, const Matrix *stored, void *to) {
    const Buffer *rates = context;
    float logarithms[MAX_DELTA_HEADS];
    matrix_decode_row(stored, 0, logarithms);
    for (size_t head = 0; head < rates->columns; head++)
        ((float *)to)[head] = -expf(logarithms[head]);
}

/* A GGUF has the rates themselves. A checkpoint has their logarithms, and may pad them: Kimi K3 stores 128
 * for its 96 heads. */
static void keep_rates(NetworkBuilder *builder, const char *names, uint32_t heads, Buffer *rates) {
    bool logarithms = !builder_reads_gguf(builder);
    uint32_t length = weights_row_count(builder, names);
    bool padded = logarithms && length > heads && length <= MAX_DELTA_HEADS;
    *rates = (Buffer){.rows = 1, .columns = heads, .stride = heads};
    weights_keep(builder, (Resident){.stored = weights_stored(builder, names, 1, padded ? length : heads),
                                     .vector = rates,
                                     .derive = logarithms ? rates_from_logarithms : NULL,
                                     .context = rates});
}

/* Mamba-2 normalises the heads of a group together, and has a weight for every value. A GGUF stores a row for
 * each group, and a checkpoint one long row. */
static void keep_group_norm(NetworkBuilder *builder, const char *names, const DeltaSpec *spec, Buffer *norm) {
    uint32_t groups = spec->key_heads;
    uint32_t size = spec->value_heads / groups * spec->value_size;
    *norm = (Buffer){.rows = groups, .columns = size, .stride = size};
    StoredMatrix stored = builder_reads_gguf(builder) ? weights_stored(builder, names, groups, size)
                                                      : weights_stored(builder, names, 1, groups * size);
    weights_keep(builder, (Resident){.stored = stored, .vector = norm});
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

/* Returns the rule with its heads and sizes, and no inputs. */
static DeltaRule rule_shape(const DeltaSpec *spec) {
    return (DeltaRule){.key_heads = spec->key_heads,
                       .value_heads = spec->value_heads,
                       .key_size = spec->key_size,
                       .value_size = spec->value_size,
                       .tiled = spec->tiled,
                       .state_space = spec->state_space,
                       .lower_bound = spec->lower_bound};
}

void delta_memory_init(DeltaMemory *memory, NetworkBuilder *builder, const DeltaSpec *spec,
                       const DeltaNames *names, uint32_t decays_per_head) {
    check_spec(builder, spec);
    NETWORK_NEEDS(builder->network, builder->layer, recurrent);
    uint32_t heads = spec->value_heads;
    DeltaCase delta = {.rule = rule_shape(spec), .decays_by_row = decays_per_head > 1};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_DELTA_RULE, .delta = delta});
    memory->spec = *spec;
    keep_rates(builder, names->rates, heads, &memory->rates);
    weights_vector(builder, names->decay_bias, heads * decays_per_head, &memory->decay_bias);
    if (spec->state_space) {
        weights_vector(builder, names->skips, heads, &memory->skips);
        keep_group_norm(builder, names->norm, spec, &memory->norm);
    } else {
        weights_vector(builder, names->norm, spec->value_size, &memory->norm);
    }
    RowsCase normed = {.runs = spec->state_space ? spec->key_heads : heads, .size = memory->norm.columns};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_GATED_NORM, .rows = normed});
    linear_init(&memory->output, builder, names->output, spec->width, heads * spec->value_size);
    recurrent_state_init(&memory->states, builder, heads, spec->key_size, spec->value_size);
}

/* The inputs that the states depend on, in the order that they are recorded for a rollback. */
enum { QUERIES, KEYS, VALUES, STRENGTHS, DECAYS, RULE_INPUTS };

static void list_rule_inputs(const DeltaInputs *inputs, Buffer list[RULE_INPUTS]) {
    list[QUERIES] = inputs->queries;
    list[KEYS] = inputs->keys;
    list[VALUES] = inputs->values;
    list[STRENGTHS] = inputs->strengths;
    list[DECAYS] = inputs->decays;
}

static void run_sequence(const DeltaMemory *memory, Device *device, const Sequence *sequence,
                         const Buffer *inputs, Buffer answers) {
    RecurrentPages states = recurrent_state_advance(&memory->states, sequence);
    DeltaRule rule = rule_shape(&memory->spec);
    rule.queries = sequence_rows(sequence, inputs[QUERIES]);
    rule.keys = sequence_rows(sequence, inputs[KEYS]);
    rule.values = sequence_rows(sequence, inputs[VALUES]);
    rule.strengths = sequence_rows(sequence, inputs[STRENGTHS]);
    rule.decays = sequence_rows(sequence, inputs[DECAYS]);
    rule.decay_bias = memory->decay_bias;
    rule.rates = memory->rates;
    rule.skips = memory->skips;
    rule.before = states.before;
    rule.after = states.after;
    device->ops->recurrent->delta_rule(device, sequence_rows(sequence, answers), &rule);
}

static void replay(const void *owner, Pass *pass, const Sequence *sequence, const Buffer *inputs) {
    Buffer unused_answers = scratch_buffer(&pass->scratch, inputs[VALUES].rows, inputs[VALUES].columns);
    run_sequence(owner, pass->device, sequence, inputs, unused_answers);
}

void delta_memory_measure(Scratch *scratch, const DeltaInputs *inputs) {
    Buffer list[RULE_INPUTS];
    list_rule_inputs(inputs, list);
    rollback_measure(scratch, list, RULE_INPUTS);
}

void delta_memory_apply(const DeltaMemory *memory, Pass *pass, const DeltaInputs *inputs,
                        const Operand *answers, Buffer out) {
    Device *device = pass->device;
    Buffer list[RULE_INPUTS];
    list_rule_inputs(inputs, list);
    rollback_record(pass, replay, memory, list, RULE_INPUTS);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++)
        run_sequence(memory, device, &pass->request.sequences[s], list, answers->values);
    device->ops->recurrent->gated_norm(device, answers->values, memory->norm, memory->spec.norm_epsilon,
                                       inputs->gates, memory->spec.gate);
    pass_add_time(pass, WORK_ATTENTION);
    linear_apply(&memory->output, pass, answers, out);
    pass_add_time(pass, WORK_DENSE);
}
