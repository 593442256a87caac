#include "runtime/network.h"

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

Status network_forward(const Network *network, Pass *pass) {
    size_t route_count = (size_t)pass->token_count * network->moe.layers * network->moe.top_k;
    pass->routes = pass_host_memory(pass, route_count * sizeof *pass->routes);
    pass->stream = pass_buffer(pass, pass->token_count, network->stream_width);
    for (uint32_t i = 0; i < network->preparation_count; i++)
        network->preparations[i].run(network->preparations[i].shared, pass);
    for (uint32_t i = 0; i < network->step_count; i++) {
        TRY(observer_check(pass->observer));
        TRY(layer_run(network->steps[i], pass, pass->stream, pass->stream));
        if (pass->step_done)
            pass->step_done(pass->user, i + 1, network->step_count);
    }
    return pass->device->ops->wait(pass->device);
}

size_t network_scratch_bytes(const Network *network, Device *device, uint32_t tokens) {
    Pass pass = {.device = device, .token_count = tokens};
    network_forward(network, &pass);
    return pass.scratch_peak;
}
