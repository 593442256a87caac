/* Remembers the exact tokens of each reply. A client sends a reply back as text, which may tokenize
 * differently, and its next prompt would then not extend the last. The tokens are notes in the store, under a
 * hash of the tools and the messages up to that reply. */
#ifndef RUNTIME_PROGRAMS_SERVE_PREFIX_CACHE_HISTORY_H
#define RUNTIME_PROGRAMS_SERVE_PREFIX_CACHE_HISTORY_H

#include "runtime/programs/serve/api/reply.h"
#include "runtime/programs/serve/prefix_cache/store.h"

/* Gives the assistant's messages their "tokens", where they are known. Returns the hash of the conversation.
 * `seed` stands for whatever else shapes prompts. */
uint64_t history_recall(Store *store, uint64_t seed, Request *request);
/* Removes the "tokens" that bring back reasoning which the client dropped. Returns whether there were any. */
bool history_forget_reasoning(Request *request);
/* Returns whether a reply to the request would be a message of its own, and so worth remembering. */
bool history_gets_new_message(const Request *request);
void history_remember(Store *store, uint64_t conversation, const Reply *reply, const int32_t *tokens,
                      size_t count);

#endif
