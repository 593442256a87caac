/* A model as a family file has built it: the steps of a forward pass, and the weights that they need. */
#ifndef RUNTIME_FORWARD_NETWORK_H
#define RUNTIME_FORWARD_NETWORK_H

#include "formats/stored_matrix.h"
#include "kernels/self_test/checks.h"
#include "runtime/forward/layer.h"
#include "runtime/forward/quantised_router.h"

enum { MAX_LAYERS = 512, MAX_STEPS = 4 * MAX_LAYERS };
enum { NO_LAYER = -1 };

/* Converts stored weights to the form that stays in memory, such as a transpose. Both are in host memory. */
typedef void Derive(const void *context, const Matrix *stored, void *to);

/* Weights that stay in memory. Unless they are derived, a matrix stays as it is stored, and the others are
 * widened to float32. */
typedef struct Resident {
    struct Resident *next;
    /* The same weights in later runs of a looped layer, linked by `next`. They take no memory of their own.
     */
    struct Resident *aliases;
    StoredMatrix stored;
    /* Exactly one of these three is set, and loading points it at the weights. A matrix or vector must
     * already have its shape. */
    Matrix *matrix;
    Buffer *vector;
    const void **host; /* for the host to read, wherever the layer runs */
    size_t host_bytes;
    Derive *derive; /* or NULL */
    const void *context;
    int layer;     /* of the model */
    float *values; /* a vector's, which the host keeps wherever the layer runs */
} Resident;

/* A matrix product that each token goes through `uses` times, for forecasts. */
typedef struct Workload {
    struct Workload *next;
    StoredMatrix matrix;
    uint32_t uses;
    enum { WORKLOAD_DENSE, WORKLOAD_EXPERT, WORKLOAD_HEAD } kind;
} Workload;

/* A model's layers are placed one by one. What lies outside them (the embedding, the preparations and the
 * head) has the layer number NO_LAYER, and is placed as one. */
typedef struct {
    Place place;
    bool follows_previous; /* it must be on the device of the layer before it, to read an earlier one's state
                            */
    uint64_t operations;   /* a bit for each optional entry of DeviceOps that the layer needs */
    const char *failed_kernel; /* a kernel of the layer's that failed the GPU's self-test, or NULL */
} Placement;

/* A kernel that a layer of the model runs, at that layer's shape. The products of resident matrices are not
 * listed, since the list of residents gives their shapes. */
typedef struct KernelUse {
    struct KernelUse *next;
    int layer;
    KernelCheck check;
} KernelUse;

enum { OPERATION_COUNT = sizeof(DeviceOps) / sizeof(void (*)(void)) };

typedef struct Allocation Allocation;

struct Network {
    const char *family;
    uint32_t vocab_size, stream_width, layer_count, trained_context;
    uint32_t max_columns; /* of any matrix */
    KvType kv_type;

    /* Each step gets the stream as both its input and its output: the first fills it from the tokens,
     * and the last turns it into logits. */
    const Layer *steps[MAX_STEPS];
    const Layer *stateful[MAX_LAYERS];
    const Preparation *preparations[MAX_PREPARATIONS];
    uint32_t step_count, stateful_count, preparation_count;
    uint32_t draft_step_count;  /* the last so many steps are those of a draft pass, and of no other */
    bool family_has_draft_head; /* an MTP head would be run, if the model came with one */

    /* The layer of the model that each step, state and set of experts is in. */
    int16_t step_layers[MAX_STEPS], state_layers[MAX_LAYERS], expert_layers[MAX_LAYERS];
    bool experts_on_cpu;                  /* even those of layers on the GPU */
    Placement placements[MAX_LAYERS + 1]; /* by layer + 1, so that NO_LAYER comes first */
    const char *operation_names[OPERATION_COUNT];

    CacheShape moe;
    float cache_preference; /* the strength of --prefer-cached */
    LayerExperts experts[MAX_LAYERS];

    Resident *residents;
    QuantisedRouter *quantised_routers;
    bool keeps_quantised_routers; /* the plan has found room for them */
    Region resident_memory;
    uint64_t resident_hash; /* of their stored bytes, wherever they are placed */
    Workload *workloads;
    KernelUse *kernel_uses;
    uint64_t attention_width; /* multiply-adds for each pair of a query and a key, over all layers */
    /* For attention with a window or a selector: the same width, and the multiply-adds of a query that sees
     * as many keys as it can. */
    uint64_t bounded_width, bounded_work;
    Allocation *allocations;
};

/* Returns zeroed memory that lasts as long as the network, or NULL. */
void *network_allocate(Network *network, size_t bytes);
void network_destroy(Network *network);

/* Notes that a layer of the model cannot run on a device whose table lacks this entry. */
#define NETWORK_NEEDS(network, layer, operation)                                                             \
    network_note_need((network), (layer), offsetof(DeviceOps, operation) / sizeof(void (*)(void)), #operation)
void network_note_need(Network *network, int layer, size_t operation, const char *name);

static inline Place network_place(const Network *network, int layer) {
    return network->placements[layer + 1].place;
}

static inline Place network_state_place(const Network *network, uint32_t state_index) {
    return network_place(network, network->state_layers[state_index]);
}

static inline bool network_forgets(const Network *network) {
    for (uint32_t i = 0; i < network->stateful_count; i++)
        if (network->stateful[i]->forgets)
            return true;
    return false;
}

/* These return the bytes of resident weights that lie in RAM, that lie in VRAM, and that RAM needs for a
 * while to bring those to VRAM. */
size_t network_resident_bytes(const Network *network);
size_t network_vram_bytes(const Network *network);
size_t network_staging_bytes(const Network *network);
/* Reads the resident weights that RAM holds. */
Status network_load(Network *network, ReadQueue *queue, const Observer *observer);
/* Reads those of the layers on the GPU into `vram`, which has network_vram_bytes. Call it after network_load.
 */
Status network_load_vram(Network *network, ReadQueue *queue, Gpu *gpu, DeviceMemory *vram,
                         const Observer *observer);
/* Returns the host's copy of a resident vector. A vector that has no memory is returned as it is. */
Buffer network_host_vector(const Network *network, const Buffer *vector);

#endif
