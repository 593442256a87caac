/* Reads the tool calls in a reply. A marker that the model has left out is made up for, wherever that leaves
 * one reading. Only a call to one of the tools counts. */
#ifndef RUNTIME_TEXT_REPLY_CALLS_H
#define RUNTIME_TEXT_REPLY_CALLS_H

#include "runtime/text/dialect/dialect.h"

/* Whether more of a reply may come, and if not, why. */
typedef enum { ENDING_NONE, ENDING_TURN, ENDING_CUT } Ending;
/* In rising order of merit. */
typedef enum { CALLS_MALFORMED, CALLS_UNFINISHED, CALLS_WHOLE } CallsState;

typedef struct {
    const Dialect *dialect; /* spelled */
    const json_t *tools;    /* [{"function": {"name", "parameters"}}] */
    Ending ending;
    bool starts_answer; /* the model has said nothing before this text */
} CallsContext;

typedef struct {
    CallsState state;
    bool opened;  /* it begins with an opener */
    bool certain; /* the model means to make a call, however it goes on */
    /* Of a whole section. The caller releases the list of {"name", "arguments"}; until then nothing is
     * allocated. */
    size_t length;
    json_t *calls;
} Section;

/* Reads the section that `text` may start with, from its opener or from its first call. */
Section calls_read(const CallsContext *context, Span text);
/* The list for a message whose header named the tool, and whose body is the arguments. NULL if it is no call.
 */
json_t *calls_from_message(const json_t *tools, Span name, Span body);
/* How a call begins after its section's opener. Empty where it begins with the tool's name. */
Span calls_head_start(const Dialect *dialect);
/* The "function" of the tool with this name, or NULL. */
const json_t *tools_find(const json_t *tools, Span name);

/* A mark up to its first blank or placeholder. */
Span mark_literal_start(Span mark);
/* Whether a mark has a tag or a special token, which ordinary text would not. */
bool mark_is_markup(Span mark);

#endif
