#include "runtime/layers/experts.h"

#include <string.h>

static void find_expert(Builder *builder, const ExpertNames *names, uint32_t expert, uint32_t width,
                        uint32_t inner_width, StoredMatrix matrices[EXPERT_MATRICES]) {
    uint32_t count = builder->network->moe.experts;
    if (names->gate_up && weights_exist(builder, names->gate_up)) {
        StoredMatrix both = weights_of_expert(builder, names->gate_up, expert, count, 2 * inner_width, width);
        if (!builder_ok(builder))
            return;
        matrices[EXPERT_GATE] = stored_matrix_rows(&both, 0, inner_width);
        matrices[EXPERT_UP] = stored_matrix_rows(&both, inner_width, inner_width);
    } else {
        matrices[EXPERT_GATE] = weights_of_expert(builder, names->gate, expert, count, inner_width, width);
        matrices[EXPERT_UP] = weights_of_expert(builder, names->up, expert, count, inner_width, width);
    }
    matrices[EXPERT_DOWN] = weights_of_expert(builder, names->down, expert, count, width, inner_width);
}

void experts_init(Experts *experts, Builder *builder, const ExpertNames *names, uint32_t width,
                  uint32_t inner_width) {
    CacheShape *shape = &builder->network->moe;
    find_expert(builder, names, 0, width, inner_width, experts->matrices);
    LayerExperts layer = {0};
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; m++) {
        layer.early_count = layer.extent_count;
        layer.extent_count += experts->matrices[m].plane_count;
        weights_count_work(
            builder,
            (Workload){.matrix = experts->matrices[m], .uses = shape->top_k, .kind = WORKLOAD_EXPERT});
    }
    Extent *extents =
        builder_allocate(builder, (size_t)shape->experts * layer.extent_count * sizeof *extents);
    layer.extents = extents;
    for (uint32_t expert = 0; extents && expert < shape->experts && builder_ok(builder); expert++) {
        StoredMatrix matrices[EXPERT_MATRICES] = {0};
        find_expert(builder, names, expert, width, inner_width, matrices);
        for (ExpertMatrix m = 0; m < EXPERT_MATRICES && builder_ok(builder); m++) {
            if (matrices[m].type != experts->matrices[m].type ||
                memcmp(&matrices[m].scaling, &experts->matrices[m].scaling, sizeof(Scaling)) != 0) {
                builder_fail(builder, STATUS_UNSUPPORTED,
                             "experts 0 and %u of layer %d are stored in different types", expert,
                             builder->layer);
                break;
            }
            memcpy(extents, matrices[m].planes, matrices[m].plane_count * sizeof *extents);
            extents += matrices[m].plane_count;
        }
    }
    if (builder_ok(builder))
        builder->network->experts[shape->layers++] = layer;
}

ExpertBatch expert_batch_take(const Experts *experts, Pass *pass, CacheShape shape) {
    size_t pairs = (size_t)pass->token_count * shape.top_k;
    const StoredMatrix *down = &experts->matrices[EXPERT_DOWN];
    ExpertBatch batch;
    batch.starts = pass_host_memory(pass, (shape.experts + 1) * sizeof(uint32_t));
    batch.tokens = pass_host_memory(pass, pairs * sizeof(uint32_t));
    batch.pair_rows = pass_host_memory(pass, pairs * sizeof(uint32_t));
    batch.inner = pass_operand(pass, pass_buffer(pass, pairs, down->columns));
    batch.outputs = pass_buffer(pass, pairs, down->rows);
    return batch;
}

void expert_batch_sort(ExpertBatch *batch, const uint16_t *routes, uint32_t tokens, CacheShape shape) {
    uint32_t pairs = tokens * shape.top_k;
    memset(batch->starts, 0, (shape.experts + 1) * sizeof *batch->starts);
    for (uint32_t pair = 0; pair < pairs; pair++)
        batch->starts[routes[pair]]++;
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        batch->starts[expert + 1] += batch->starts[expert];
    /* Each entry is now its expert's end; filling backwards turns it into the start. */
    for (uint32_t pair = pairs; pair-- > 0;) {
        uint32_t row = batch->pair_rows[pair] = --batch->starts[routes[pair]];
        batch->tokens[row] = pair / shape.top_k;
    }
}

static void run_arrivals(const Experts *experts, Device *device, const Operand *input,
                         const ExpertBatch *batch, const Arrival *arrivals, uint32_t count) {
    Matrix matrices[MAX_ARRIVALS][EXPERT_MATRICES];
    Product ups[MAX_ARRIVALS], downs[MAX_ARRIVALS];
    size_t up_count = 0, down_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        const uint8_t *const *planes = arrivals[i].extents;
        for (ExpertMatrix m = 0; m < EXPERT_MATRICES; planes += experts->matrices[m++].plane_count)
            matrices[i][m] = stored_matrix_at(&experts->matrices[m], planes);
        uint32_t row = batch->starts[arrivals[i].expert], rows = batch->starts[arrivals[i].expert + 1] - row;
        if (arrivals[i].first)
            ups[up_count++] = (Product){.weights = &matrices[i][EXPERT_UP],
                                        .gate = &matrices[i][EXPERT_GATE],
                                        .input_rows = batch->tokens + row,
                                        .out = buffer_rows(batch->inner.values, row, rows)};
        if (arrivals[i].whole)
            downs[down_count++] = (Product){.weights = &matrices[i][EXPERT_DOWN],
                                            .first_row = row,
                                            .out = buffer_rows(batch->outputs, row, rows)};
    }
    if (up_count > 0)
        device->ops->multiply(device, input, ups, up_count);
    if (down_count > 0)
        device->ops->multiply(device, &batch->inner, downs, down_count);
}

Status experts_run(const Experts *experts, Pass *pass, const Operand *input, const ExpertBatch *batch) {
    for (;;) {
        Arrival arrivals[MAX_ARRIVALS];
        uint32_t count;
        TRY(observer_check(pass->observer));
        TRY(expert_cache_take(pass->cache, arrivals, &count));
        pass_charge(pass, WORK_WAITING);
        if (count == 0)
            return STATUS_OK;
        run_arrivals(experts, pass->device, input, batch, arrivals, count);
        TRY(pass->device->ops->wait(pass->device));
        for (uint32_t i = 0; i < count; i++)
            if (arrivals[i].whole)
                expert_cache_release(pass->cache, arrivals[i].expert);
        pass_charge(pass, WORK_EXPERTS);
    }
}
