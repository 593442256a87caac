#include "runtime/layers/sparse/pooled_keys.h"

#include "kernels/sparse.h"

void pooled_keys_init(PooledKeys *pooled, NetworkBuilder *builder, const PooledKeysSpec *spec) {
    pooled->spec = *spec;
    kv_layer_init(&pooled->entries, builder, spec->shape, 0);
    pooled->entries.ratio = spec->ratio;
    recurrent_state_init(&pooled->unfinished, builder, 1, POOLING_ROWS,
                         (1 + spec->overlaps) * spec->shape.key_size);
    PoolCase pool = {
        .size = spec->shape.key_size, .ratio = spec->ratio, .overlaps = spec->overlaps, .gated = spec->gated};
    builder_use_kernel(builder, (KernelCheck){CHECK_POOLING, .pool = pool});
    NETWORK_NEEDS(builder->network, builder->layer, sparse);
}

static void add_sequence(const PooledKeys *pooled, Pass *pass, const Sequence *sequence, Buffer values,
                         Buffer gates, Buffer room) {
    const PooledKeysSpec *spec = &pooled->spec;
    Device *device = pass->device;
    uint32_t first = sequence->position / spec->ratio;
    Buffer entries = buffer_rows(room, 0, (sequence->position + sequence->rows) / spec->ratio - first);
    RecurrentPages sums = recurrent_state_advance(&pooled->unfinished, sequence);
    Pooling pooling = {sequence->position,
                       spec->ratio,
                       buffer_rows(values, sequence->first_row, sequence->rows),
                       buffer_rows(gates, sequence->first_row, sequence->rows),
                       pooled->bias,
                       recurrent_state_buffer(&pooled->unfinished, sums.before),
                       recurrent_state_buffer(&pooled->unfinished, sums.after)};
    device->ops->sparse->pool(device, entries, &pooling);
    if (entries.rows == 0)
        return;

    norm_apply(spec->norm, pass, entries, entries);
    uint32_t finishing_row = sequence->first_row + spec->ratio - 1 - sequence->position % spec->ratio;
    Buffer rotated = buffer_columns(entries, spec->rope_start, rope_width(spec->rope));
    rope_apply_every(spec->rope, pass, rotated, rotated.columns, finishing_row, spec->ratio);
    KvView view = kv_layer_view(&pooled->entries, (KvRoom){0}, sequence);
    device->ops->kv_store(device, &view.cache, first, entries, entries);
}

void pooled_keys_add(const PooledKeys *pooled, Pass *pass, Buffer values, Buffer gates) {
    Buffer room = pass_buffer(pass, divide_up(values.rows, pooled->spec.ratio), pooled->spec.shape.key_size);
    for (uint32_t i = 0; !pass_is_measuring(pass) && i < pass->sequence_count; i++)
        add_sequence(pooled, pass, &pass->sequences[i], values, gates, room);
}
