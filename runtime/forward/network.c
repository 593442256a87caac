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
    while (network->allocations) {
        Allocation *allocation = network->allocations;
        network->allocations = allocation->next;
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
