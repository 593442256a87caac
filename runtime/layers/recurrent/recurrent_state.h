/* A state of fixed size that a layer carries from token to token: pages of rows x columns floats.
 *
 * There are two copies. A chunk reads one and writes the other, and each is marked with the length of the
 * sequence that it stands for. So a session that gives up a chunk half way finds its state as it was. */
#ifndef RUNTIME_LAYERS_RECURRENT_RECURRENT_STATE_H
#define RUNTIME_LAYERS_RECURRENT_RECURRENT_STATE_H

#include "runtime/builder/builder.h"

/* It is never run, so a layer may hold several. */
typedef struct {
    Layer layer;
    uint32_t pages, rows, columns;
} RecurrentState;

typedef struct {
    DeviceMemory *const *before; /* NULL at the start of a sequence */
    DeviceMemory *const *after;
} RecurrentPages;

/* `carried` lies in memory from builder_allocate. No size is 0. */
void recurrent_state_init(RecurrentState *recurrent, NetworkBuilder *builder, uint32_t pages, uint32_t rows,
                          uint32_t columns);
/* The caller must fill all of `after`. */
RecurrentPages recurrent_state_advance(const RecurrentState *recurrent, const Sequence *sequence);

/* The first of the pages; with none, it has no memory. */
static inline Buffer recurrent_state_buffer(const RecurrentState *recurrent, DeviceMemory *const *pages) {
    return (Buffer){pages ? pages[0] : NULL, recurrent->rows, recurrent->columns, recurrent->columns};
}

#endif
