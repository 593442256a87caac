/* Reads the tool calls in a reply. A marker that the model left out is tolerated wherever the text still has
 * only one reading. Only a call to one of the request's tools counts. */
#ifndef RUNTIME_TEXT_REPLY_CALLS_H
#define RUNTIME_TEXT_REPLY_CALLS_H

#include "runtime/text/dialect/dialect.h"

/* Whether more of a reply may come, and if not, why. */
typedef enum { ENDING_NONE, ENDING_TURN, ENDING_CUT } Ending;
/* The states are ordered: of several dialects' readings, the parser prefers the highest. */
typedef enum { CALLS_MALFORMED, CALLS_UNFINISHED, CALLS_WHOLE } CallsState;

typedef struct {
    const Dialect *dialect; /* from a SpelledDialect */
    const json_t *tools;    /* [{"function": {"name", "parameters"}}] */
    Ending ending;
    bool starts_answer; /* the model has said nothing before this text */
} CallsContext;

/* The result of reading a section, which is one or more calls between an opener and its closing marker. */
typedef struct {
    CallsState state;
    bool opened;  /* it begins with an opener */
    bool certain; /* the model means to make a call, however it goes on */
    /* These are set only for CALLS_WHOLE: the section's bytes, and a list of {"name", "arguments"} that the
     * caller releases. */
    size_t length;
    json_t *calls;
} Section;

/* Reads the section that `text` may start with, from its opener or from its first call. */
Section calls_read(const CallsContext *context, Span text);
/* Returns a list of one call, for a message whose header named the tool and whose body is the arguments.
 * Returns NULL if the message is not a call. */
json_t *calls_from_message(const json_t *tools, Span name, Span body);
/* Returns the fixed text with which a call begins. It is empty if a call begins with the tool's name. */
Span calls_head_start(const Dialect *dialect);
/* Returns the "function" object of the tool with this name, or NULL. */
const json_t *tools_find(const json_t *tools, Span name);

/* Returns whether a mark has a tag or a special token, which ordinary text would not. */
bool mark_is_markup(Span mark);

#endif
