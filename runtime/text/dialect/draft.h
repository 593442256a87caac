/* The text of a prompt as it is put together, and the writing of a reply into it. */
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
/* As ARGUMENTS_BARE_KEYS has it. */
void draft_add_bare_value(Draft *draft, const Dialect *dialect, const json_t *value);
/* Bytes from `start` up to `end` of a rendering. */
void draft_add_rendered(Draft *draft, const JinjaOutput *output, size_t start, size_t end);
void draft_truncate(Draft *draft, size_t length);
/* Where the marker starts if the draft's own text ends with it and perhaps blanks. Else SIZE_MAX. */
size_t draft_find_ending(const Draft *draft, Span marker);

/* calls: [{"name", "arguments"}], without the LEAD. `first_number` counts the conversation's earlier calls.
 */
void draft_add_calls(Draft *draft, const Dialect *dialect, const json_t *calls, size_t first_number);

#endif
