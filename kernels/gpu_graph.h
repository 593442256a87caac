/* Decodes one token without the host between its layers.
 *
 * The host records all the token's operations, and launches them. The GPU looks each layer's experts up in a
 * slot table of its own, runs the hits, and posts its choice to a mailbox in pinned RAM. It waits for the
 * host only in a layer with a miss. Meanwhile the host serves the layers in order:
 *
 *     begin
 *         the device's operations, with start_experts and then sum_experts in each MoE layer
 *     if (launch)
 *         for each MoE layer: await_layer; and if it has misses, run them and answer
 *     end
 *
 * Use it only if fast_paths[FAST_SLOT_TABLE] is on. With FAST_GRAPHS the recording runs as CUDA graphs of a
 * few layers each, which are kept, so that the next token pays only for the launches whose arguments differ.
 * Otherwise it runs as plain launches.
 *
 * From `begin` to `end`, no slot that a table names may be written. Nor should the compute queue be marked or
 * waited for until the last layer is answered: the GPU may be waiting for the host. Such a mistake, or a host
 * that takes more than a second over a layer, costs the token and never hangs. */
#ifndef KERNELS_GPU_GRAPH_H
#define KERNELS_GPU_GRAPH_H

#include "kernels/gpu.h"

/* A token that exceeds one of these cannot be recorded. */
enum {
    GRAPH_MOST_LAYERS = 256,         /* calls of start_experts */
    GRAPH_MOST_RANKING_VALUES = 256, /* in all the rows of one layer's ranking */
    GRAPH_MOST_WIDTH = 16384,        /* of an expert's input, inner row and output */
};

/* A slot table is an array in VRAM with an address for each expert: its slot, or NULL if it has none. This
 * sets `count` entries from `first` on, in the order of the compute queue. Set all of them before the first
 * use, and none during a token. */
static inline void slot_table_set(Gpu *gpu, DeviceMemory *table, size_t first, const void *const *slots,
                                  uint32_t count) {
    uint32_t words = count * (sizeof *slots / sizeof(float));
    Buffer entries = {(DeviceMemory *)((char *)table + first * sizeof *slots), 1, words, words};
    gpu->device.ops->upload(&gpu->device, entries, (const float *)slots);
}

/* One layer's experts for one token. */
typedef struct {
    /* The first row is what `route` left for this layer. Any others, such as the look-ahead's, are only
     * posted. */
    Buffer ranking;
    uint32_t top_k, experts;
    const DeviceMemory *table; /* this layer's part of a slot table */
    /* An expert's matrices, as they would lie in a slot that started at `slot`. That is any address in VRAM
     * with a slot's alignment and room, and nothing is read there. `gate` may be NULL. */
    const Matrix *up, *gate, *down;
    const void *slot;
    Buffer up_biases, gate_biases, down_biases; /* optional; a row for each expert */
    Activation activation;
    Operand input;  /* one row */
    Operand inner;  /* scratch of top_k rows */
    Buffer outputs; /* likewise; row i receives the weighted output of the expert of rank i, if it is a hit */
} SlotExperts;

/* What the GPU has posted for one layer. */
typedef struct {
    const float *ranking; /* its rows without gaps; valid until the next `begin` */
    uint32_t missed;      /* bit i is set if the expert of rank i has no slot */
    const float *input;   /* NULL without a miss; valid until the layer is answered */
} LayerPost;

struct GraphOps {
    /* Returns the RAM that `reserve` takes. The driver's copy of the graphs comes on top. */
    size_t (*reserved_bytes)(uint32_t most_launches);
    /* Makes room to record this many launches, and drops any earlier graphs. 0 frees the room. A layer with
     * attention and experts takes about a dozen. */
    Status (*reserve)(Gpu *gpu, uint32_t most_launches);

    /* Waits for the compute queue. From now on operations are recorded, and do not run. Uploads of up to 1
     * MiB in all can be recorded; a download, a wait, or a copy or a mark on the compute queue cannot. */
    void (*begin)(Gpu *gpu);
    /* Posts the layer, and runs its hits. If the ranking starts with NaN or names no expert, nothing runs,
     * nothing counts as missed, and the sum is NaN. */
    void (*start_experts)(Gpu *gpu, const SlotExperts *experts);
    /* Writes the sum of the hits' outputs, in the order of their ranks, and then adds the host's answer if
     * there was a miss. Put whatever need not wait, such as a shared expert, before this. */
    void (*sum_experts)(Gpu *gpu, Buffer sum);
    /* Ends the recording and starts it. Later operations are ordinary ones that follow it. Returns false,
     * having run nothing, if something could not be recorded; a download has then given NaNs. */
    bool (*launch)(Gpu *gpu);

    /* Waits for the post of the next layer, while running the device's `poll`. Returns false if the token is
     * lost. */
    bool (*await_layer)(Gpu *gpu, LayerPost *post);
    /* Answers that layer with the weighted sum of the outputs of the experts that it missed. */
    void (*answer)(Gpu *gpu, const float *row);

    /* Must follow every `begin`, and may come at any time, as after a cancel. It releases the GPU from waits
     * that have no answer, and waits for it. The status is that of the device's `wait`. Unless `*completed`,
     * whatever the recorded operations write is undefined, and the GPU is ready to repeat them in either way.
     */
    Status (*end)(Gpu *gpu, bool *completed);
};

#endif
