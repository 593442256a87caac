/* Takes back the last rows of a verify pass.
 *
 * Keys and values need nothing: later tokens write over them. A recurrent state has absorbed every row, but
 * it still has the copy from before the pass. So each recurrent operation records its inputs, and is replayed
 * from that copy with only the rows that are kept. */
#ifndef RUNTIME_FORWARD_ROLLBACK_H
#define RUNTIME_FORWARD_ROLLBACK_H

#include "runtime/forward/pass.h"

enum { MAX_REPLAY_INPUTS = 5 };

/* Runs the recorded operation again for one sequence, which now has fewer rows. `inputs` have all the pass's
 * rows. */
typedef void ReplayFunction(const void *owner, Pass *pass, const Sequence *sequence, const Buffer *inputs);

/* Copies an operation's inputs if the pass may be rolled back. An input with no columns stays absent. */
void rollback_record(Pass *pass, ReplayFunction *replay, const void *owner, const Buffer *inputs,
                     size_t count);
/* Takes the scratch that rollback_record will, for inputs of these shapes. */
void rollback_measure(Scratch *scratch, const Buffer *inputs, size_t count);
/* Brings each sequence's states back to its `kept_rows`. */
void rollback_run(Pass *pass);

#endif
