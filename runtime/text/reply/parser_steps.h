/* The inside of the parser, shared by its parts: reasoning and text (parser.c), calls (parser_calls.c) and
 * the headers of messages (parser_headers.c).
 *
 * Each step reads from the start of `pending`. One that must wait for more text changes neither that nor the
 * place. */
#ifndef RUNTIME_TEXT_REPLY_PARSER_STEPS_H
#define RUNTIME_TEXT_REPLY_PARSER_STEPS_H

#include "runtime/text/reply/parser.h"

static inline Span parser_pending(const ReplyParser *parser) {
    return bytes_span(&parser->pending);
}

static inline Span parser_marker(const ReplyParser *parser, Mark mark) {
    return span_trim(dialect_mark(parser->options.dialects->each, mark));
}

typedef enum { SEEN_NOT, SEEN_START, SEEN_WHOLE } Seen;

/* Whether the text, after any blanks, starts with the marker or still may. */
Seen parser_look(const ReplyParser *parser, Span text, Span marker);
/* Where the marker is, or may be beginning. The length of the text if it is not there. */
size_t parser_find(const ReplyParser *parser, Span text, Span marker);
void parser_move_to(ReplyParser *parser, ReplyPlace place, size_t consumed);
/* Passes on the first `length` bytes, as reasoning or as text. */
Status parser_say(ReplyParser *parser, size_t length, bool spell_control);

/* Where a call may be beginning in the text, or its length. */
size_t parser_find_call(const ReplyParser *parser, Span text);
/* Reads the calls that begin at this place of `pending`, after blanks. It changes nothing unless they are
 * whole. */
Status parser_step_calls(ReplyParser *parser, size_t start, Section *section);
/* After a call, drops a closing marker that its section did not take. Returns whether it has, or must wait
 * to. */
bool parser_drop_stray_closer(ReplyParser *parser);
/* Checks them against their tools' schemas, and makes them events. */
Status parser_make_calls(ReplyParser *parser, const json_t *calls);
Status parser_check_calls(const ReplyParser *parser, const json_t *calls);
/* Says that a call is open from this place of `pending` on. */
void parser_set_open_call(ReplyParser *parser, size_t start);

Status parser_step_header(ReplyParser *parser);
Status parser_step_arguments(ReplyParser *parser);

#endif
