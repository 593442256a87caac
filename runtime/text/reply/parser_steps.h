/* What the parts of the reply parser share. parser.c reads reasoning and text, parser_calls.c tool calls, and
 * parser_headers.c the headers of messages. Each step function reads from the start of `pending`. A step that
 * must wait for more text changes neither `pending` nor `place`, which is how the caller knows to stop. */
#ifndef RUNTIME_TEXT_REPLY_PARSER_STEPS_H
#define RUNTIME_TEXT_REPLY_PARSER_STEPS_H

#include "runtime/text/reply/parser.h"

static inline Span parser_pending(const ReplyParser *parser) {
    return bytes_span(&parser->pending);
}

static inline Span parser_marker(const ReplyParser *parser, Mark mark) {
    return span_trim(dialect_mark(parser->options.dialects->each, mark));
}

/* How much of a marker is there: none, a beginning that more text may complete, or all of it. */
typedef enum { SEEN_NOT, SEEN_START, SEEN_WHOLE } Seen;

/* Returns whether the text, after any blanks, starts with the marker or still may. */
Seen parser_look(const ReplyParser *parser, Span text, Span marker);
/* Returns the offset at which the marker is, or may be beginning, or else the length of the text. */
size_t parser_find(const ReplyParser *parser, Span text, Span marker);
/* Drops `consumed` bytes of `pending`, and enters another part of the reply. */
void parser_move_to(ReplyParser *parser, ReplyPlace place, size_t consumed);
/* Turns the first `length` bytes of `pending` into a reasoning or text event. */
Status parser_emit(ReplyParser *parser, size_t length, bool spell_control);

/* Returns the first offset at which a call may be beginning, or else the length of the text. */
size_t parser_find_call(const ReplyParser *parser, Span text);
/* Reads the calls that begin at offset `start` of `pending`, after blanks. It consumes nothing unless they
 * are whole. */
Status parser_step_calls(ReplyParser *parser, size_t start, Section *section);
/* Drops a closing marker that follows a call and was not part of its section. Returns true if it dropped one,
 * or must wait for more text to decide. */
bool parser_drop_stray_closer(ReplyParser *parser);
/* Checks the calls against their tools' schemas, and turns them into events. */
Status parser_make_calls(ReplyParser *parser, const json_t *calls);
Status parser_check_calls(const ReplyParser *parser, const json_t *calls);
/* Records that an unfinished call begins at offset `start` of `pending`. */
void parser_set_open_call(ReplyParser *parser, size_t start);

Status parser_step_header(ReplyParser *parser);
Status parser_step_arguments(ReplyParser *parser);

#endif
