/* Messages as clients send them, brought into one shape. */
#ifndef RUNTIME_TEXT_CHAT_MESSAGES_H
#define RUNTIME_TEXT_CHAT_MESSAGES_H

#include "runtime/text/chat/request.h"

/* The result, which the caller releases, holds
 *   {"role": "system" or "user", "content": TEXT, "name"?}
 *   {"role": "assistant", "content": TEXT, "reasoning": TEXT, "tokens"?,
 *    "calls": [{"name", "arguments": OBJECT, "id"?, "result"?: {"content": TEXT, "name"?}}]}
 * Opening system messages become one, and a user's message comes before the first reply. */
Status messages_normalise(const json_t *given, json_t **messages);

/* Sets a member to the parts joined. */
Status member_set_joined(json_t *object, const char *name, const Span *parts, size_t count);
/* Adds to a member, after a blank line if it has text already. */
Status member_add_paragraph(json_t *object, const char *name, Span text);
/* Appends {"role", "content"}. */
Status messages_add(json_t *messages, const char *role, Span content);
/* Appends a user's message that carries a tool's result, for a template that has no role for one. */
Status messages_add_result_as_user(json_t *messages, Span result);

static inline json_t *list_last(const json_t *list) {
    return json_array_get(list, json_array_size(list) - 1);
}

#endif
