/* A long prompt in one pass. Scratch has room for the residual stream of all its rows, but for the work of a
 * step on only some of them. So each step takes the rows a piece at a time, and finishes them all before the
 * next step begins. A layer's experts are then read once for the whole prompt. To a layer, a piece looks like
 * a pass of its own. */
#ifndef RUNTIME_FORWARD_PIECES_H
#define RUNTIME_FORWARD_PIECES_H

#include "runtime/forward/network.h"

Status pieces_run_step(Pass *pass, const Layer *step);

/* Windows and recurrent states survive one failed piece, but not several. So they are copied before the first
 * step, and put back if the pass fails. `position` is the length of the sequence before the pass. */
void *pieces_take_backup_room(Scratch *scratch, const Network *network, uint32_t position);
void pieces_back_up_states(Pass *pass);
void pieces_restore_states(Pass *pass);

#endif
