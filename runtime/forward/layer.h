/* What every kind of layer offers. A layer holds weights and settings, belongs to the model, and
 * reaches activations only through its pass's device. What it remembers of a sequence is its state,
 * which belongs to a session. */
#ifndef RUNTIME_FORWARD_LAYER_H
#define RUNTIME_FORWARD_LAYER_H

#include "runtime/forward/pass.h"

typedef struct Layer Layer;

/* Where a state gets the memory that grows with its sequence. */
typedef struct {
    Device *device;
    Arena *arena;
    PageSupply pages;
} StateMemory;

/* The operations on one kind of layer state. `tokens` is always the length of the sequence, which the session
 * keeps. */
typedef struct {
    /* Returns the size of the state's struct, which starts zeroed, for a sequence of at most `context`
     * tokens. */
    size_t (*bytes)(const Layer *layer, uint32_t context);
    /* These give the size and the number of the pages that it takes from the arena. */
    size_t (*page_bytes)(const Layer *layer, const Device *device);
    uint32_t (*page_count)(const Layer *layer, uint32_t tokens);
    /* Takes the pages for this many tokens. Returns false if the arena has none left. */
    bool (*reserve)(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens);

    size_t (*saved_bytes)(const Layer *layer, uint32_t tokens);
    void (*save)(const Layer *layer, const void *state, Device *device, uint32_t tokens, void *to);
    void (*restore)(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from);
    /* Returns whether a sequence can go on from an earlier length. NULL if it always can, because later
     * tokens simply overwrite what is there. */
    bool (*can_truncate)(const Layer *layer, const void *state, uint32_t tokens);
    /* Gives back the pages beyond this many tokens. NULL for a state that may be using any of its pages. */
    void (*shrink)(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens);
} StateKind;

/* A layer's own struct starts with this. */
struct Layer {
    /* Reads `in` and writes `out`. Each has a row for every token of the pass, unless the layer has no state
     * and is given only some. */
    Status (*forward)(const Layer *layer, Pass *pass, Buffer in, Buffer out);
    /* Takes the scratch that `forward` will for an input of this shape, and computes nothing. More rows must
     * never take less. NULL for a layer that takes none. */
    void (*measure)(const Layer *layer, Scratch *scratch, Buffer in);
    const StateKind *state; /* NULL if it has none */
    uint32_t state_index;
    bool forgets; /* its state cannot always be truncated, so checkpoints hold it */
};

/* Runs a layer, and takes back the scratch that it used. */
static inline Status layer_run(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    ScratchSize mark = scratch_mark(&pass->scratch);
    Status status = layer->forward(layer, pass, in, out);
    scratch_release(&pass->scratch, mark);
    return status;
}

static inline void layer_measure(const Layer *layer, Scratch *scratch, Buffer in) {
    ScratchSize mark = scratch_mark(scratch);
    if (layer->measure)
        layer->measure(layer, scratch, in);
    scratch_release(scratch, mark);
}

/* Work that several layers share, such as computing RoPE's angles. It runs before them, and leaves its
 * results in pass->prepared[index]. Its scratch lasts the whole pass. Its owner's struct starts with this. */
typedef struct Preparation Preparation;
struct Preparation {
    void (*begin)(const Preparation *preparation, Pass *pass);
    void (*measure)(const Preparation *preparation, Scratch *scratch, uint32_t rows);
    /* Optional, for one that leaves reads in flight. It runs after the last step, or a failed one. */
    void (*end)(const Preparation *preparation, Pass *pass);
    uint32_t index;
};

#endif
