/* Never computing a prefix twice: which seat takes a prompt, what it starts from, and what is saved first. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_PREFIX_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_PREFIX_H

#include "runtime/programs/serve/scheduler/engine.h"

/* Fewer tokens are not worth a file. */
enum { LEAST_GAIN = 16 };

/* Whether the tokens that were compared are a later turn of the matched conversation. */
bool prefix_continues(const PrefixMatch *match);
/* The store's key for the seat's first tokens. */
uint64_t prefix_key(const Conversation *conversation, size_t length);

/* At least one seat must be idle. */
Conversation *prefix_choose_conversation(Engine *engine, const int32_t *tokens, size_t count);
/* Gives the seat these tokens, and its session as many of them as can be had without computing, short of the
 * last. Logs how many that is. */
void prefix_attach(Conversation *conversation, const int32_t *tokens, size_t count);
/* Where the seat's next pass over its prompt should end. */
size_t prefix_next_stop(const Conversation *conversation);
/* After that pass. Takes a checkpoint if the model needs them and one is due. */
void prefix_passed(Conversation *conversation);

/* Saves the seat's conversation and frees its share of the context. */
void prefix_evict(Conversation *conversation);
/* Evicts the idle seat that was used longest ago. Returns false if none holds anything. */
bool prefix_evict_idle(Engine *engine);
/* Whether starting this prompt, which needs `room` tokens of the context, would save an idle conversation all
 * at once. If so, its saving in steps has been asked for. Some seat must be idle. */
bool prefix_must_wait(Engine *engine, const int32_t *tokens, size_t count, size_t room);

#endif
