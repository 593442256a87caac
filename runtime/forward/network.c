#include "runtime/forward/network.h"

#include <stdlib.h>

struct Allocation {
    Allocation *next;
    max_align_t data[];
};

void *network_allocate(Network *network, size_t bytes) {
    Allocation *allocation = calloc(1, sizeof *allocation + bytes);
    if (!allocation)
        return NULL;
    allocation->next = network->allocations;
    network->allocations = allocation;
    return allocation->data;
}

void network_destroy(Network *network) {
    if (!network)
        return;
    for (Allocation *allocation = network->allocations, *next; allocation; allocation = next) {
        next = allocation->next;
        free(allocation);
    }
    region_unmap(&network->resident_memory);
    free(network);
}

_Static_assert(OPERATION_COUNT <= 64, "a placement has a bit for each operation");

void network_note_need(Network *network, int layer, size_t operation, const char *name) {
    network->placements[layer + 1].operations |= (uint64_t)1 << operation;
    network->operation_names[operation] = name;
}

static Status run_whole(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    ScratchSize used = pass->scratch_used;
    Status status = layer->forward(layer, pass, in, out);
    pass->scratch_used = used;
    return status;
}

/* A layer may be given several rows for each token. */
static Buffer part_of(Buffer buffer, uint32_t index, uint32_t parts) {
    return buffer_rows(buffer, (size_t)index * (buffer.rows / parts), buffer.rows / parts);
}

static void set_sequences(Pass *pass, const Sequence *sequences, uint32_t count, const int32_t *tokens) {
    pass->sequences = sequences;
    pass->sequence_count = pass->token_count = count;
    pass->tokens = tokens;
}

/* Shows the layer each sequence of a batch as if it were the whole pass. */
static Status run_each_sequence(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Sequence *sequences = pass->sequences;
    const int32_t *tokens = pass->tokens;
    uint32_t count = pass->sequence_count, shared_count = pass->shared_count;
    Buffer shared[MAX_SHARED_ROWS];
    for (uint32_t s = 0; s < shared_count; s++)
        shared[s] = *pass->shared[s].rows;
    Status status = STATUS_OK;
    for (uint32_t i = 0; i < count && status == STATUS_OK; i++) {
        Sequence alone = {.rows = 1, .position = sequences[i].position, .states = sequences[i].states};
        set_sequences(pass, &alone, 1, tokens + i);
        for (uint32_t s = 0; s < shared_count; s++)
            *pass->shared[s].rows = part_of(shared[s], i, count);
        status = run_whole(layer, pass, part_of(in, i, count), part_of(out, i, count));
        set_sequences(pass, sequences, count, tokens);
    }
    for (uint32_t s = 0; s < shared_count; s++)
        *pass->shared[s].rows = shared[s];
    return status;
}

Status layer_run(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    bool each = pass_is_batch(pass) && layer->state && !layer->batches;
    return each ? run_each_sequence(layer, pass, in, out) : run_whole(layer, pass, in, out);
}

static bool is_split(const Network *network) {
    for (int layer = 0; layer < (int)network->layer_count; layer++)
        if (network_place(network, layer) != network_place(network, -1))
            return true;
    return false;
}

static Status run_steps(const Network *network, Pass *pass) {
    for (uint32_t i = 0; i < network->step_count; i++) {
        TRY(pass_check(pass));
        memory_watch_apply(pass->memory_watch);
        pass_move(pass, network_place(network, network->step_layers[i]));
        TRY(layer_run(network->steps[i], pass, pass->stream, pass->stream));
        if (pass->step_done)
            pass->step_done(pass->user, i + 1, network->step_count);
    }
    return STATUS_OK;
}

Status network_forward(const Network *network, Pass *pass) {
    size_t route_count = (size_t)pass->token_count * network->moe.layers * network->moe.top_k;
    pass->network = network;
    pass->split = pass->gpu && is_split(network);
    pass_use(pass, network_place(network, -1));
    pass->routes = pass_host_memory(pass, route_count * sizeof *pass->routes);
    pass->stream = pass_buffer(pass, pass->token_count, network->stream_width);
    pass_share_rows(pass, &pass->stream);
    for (uint32_t i = 0; i < network->preparation_count; i++)
        network->preparations[i].run(network->preparations[i].shared, pass);
    Status status = run_steps(network, pass);
    if (pass->cpu->abandoned)
        status = pass_check_abandoned(pass);
    for (uint32_t i = 0; i < network->preparation_count && !pass_is_measuring(pass); i++)
        if (network->endings[i])
            network->endings[i](network->preparations[i].shared);
    return status;
}

ScratchSize network_scratch_size(const Network *network, Device *cpu, Gpu *gpu, uint32_t tokens) {
    Pass pass = {.cpu = cpu, .gpu = gpu, .token_count = tokens};
    network_forward(network, &pass);
    return pass.scratch_peak;
}
