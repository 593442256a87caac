/* Shares the one context among the conversations. Those that are not running are evicted when their room is
 * needed, the least recently used first. Their saving starts earlier, so that replies seldom wait for the
 * disk.
 */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_ROOM_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_ROOM_H

#include "runtime/programs/serve/scheduler/engine.h"

/* Returns whether a job with this many tokens may run beside those that are running. */
bool room_admits(Engine *engine, size_t tokens, const Job *job);
/* Schedules saves of the conversations that would be evicted if the job ran in `target`. Returns whether any
 * is still pending. */
bool room_must_wait(const Conversation *target, size_t tokens, const Job *job);
/* Parks a job and schedules saves if the running replies are about to fill the context. Call it between
 * passes. */
void room_look_ahead(Engine *engine);

/* Evicts conversations until the context has room for this many more tokens, or only running ones are left.
 */
void room_make(Engine *engine, size_t tokens);
/* Frees a part of a context that is full, and returns whether it could. */
bool room_free_some(Engine *engine);

#endif
