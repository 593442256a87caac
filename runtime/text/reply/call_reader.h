/* What the parts of the tool call reader share. calls.c reads sections and the heads of calls, call_reader.c
 * matches marks, and call_arguments.c and call_elements.c read arguments. */
#ifndef RUNTIME_TEXT_REPLY_CALL_READER_H
#define RUNTIME_TEXT_REPLY_CALL_READER_H

#include "runtime/text/reply/calls.h"
#include "runtime/text/schema/fit.h"

enum { MAX_CALL_NAME = 256 };

/* A section is read twice: first for its extent, and once that is known, to build its values. In the first
 * pass `building` is false and every json_t is NULL. */
typedef struct {
    const CallsContext *context;
    Span rest;
    bool needs_more_text; /* something might have matched, had there been more text */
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

/* These two consume a text or a mark and return true, or consume nothing and return false. They skip blanks,
 * also those inside a mark. */
bool reader_take_text(CallReader *reader, Span text);
bool reader_take_mark(CallReader *reader, Mark which, Captures *captures);
/* Consumes a mark as reader_take_mark does, but returns false for a mark that the dialect lacks. */
bool reader_take(CallReader *reader, Mark which);
/* These two return whether a mark or a text comes next, and consume nothing. */
bool reader_sees(CallReader *reader, Mark which);
bool reader_sees_text(CallReader *reader, Span text);
/* Consumes text up to `next` or any of the bytes in `stops`, and trims it. Returns false if it is empty or
 * longer than MAX_CALL_NAME. */
bool reader_take_word(CallReader *reader, const char *stops, char next, Span *word);

/* These four read arguments in each style. The caller releases the value, even if they return false. */
bool read_json_object(CallReader *reader, json_t **object);
bool read_bare_value(CallReader *reader, int depth, json_t **value);
bool read_tagged_arguments(CallReader *reader, const json_t *tool, json_t **arguments);
bool read_element_arguments(CallReader *reader, const json_t *tool, json_t **arguments);

/* Returns the text as a JSON string, with its control tokens spelled out. */
json_t *string_of_reply(Span text);
/* Parses JSON, or Python's True, False or None, which some templates teach. Returns NULL for anything
 * else. */
json_t *value_of_reply(Span text);
/* Returns the text of a tag as a string, or as the JSON value that it spells. Tags do not say whether 12 is a
 * number or a string, so the reading that fits the schema better wins, and JSON wins a tie. Quotes around the
 * value are kept as part of the text wherever the schema allows a string. */
json_t *value_by_schema(Span text, SchemaPlace place);

#endif
