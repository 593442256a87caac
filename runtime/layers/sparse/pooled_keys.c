#include "runtime/layers/sparse/pooled_keys.h"

#include "kernels/sparse.h"
#include "runtime/forward/rollback.h"

void pooled_keys_init(PooledKeys *pooled, NetworkBuilder *builder, const PooledKeysSpec *spec) {
    pooled->spec = *spec;
    kv_layer_init(&pooled->entries, builder, spec->shape, 0);
    pooled->entries.ratio = spec->ratio;
    uint32_t columns = spec->overlaps ? 2 * spec->shape.key_size : spec->shape.key_size;
    recurrent_state_init(&pooled->unfinished, builder, 1, POOLING_ROWS, columns);
    PoolCase pool = {
        .size = spec->shape.key_size, .ratio = spec->ratio, .overlaps = spec->overlaps, .gated = spec->gated};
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

static void add_sequence(const PooledKeys *pooled, Pass *pass, const Sequence *sequence, const Buffer *inputs,
                         Buffer room) {
    const PooledKeysSpec *spec = &pooled->spec;
    Device *device = pass->device;
    uint32_t first = sequence->position / spec->ratio;
    Buffer entries = pool_sequence(pooled, pass, sequence, inputs, room);
    if (entries.rows == 0)
        return;

    norm_apply(spec->norm, pass, entries, entries);
    uint32_t finishing_row = sequence->first_row + spec->ratio - 1 - sequence->position % spec->ratio;
    Buffer rotated = buffer_columns(entries, spec->rope_start, rope_width(spec->rope));
    rope_apply_every(spec->rope, pass, rotated, rotated.columns, finishing_row, spec->ratio);
    KvView view = kv_layer_view(&pooled->entries, (KvRoom){0}, sequence);
    device->ops->kv_store(device, &view.cache, first, entries, entries);
}

void pooled_keys_measure(const PooledKeys *pooled, Scratch *scratch, Buffer values, Buffer gates) {
    take_entries(pooled, scratch, values.rows);
    rollback_measure(scratch, (Buffer[]){values, gates}, POOLING_INPUTS);
}

void pooled_keys_add(const PooledKeys *pooled, Pass *pass, Buffer values, Buffer gates) {
    Buffer inputs[] = {[VALUES] = values, [GATES] = gates};
    Buffer room = take_entries(pooled, &pass->scratch, values.rows);
    rollback_record(pass, replay, pooled, inputs, POOLING_INPUTS);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++)
        add_sequence(pooled, pass, &pass->request.sequences[s], inputs, room);
}
