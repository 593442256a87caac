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

/* `tokens` is always the length of the sequence, which the session keeps. */
typedef struct {
    /* The state itself, which starts zeroed, for a sequence of at most `context` tokens. */
    size_t (*bytes)(const Layer *layer, uint32_t context);
    /* The pages that it takes from the arena. */
    size_t (*page_bytes)(const Layer *layer, const Device *device);
    uint32_t (*page_count)(const Layer *layer, uint32_t tokens);
    /* Takes the pages for this many tokens. False if there are none left. */
    bool (*reserve)(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens);

    size_t (*saved_bytes)(const Layer *layer, uint32_t tokens);
    void (*save)(const Layer *layer, const void *state, Device *device, uint32_t tokens, void *to);
    void (*restore)(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from);
    /* Whether a sequence can go on from an earlier length. */
    bool (*can_truncate)(const Layer *layer, const void *state, uint32_t tokens);
    /* Gives back the pages beyond this many tokens. NULL for a state that may be using any of its pages. */
    void (*shrink)(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens);
} StateKind;

/* A layer's own struct starts with this. */
struct Layer {
    /* Reads `in` and writes `out`, each with a row for every token. */
    Status (*forward)(const Layer *layer, Pass *pass, Buffer in, Buffer out);
    const StateKind *state; /* NULL if it has none */
    uint32_t state_index;
    /* In a batch, a layer with a state runs once for each sequence and sees only that one, unless it batches:
     * then it takes all of pass->sequences at once. */
    bool batches;
    bool forgets; /* its state cannot always be truncated, so checkpoints hold it */
};

/* Runs a layer, and takes back the scratch that it used. */
Status layer_run(const Layer *layer, Pass *pass, Buffer in, Buffer out);

#endif
