/* Shares the one context among the conversations. Those that are not running are evicted when their room is
 * needed, the least recently used first. They are saved ahead of that, so that no reply waits for the disk.
 */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_ROOM_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_ROOM_H

#include "runtime/programs/serve/scheduler/engine.h"

/* Returns whether a job with this many tokens may run beside those that are running. */
bool room_admits(Engine *engine, size_t tokens, const Job *job);
/* Has the conversations saved that would be evicted if the job ran in `taker`. Returns false once they are.
 */
bool room_must_wait(const Conversation *taker, size_t tokens, const Job *job);
/* Prepares for a context that the running replies are about to fill. Call it between passes. */
void room_look_ahead(Engine *engine);

/* Evicts conversations until the context has room for this many more tokens, or only running ones are left.
 */
void room_make(Engine *engine, size_t tokens);
/* Frees a part of a context that is full, and returns whether it could. */
bool room_free_some(Engine *engine);

#endif
