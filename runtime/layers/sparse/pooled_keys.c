#include "runtime/layers/sparse/pooled_keys.h"

#include "kernels/sparse.h"
#include "runtime/forward/rollback.h"

void pooled_keys_init(PooledKeys *pooled, NetworkBuilder *builder, const PooledKeysSpec *spec) {
    pooled->spec = *spec;
    kv_layer_init(&pooled->entries, builder, spec->shape, 0);
    pooled->entries.ratio = spec->ratio;
    uint32_t columns = spec->overlaps ? 2 * spec->shape.key_size : spec->shape.key_size;
    recurrent_state_init(&pooled->unfinished, builder, 1, POOLING_ROWS, columns);
    if (spec->bias_names) {
        pooled->bias = (Buffer){.memory = NULL, .rows = spec->ratio, .columns = columns, .stride = columns};
        weights_keep(builder,
                     (Resident){.stored = weights_stored(builder, spec->bias_names, spec->ratio, columns),
                                .vector = &pooled->bias});
    }
    PoolCase pool = {.size = spec->shape.key_size,
                     .ratio = spec->ratio,
                     .overlaps = spec->overlaps,
                     .gated = spec->gated,
                     .unbiased = spec->gated && !spec->bias_names};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_POOLING, .pool = pool});
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
}

enum { VALUES, GATES, POOLING_INPUTS };

static Buffer take_entries(const PooledKeys *pooled, Scratch *scratch, uint32_t rows) {
    return scratch_buffer(scratch, divide_up(rows, pooled->spec.ratio), pooled->spec.shape.key_size);
}

/* Returns the entries that the sequence's rows complete, which lie at the start of `room`. */
static Buffer pool_sequence(const PooledKeys *pooled, Pass *pass, const Sequence *sequence,
                            const Buffer *inputs, Buffer room) {
    uint32_t ratio = pooled->spec.ratio;
    Buffer entries =
        buffer_rows(room, 0, (sequence->position + sequence->rows) / ratio - sequence->position / ratio);
    RecurrentPages sums = recurrent_state_advance(&pooled->unfinished, sequence);
    Pooling pooling = {.position = sequence->position,
                       .ratio = ratio,
                       .values = sequence_rows(sequence, inputs[VALUES]),
                       .gates = sequence_rows(sequence, inputs[GATES]),
                       .bias = pooled->bias,
                       .before = recurrent_state_buffer(&pooled->unfinished, sums.before),
                       .after = recurrent_state_buffer(&pooled->unfinished, sums.after)};
    pass->device->ops->sparse->pool(pass->device, entries, &pooling);
    return entries;
}

/* The entries that the kept rows complete are in the cache already. Only the running sums need mending. */
static void replay(const void *owner, Pass *pass, const Sequence *sequence, const Buffer *inputs) {
    pool_sequence(owner, pass, sequence, inputs, take_entries(owner, &pass->scratch, sequence->rows));
}

/* Rotates the entries that the sequence's rows complete, from value `rope_start` on, and stores them. */
static void store_entries(const PooledKeysSpec *spec, Pass *pass, const Sequence *sequence,
                          const KvLayer *cache, Buffer entries, uint32_t rope_start) {
    if (spec->rope) {
        uint32_t finishing_row = sequence->first_row + spec->ratio - 1 - sequence->position % spec->ratio;
        Buffer rotated = buffer_columns(entries, rope_start, rope_width(spec->rope));
        rope_apply_every(spec->rope, pass, rotated, rotated.columns, finishing_row, spec->ratio);
    }
    KvView view = kv_layer_view(cache, (KvRoom){0}, sequence);
    pass->device->ops->kv_store(pass->device, &view.cache, sequence->position / spec->ratio, entries,
                                entries);
}

/* Nothing else takes scratch while these are in use, so they are given back at once. */
static Buffer borrow_derived(const DerivedKeys *derived, Scratch *scratch, Buffer entries, Operand *input) {
    ScratchSize mark = scratch_mark(scratch);
    *input = scratch_operand(scratch, entries);
    Buffer keys = scratch_buffer(scratch, entries.rows, derived->projection.rows);
    scratch_release(scratch, mark);
    return keys;
}

static void derive_keys(const PooledKeysSpec *spec, Pass *pass, const Sequence *sequence, Buffer entries) {
    const DerivedKeys *derived = spec->derived;
    Operand input;
    Buffer keys = borrow_derived(derived, &pass->scratch, entries, &input);
    pass->device->ops->multiply(pass->device, &input,
                                &(Product){.weights = &derived->projection, .out = keys}, 1);
    norm_apply(derived->norm, pass, keys, keys);
    store_entries(spec, pass, sequence, &derived->entries, keys, keys.columns - rope_width(spec->rope));
}

static void add_sequence(const PooledKeys *pooled, Pass *pass, const Sequence *sequence, const Buffer *inputs,
                         Buffer room) {
    const PooledKeysSpec *spec = &pooled->spec;
    Buffer entries = pool_sequence(pooled, pass, sequence, inputs, room);
    if (entries.rows == 0)
        return;
    if (spec->norm)
        norm_apply(spec->norm, pass, entries, entries);
    if (spec->derived)
        derive_keys(spec, pass, sequence, entries);
    store_entries(spec, pass, sequence, &pooled->entries, entries, spec->rope_start);
}

void pooled_keys_measure(const PooledKeys *pooled, Scratch *scratch, Buffer values, Buffer gates) {
    Buffer room = take_entries(pooled, scratch, values.rows);
    rollback_measure(scratch, (Buffer[]){values, gates}, POOLING_INPUTS);
    Operand input;
    if (pooled->spec.derived)
        borrow_derived(pooled->spec.derived, scratch, room, &input);
}

void pooled_keys_add(const PooledKeys *pooled, Pass *pass, Buffer values, Buffer gates) {
    Buffer inputs[] = {[VALUES] = values, [GATES] = gates};
    Buffer room = take_entries(pooled, &pass->scratch, values.rows);
    rollback_record(pass, replay, pooled, inputs, POOLING_INPUTS);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++)
        add_sequence(pooled, pass, &pass->request.sequences[s], inputs, room);
}
