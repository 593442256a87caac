/* Tracks the Markdown of a reply as it streams, so that a marker shown inside code is not acted on. */
#ifndef RUNTIME_TEXT_REPLY_MARKDOWN_H
#define RUNTIME_TEXT_REPLY_MARKDOWN_H

#include "io/base/bytes.h"

/* A zeroed value is the state at the start of a text. */
typedef struct {
    /* The fence that earlier lines have left open, with a length of 0 for none. */
    char fence;
    size_t fence_length;
    /* The current line: the run of backticks or tildes that it starts with, and what follows that. */
    char run;
    size_t run_length;
    bool run_ended, has_words, has_backtick;
    char last;       /* the last byte of the text */
    bool opens_span; /* the last backtick opens a code span */
} Markdown;

void markdown_add(Markdown *markdown, Span text);
/* Returns whether text that came after these blanks would be inside a fence, or would begin a code span. */
bool markdown_shows_code(Markdown markdown, Span blanks);

#endif
