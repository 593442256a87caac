/* The rules by which a chat message's role is read and its content becomes one text. The server applies them
 * as it translates each API, and the library to the messages that it is given, so both make the same prompt.
 */
#ifndef IO_BASE_MESSAGE_CONTENT_H
#define IO_BASE_MESSAGE_CONTENT_H

#include "io/base/bytes.h"

typedef enum { MESSAGE_SYSTEM, MESSAGE_USER, MESSAGE_ASSISTANT, MESSAGE_TOOL } MessageRole;

/* "developer" counts as the system, and "function" as a tool. An unknown name is STATUS_INVALID. */
Status message_role_parse(Span name, MessageRole *role);

/* Joins the parts of one message. */
typedef struct ContentJoiner ContentJoiner;
struct ContentJoiner {
    MessageRole role;
    bool has_text; /* whether anything has been appended yet */
    Status (*append)(void *user, Span text);
    /* Deals with a part that holds neither text nor further parts, such as an image. */
    Status (*add_other)(ContentJoiner *joiner, const json_t *part);
    void *user;
};

/* Adds a string, one part, or a list of parts. NULL adds nothing. */
Status content_add(ContentJoiner *joiner, const json_t *content);
Status content_add_text(ContentJoiner *joiner, Span text);
/* Adds words that tell the model of a part which it cannot read. */
Status content_add_placeholder(ContentJoiner *joiner, const json_t *part);

/* Returns the JSON string that is a part's text, or NULL if it has none. */
const json_t *content_part_text(const json_t *part);

#endif
