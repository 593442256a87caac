#include "runtime/moe/expert_batch.h"

#include <string.h>

ExpertBatch expert_batch_take(const Experts *experts, Scratch *scratch, CacheShape shape, uint32_t tokens) {
    size_t pairs = (size_t)tokens * shape.top_k;
    ExpertBatch batch;
    batch.starts = scratch_host_memory(scratch, (shape.experts + 1) * sizeof(uint32_t));
    batch.tokens = scratch_host_memory(scratch, pairs * sizeof(uint32_t));
    batch.weights = scratch_host_memory(scratch, pairs * sizeof(float));
    batch.pair_rows = scratch_host_memory(scratch, pairs * sizeof(uint32_t));
    batch.inner = scratch_new_operand(scratch, pairs, experts->inner_width);
    batch.outputs = scratch_buffer(scratch, pairs, experts->width);
    return batch;
}

void expert_batch_sort(ExpertBatch *batch, const uint16_t *routes, const float *weights, uint32_t tokens,
                       CacheShape shape) {
    uint32_t pairs = tokens * shape.top_k;
    memset(batch->starts, 0, (shape.experts + 1) * sizeof *batch->starts);
    for (uint32_t pair = 0; pair < pairs; pair++)
        batch->starts[routes[pair]]++;
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        batch->starts[expert + 1] += batch->starts[expert];
    /* Each entry is now its expert's end; filling backwards turns it into the start. */
    for (uint32_t pair = pairs; pair-- > 0;) {
        batch->starts[routes[pair]]--;
        uint32_t row = batch->starts[routes[pair]];
        batch->pair_rows[pair] = row;
        batch->tokens[row] = pair / shape.top_k;
        batch->weights[row] = weights[pair];
    }
}

ExpertWorker expert_worker(const Experts *experts, const Pass *pass, const Operand *input,
                           const ExpertBatch *batch) {
    ExpertWorker worker = {.experts = experts,
                           .batch = batch,
                           .device = pass->device,
                           .input = *input,
                           .inner = batch->inner,
                           .outputs = batch->outputs};
    memcpy(worker.biases, experts->biases, sizeof worker.biases);
    return worker;
}

ExpertWorker expert_worker_on_host(const Experts *experts, const Pass *pass, const ExpertBatch *batch) {
    ExpertWorker worker = {.experts = experts, .batch = batch, .device = pass->resources.cpu};
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; m++)
        worker.biases[m] = network_host_vector(pass->resources.network, &experts->biases[m]);
    return worker;
}

static Buffer bias_of(const ExpertWorker *worker, ExpertMatrix matrix, uint32_t expert) {
    return buffer_rows(worker->biases[matrix], expert, 1);
}

static void multiply_transposed(Device *device, ProductList list) {
    for (size_t i = 0; i < list.count; i++)
        device->ops->multiply_transposed(device, list.input->values, &list.products[i]);
}

void expert_worker_run(const ExpertWorker *worker, const Arrival *arrivals, uint32_t count) {
    const ExpertBatch *batch = worker->batch;
    Matrix matrices[MOST_LAUNCHED][EXPERT_MATRICES];
    Product ups[MOST_LAUNCHED];
    Product downs[MOST_LAUNCHED];
    size_t up_count = 0;
    size_t down_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t expert = arrivals[i].expert;
        uint32_t row = batch->starts[expert];
        experts_matrices_at(worker->experts, arrivals[i].extents, matrices[i]);
        if (arrivals[i].first)
            ups[up_count++] = (Product){.weights = &matrices[i][EXPERT_UP],
                                        .gate = expert_gate(matrices[i]),
                                        .bias = bias_of(worker, EXPERT_UP, expert),
                                        .gate_bias = bias_of(worker, EXPERT_GATE, expert),
                                        .activation = worker->experts->activation,
                                        .input_rows = batch->tokens + row,
                                        .out = expert_batch_rows(batch, worker->inner.values, expert)};
        if (arrivals[i].whole)
            downs[down_count++] = (Product){.weights = &matrices[i][EXPERT_DOWN],
                                            .bias = bias_of(worker, EXPERT_DOWN, expert),
                                            .factors = batch->weights + row,
                                            .first_row = row,
                                            .out = expert_batch_rows(batch, worker->outputs, expert)};
    }
    ProductList first = {.input = &worker->input, .products = ups, .count = up_count};
    ProductList second = {.input = &worker->inner, .products = downs, .count = down_count};
    if (worker->experts->storage != EXPERTS_TRANSPOSED) {
        device_multiply_twice(worker->device, first, second);
        return;
    }
    multiply_transposed(worker->device, first);
    multiply_transposed(worker->device, second);
}

Status experts_await(Pass *pass, ArrivalHandler *run, void *user) {
    ExpertCache *cache = pass->resources.cache;
    for (;;) {
        Arrival arrivals[MAX_ARRIVALS];
        uint32_t count;
        TRY(pass_check(pass));
        TRY(expert_cache_take(cache, arrivals, &count));
        pass_add_time(pass, WORK_WAITING);
        if (count == 0)
            return STATUS_OK;
        run(user, arrivals, count);
        for (uint32_t i = 0; i < count; i++)
            if (arrivals[i].whole)
                expert_cache_release(cache, arrivals[i].expert);
        pass_add_time(pass, WORK_EXPERTS);
    }
}
