/* A state of fixed size that a layer carries from token to token: pages of rows x columns floats.
 *
 * There are two copies. A chunk reads one and writes the other, and each is marked with the length of the
 * sequence that it stands for. So a session that gives up a chunk half way finds its state as it was. */
#ifndef RUNTIME_LAYERS_RECURRENT_RECURRENT_STATE_H
#define RUNTIME_LAYERS_RECURRENT_RECURRENT_STATE_H

#include "runtime/builder/builder.h"

/* Its Layer only registers the state and is never run, so one real layer may hold several of these. */
typedef struct {
    Layer layer;
    uint32_t pages, rows, columns;
} RecurrentState;

typedef struct {
    DeviceMemory *const *before; /* NULL at the start of a sequence */
    DeviceMemory *const *after;
} RecurrentPages;

/* `recurrent` must lie in memory from builder_allocate, and no size may be 0. */
void recurrent_state_init(RecurrentState *recurrent, NetworkBuilder *builder, uint32_t pages, uint32_t rows,
                          uint32_t columns);
/* Returns the copy that holds the state before the sequence's rows, and the one that is to hold it after
 * them. The caller must fill all of `after`. */
RecurrentPages recurrent_state_advance(const RecurrentState *recurrent, const Sequence *sequence);

/* Returns the first of the pages as a buffer, which has no memory if `pages` is NULL. */
static inline Buffer recurrent_state_buffer(const RecurrentState *recurrent, DeviceMemory *const *pages) {
    return (Buffer){.memory = pages ? pages[0] : NULL,
                    .rows = recurrent->rows,
                    .columns = recurrent->columns,
                    .stride = recurrent->columns};
}

#endif
