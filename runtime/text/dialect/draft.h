/* A Draft is the text of a prompt while it is put together. It records which bytes are foreign, that is, came
 * from the request, and it can write tool calls in any dialect. */
#ifndef RUNTIME_TEXT_DIALECT_DRAFT_H
#define RUNTIME_TEXT_DIALECT_DRAFT_H

#include "runtime/text/dialect/dialect.h"

/* The id of a conversation's call, from its number. Mistral's templates insist on nine letters and digits. */
#define CALL_ID_FORMAT "call%05zu"

/* After a failure, additions do nothing, so `status` is checked once at the end. */
typedef struct {
    Bytes text;
    Bytes foreign; /* [text.length] nonzero where a byte is the request's, and may form no control token */
    Status status;
} Draft;

void draft_release(Draft *draft);
void draft_add_own(Draft *draft, Span text);
void draft_add_foreign(Draft *draft, Span text);
void draft_add_json(Draft *draft, const json_t *value);
/* Appends a value in the style ARGUMENTS_BARE_KEYS. */
void draft_add_bare_value(Draft *draft, const Dialect *dialect, const json_t *value);
/* Appends the bytes from `start` up to `end` of a rendered template, and keeps their foreign flags. */
void draft_add_rendered(Draft *draft, const JinjaOutput *output, size_t start, size_t end);
void draft_truncate(Draft *draft, size_t length);
/* Returns the marker's offset if the draft ends with it, apart from blanks, and it did not come from the
 * request. Otherwise returns SIZE_MAX. */
size_t draft_find_ending(const Draft *draft, Span marker);

/* Appends a list of {"name", "arguments"} as tool calls, without the LEAD mark. `first_number` is the number
 * of earlier calls in the conversation. */
void draft_add_calls(Draft *draft, const Dialect *dialect, const json_t *calls, size_t first_number);

#endif
