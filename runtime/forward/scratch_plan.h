/* How much scratch a pass needs. The slots get whatever a pass leaves of the arena, so a short pass should
 * take little: the sizes are measured once, for a range of lengths. */
#ifndef RUNTIME_FORWARD_SCRATCH_PLAN_H
#define RUNTIME_FORWARD_SCRATCH_PLAN_H

#include "runtime/forward/network.h"

/* Sixteen lengths between one power of two and the next, so that a pass gets at most 6% too much. */
enum { SCRATCH_STEPS_PER_OCTAVE = 16, MAX_SCRATCH_STEPS = 32 * SCRATCH_STEPS_PER_OCTAVE };

struct ScratchPlan {
    ScratchSize room; /* that the arenas leave for scratch */
    uint32_t step_rows[MAX_SCRATCH_STEPS];
    ScratchSize step_sizes[MAX_SCRATCH_STEPS];
    uint32_t step_count;
    ScratchSize verify_sizes[MAX_VERIFY_ROWS + 1]; /* by rows */
    uint32_t most_verify_rows;
};

/* Returns a Scratch with no memory yet, for a pass of this kind through the network as it is placed. */
Scratch scratch_for_network(const Network *network, Device *cpu, Gpu *gpu, PassKind kind);
/* Walks through the network and returns what a pass of up to so many rows takes. */
ScratchSize scratch_measure_pass(const Network *network, Device *cpu, Gpu *gpu, PassKind kind, uint32_t rows);
/* The same for a pass in pieces, which adds `rows` to a sequence of `position` tokens. */
ScratchSize scratch_measure_pieces(const Network *network, Device *cpu, Gpu *gpu, uint32_t position,
                                   uint32_t rows, uint32_t piece_rows);

/* Measures prefill passes of up to `most_rows`, and verify passes. A verify pass may have as many rows as fit
 * in the room that the arenas leave for scratch. */
void scratch_plan_make(ScratchPlan *plan, const Network *network, Device *cpu, Gpu *gpu, uint32_t most_rows,
                       ScratchSize room);
ScratchSize scratch_plan_size(const ScratchPlan *plan, PassKind kind, uint32_t rows);
bool scratch_plan_has_room(const ScratchPlan *plan, ScratchSize size);

/* Takes what lasts from the start of a pass: the routes, which are returned, and the residual stream. */
uint16_t *scratch_begin_pass(Scratch *scratch, const Network *network, uint32_t rows, SharedRows *stream);

#endif
