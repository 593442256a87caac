#include "runtime/layers/expert_run.h"

#include <string.h>

ExpertBatch expert_batch_take(const Experts *experts, Pass *pass, CacheShape shape) {
    size_t pairs = (size_t)pass->token_count * shape.top_k;
    ExpertBatch batch;
    batch.starts = pass_host_memory(pass, (shape.experts + 1) * sizeof(uint32_t));
    batch.tokens = pass_host_memory(pass, pairs * sizeof(uint32_t));
    batch.pair_rows = pass_host_memory(pass, pairs * sizeof(uint32_t));
    batch.inner = pass_operand(pass, pass_buffer(pass, pairs, experts->inner_width));
    batch.outputs = pass_buffer(pass, pairs, experts->width);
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

static Buffer bias_of(const Experts *experts, ExpertMatrix matrix, uint32_t expert) {
    Buffer biases = experts->biases[matrix];
    return biases.memory ? buffer_rows(biases, expert, 1) : biases;
}

static void multiply(const Experts *experts, Device *device, const Operand *input, const Product *products,
                     size_t count) {
    if (experts->storage == EXPERTS_TRANSPOSED)
        for (size_t i = 0; i < count; i++)
            device->ops->multiply_transposed(device, input->values, &products[i]);
    else if (count > 0)
        device->ops->multiply(device, input, products, count);
}

static void run_arrivals(const Experts *experts, Device *device, const Operand *input,
                         const ExpertBatch *batch, const Arrival *arrivals, uint32_t count) {
    Matrix matrices[MAX_ARRIVALS][EXPERT_MATRICES];
    Product ups[MAX_ARRIVALS], downs[MAX_ARRIVALS];
    size_t up_count = 0, down_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t expert = arrivals[i].expert, row = batch->starts[expert],
                 rows = batch->starts[expert + 1] - row;
        experts_matrices_at(experts, arrivals[i].extents, matrices[i]);
        if (arrivals[i].first)
            ups[up_count++] = (Product){.weights = &matrices[i][EXPERT_UP],
                                        .gate = &matrices[i][EXPERT_GATE],
                                        .bias = bias_of(experts, EXPERT_UP, expert),
                                        .gate_bias = bias_of(experts, EXPERT_GATE, expert),
                                        .activation = experts->activation,
                                        .input_rows = batch->tokens + row,
                                        .out = buffer_rows(batch->inner.values, row, rows)};
        if (arrivals[i].whole)
            downs[down_count++] = (Product){.weights = &matrices[i][EXPERT_DOWN],
                                            .bias = bias_of(experts, EXPERT_DOWN, expert),
                                            .first_row = row,
                                            .out = buffer_rows(batch->outputs, row, rows)};
    }
    multiply(experts, device, input, ups, up_count);
    multiply(experts, device, &batch->inner, downs, down_count);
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
