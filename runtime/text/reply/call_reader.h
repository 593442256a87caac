/* The inside of calls.h, shared by its parts: sections and heads (calls.c), marks (call_reader.c) and
 * arguments (call_arguments.c). */
#ifndef RUNTIME_TEXT_REPLY_CALL_READER_H
#define RUNTIME_TEXT_REPLY_CALL_READER_H

#include "runtime/text/reply/calls.h"

enum { MAX_CALL_NAME = 256 };

/* A section is read twice: first for its extent, and once that is known, to build its values. In the first
 * pass `building` is false and every json_t is NULL. */
typedef struct {
    const CallsContext *context;
    Span rest;
    bool starved; /* something might have matched, had there been more text */
    bool building;
} CallReader;

/* What the placeholders of a mark matched. */
typedef struct {
    Span name;
    enum { STRING_UNSTATED, STRING_YES, STRING_NO } string;
} Captures;

static inline Span reader_mark(const CallReader *reader, Mark which) {
    return dialect_mark(reader->context->dialect, which);
}

/* These skip blanks, and consume nothing on failure. Blanks inside a mark do not count either. */
bool reader_take_text(CallReader *reader, Span text);
bool reader_take_mark(CallReader *reader, Mark which, Captures *captures);
/* Likewise, but false for a mark that the dialect lacks. */
bool reader_take(CallReader *reader, Mark which);
bool reader_sees(CallReader *reader, Mark which);
bool reader_sees_text(CallReader *reader, Span text);
/* Up to any of the bytes in `stops`, or `next`. */
bool reader_take_word(CallReader *reader, const char *stops, char next, Span *word);

/* The caller releases what these three give, on failure too. */
bool read_json_object(CallReader *reader, json_t **object);
bool read_bare_value(CallReader *reader, int depth, json_t **value);
bool read_tagged_arguments(CallReader *reader, const json_t *tool, json_t **arguments);

/* Text with its control tokens spelled out. */
json_t *string_of_reply(Span text);
/* JSON, or one of Python's words, which some templates teach. NULL if it is neither. */
json_t *value_of_reply(Span text);

#endif
