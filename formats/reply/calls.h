/* Reads the tool calls in a reply. */
#ifndef FORMATS_REPLY_CALLS_H
#define FORMATS_REPLY_CALLS_H

#include "formats/reply/dialect.h"

/* Whether more of a reply may come, and if not, why. */
typedef enum { ENDING_NONE, ENDING_TURN, ENDING_CUT } Ending;
typedef enum { CALLS_WHOLE, CALLS_UNFINISHED, CALLS_MALFORMED } CallsState;

typedef struct {
    const Dialect *dialect; /* spelled */
    const json_t *tools;    /* [{"function": {"name", "parameters"}}] */
    Ending ending;
} CallsContext;

/* Reads the section that `text` starts with, just after its opener. If it is whole, sets *length, and
 * *calls to a list of {"name", "arguments"} that the caller releases. Until then nothing is allocated. */
CallsState calls_read(const CallsContext *context, Span text, size_t *length, json_t **calls);
/* The same for a message whose header named the tool, and whose body is the arguments. NULL if malformed. */
json_t *calls_from_message(Span name, Span body);
/* The "function" of the tool with this name, or NULL. */
const json_t *tools_find(const json_t *tools, Span name);

#endif
