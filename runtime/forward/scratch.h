/* The memory that a pass computes in. Each device has one block, which layers take from as from a stack.
 *
 * The planner sizes the blocks with the same calls, on a Scratch that has no memory: every layer has a
 * `measure` function that takes what its `forward` will. */
#ifndef RUNTIME_FORWARD_SCRATCH_H
#define RUNTIME_FORWARD_SCRATCH_H

#include "kernels/device.h"

typedef enum { ON_CPU, ON_GPU, PLACE_COUNT } Place;

typedef struct {
    size_t bytes[PLACE_COUNT];
} ScratchSize;

typedef struct {
    Device *devices[PLACE_COUNT]; /* the GPU is NULL if there is none */
    Place place;                  /* of the running layer, whose buffers lie there */
    bool split;                   /* some layers run on each device */
    bool keeps_inputs;            /* recurrent layers keep theirs, so that the pass can be rolled back */

    uint8_t *memory[PLACE_COUNT]; /* NULL while the planner measures */
    ScratchSize size;
    ScratchSize stack, peak; /* taken from the start of each block now, and at most */
    ScratchSize lasting;     /* taken from its end, until the pass is over */
} Scratch;

/* What these return lasts until the calling layer returns. The first two give host memory. */
void *scratch_host_memory(Scratch *scratch, size_t bytes);
/* Returns memory that is aligned for direct reads. */
uint8_t *scratch_read_room(Scratch *scratch, size_t bytes);
Buffer scratch_buffer(Scratch *scratch, size_t rows, size_t columns);
/* Adds the workspace that `values` needs as the input of matrix products. The values may be written later, up
 * to the first product. */
Operand scratch_operand(Scratch *scratch, Buffer values);
/* Takes a new buffer, and makes it an operand. */
Operand scratch_new_operand(Scratch *scratch, size_t rows, size_t columns);

/* These two last until the pass is over. */
void *scratch_lasting_host_memory(Scratch *scratch, size_t bytes);
Buffer scratch_lasting_buffer(Scratch *scratch, size_t rows, size_t columns);

/* A buffer with a row for each token, which follows the pass from one device to the other. */
typedef struct {
    Buffer here;      /* on the running layer's device */
    Buffer elsewhere; /* on the other one, if the model is split */
} SharedRows;

SharedRows scratch_shared_rows(Scratch *scratch, size_t rows, size_t columns);

/* A layer can give back early what it took after a mark. */
static inline ScratchSize scratch_mark(const Scratch *scratch) {
    return scratch->stack;
}

static inline void scratch_release(Scratch *scratch, ScratchSize mark) {
    scratch->stack = mark;
}

/* Returns the blocks that everything taken so far would have needed. */
ScratchSize scratch_needed(const Scratch *scratch);

#endif
