#include "runtime/layers/attention/attend.h"

#include "kernels/sparse.h"
#include "runtime/layers/attention/kv_calibration.h"

void kv_layer_use_dense_attention(const KvLayer *kv, NetworkBuilder *builder, uint32_t heads,
                                  AttentionCase options) {
    if (!builder_ok(builder))
        return;
    options.shape = kv->shape;
    options.group = heads / kv->shape.heads;
    options.window = kv->window;
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_ATTENTION, .attention = options});
}

void kv_layer_use_attention(const KvLayer *kv, NetworkBuilder *builder, uint32_t heads, bool has_sinks,
                            const KeySelector *selector) {
    if (!builder_ok(builder))
        return;
    if (!selector) {
        kv_layer_use_dense_attention(kv, builder, heads, (AttentionCase){.sinks = has_sinks});
        return;
    }
    uint32_t group = heads / kv->shape.heads;
    KeySet chosen = {.ratio = 1,
                     .chosen.columns = selector->reach / selector->block,
                     .block = selector->block,
                     .keeps_newest_block = selector->keeps_newest_block,
                     .by_head = selector->by_head};
    builder_use_kernel(builder,
                       (KernelCheck){.kind = CHECK_SPARSE_ATTENTION,
                                     .sparse = {.shape = kv->shape, .group = group, .sets = {chosen}}});
}

/* Stores the keys and values of `count` rows of one sequence, from row `first` of the buffers, and attends
 * with their queries. */
static void attend_rows(const KvLayer *kv, Device *device, const AttentionArgs *work,
                        const Sequence *sequence, KvView view, uint32_t first, uint32_t count) {
    Buffer queries = buffer_rows(work->queries, first, count);
    Buffer out = buffer_rows(work->out, first, count);
    Buffer keys = buffer_rows(work->keys, first, count);
    Buffer values = kv->shape.latent ? keys : buffer_rows(work->values, first, count);
    if (kv->calibration)
        kv_calibration_store(kv->calibration, device, sequence, work->room.calibration, &view,
                             (NewTokens){.queries = queries, .keys = keys, .values = values});
    else
        device->ops->kv_store(device, &view.cache, view.position, keys, values);
    if (!work->selector) {
        AttentionSpan span = {
            .position = view.position,
            .window = kv->window,
            .scale = work->scale,
            .sinks = sinks_of_tokens(work->sinks, first, count),
            .relative = {buffer_rows(work->relative.features, first, count), work->relative.table}};
        device->ops->attend(device, out, queries, &view.cache, span);
        return;
    }
    KeySet set = {.cache = &view.cache,
                  .ratio = 1,
                  .chosen = buffer_rows(work->chosen, work->first_row + first, count),
                  .block = work->selector->block,
                  .keeps_newest_block = work->selector->keeps_newest_block,
                  .by_head = work->selector->by_head};
    device->ops->sparse->attend(device, out, queries,
                                &(SparseSpan){.position = view.position,
                                              .scale = work->scale,
                                              .sinks = work->sinks,
                                              .sets = {set},
                                              .set_count = 1});
}

void kv_layer_attend(const KvLayer *kv, Pass *pass, const AttentionArgs *work) {
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        RowRange rows = sequence_rows_within(sequence, (RowRange){work->first_row, work->queries.rows});
        if (rows.count == 0)
            continue;
        KvView view = kv_layer_view(kv, work->room, sequence);
        view.position += rows.first - sequence->first_row;
        attend_rows(kv, pass->device, work, sequence, view, rows.first - work->first_row, rows.count);
    }
    pass_add_time(pass, WORK_ATTENTION);
}
