/* A model as a family file has built it: the steps of a forward pass, and the weights that they need. */
#ifndef RUNTIME_NETWORK_H
#define RUNTIME_NETWORK_H

#include "formats/stored_matrix.h"
#include "runtime/layers/layer.h"

enum { MAX_LAYERS = 512, MAX_STEPS = 4 * MAX_LAYERS, MAX_PREPARATIONS = 8 };

/* Weights that stay in memory: a matrix as it is stored, or a vector widened to float32. */
typedef struct Resident {
    struct Resident *next;
    StoredMatrix stored;
    Matrix *matrix; /* one of these two is filled in when they are loaded */
    Buffer *vector;
} Resident;

/* Work that several layers share. It runs before them, and its scratch lasts the whole pass. */
typedef struct {
    void (*run)(void *shared, Pass *pass);
    void *shared;
} Preparation;

/* A matrix product that each token goes through `uses` times, for forecasts. */
typedef struct Workload {
    struct Workload *next;
    StoredMatrix matrix;
    uint32_t uses;
    enum { WORKLOAD_DENSE, WORKLOAD_EXPERT, WORKLOAD_HEAD } kind;
} Workload;

typedef struct Allocation Allocation;

typedef struct {
    const char *family;
    uint32_t vocab_size, stream_width, layer_count, trained_context;
    uint32_t max_columns; /* of any matrix */

    /* Each step gets the stream as both its input and its output: the first fills it from the tokens,
     * and the last turns it into logits. */
    const Layer *steps[MAX_STEPS];
    const Layer *stateful[MAX_LAYERS];
    Preparation preparations[MAX_PREPARATIONS];
    uint32_t step_count, stateful_count, preparation_count;

    CacheShape moe;
    LayerExperts experts[MAX_LAYERS];

    Resident *residents;
    Region resident_memory;
    Workload *workloads;
    uint64_t attention_width; /* multiply-adds for each pair of a query and a key, over all layers */
    Allocation *allocations;
} Network;

/* Zeroed memory that lasts as long as the network. NULL on failure. */
void *network_allocate(Network *network, size_t bytes);
void network_destroy(Network *network);

size_t network_resident_bytes(const Network *network);
/* Reads the resident weights. */
Status network_load(Network *network, ReadQueue *queue, const Observer *observer);

size_t network_scratch_bytes(const Network *network, Device *device, uint32_t tokens);
/* The pass comes with its tokens, its session's states and its scratch. */
Status network_forward(const Network *network, Pass *pass);

#endif
