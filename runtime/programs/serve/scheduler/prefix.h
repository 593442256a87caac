/* Reuses computed prefixes: chooses the conversation that takes a prompt, the state that it starts from, and
 * what must be saved first. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_PREFIX_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_PREFIX_H

#include "runtime/programs/serve/scheduler/engine.h"

/* Fewer tokens than this are computed again, and never saved or restored. */
enum { LEAST_GAIN = 16 };

/* Returns whether the tokens that were compared are a later turn of the matched conversation. */
bool prefix_continues(const PrefixMatch *match);
/* Returns the store's key for the conversation's first `length` tokens. */
uint64_t prefix_key(const Conversation *conversation, size_t length);

/* Returns the idle conversation that shares most with the prompt, or else the one that was used longest ago.
 * At least one must be idle. */
Conversation *prefix_choose_conversation(Engine *engine, const int32_t *tokens, size_t count);
/* Gives the conversation these tokens, and its session as many of them as can be had without computing. The
 * last is always left to compute, for its logits. Logs how many are reused. */
void prefix_attach(Conversation *conversation, const int32_t *tokens, size_t count);
/* Returns the length at which the next pass over the conversation's prompt should end. */
size_t prefix_next_stop(const Conversation *conversation, bool alone);
/* Schedules a checkpoint after that pass, if the model needs them and one is due. */
void prefix_passed(Conversation *conversation);

/* Schedules the saves that the job needs before it starts in `target`: that of the conversation it would
 * overwrite, and that of another conversation's prefix which it can reuse. Returns whether one is still
 * pending. */
bool prefix_must_wait(Conversation *target, const Job *job);

#endif
