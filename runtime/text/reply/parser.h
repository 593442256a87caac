/* Turns a reply, as it is generated, into text, reasoning and tool calls. The result does not depend on how
 * the reply is divided into pieces. */
#ifndef RUNTIME_TEXT_REPLY_PARSER_H
#define RUNTIME_TEXT_REPLY_PARSER_H

#include "runtime/text/reply/calls.h"
#include "runtime/text/reply/events.h"
#include "runtime/text/reply/markdown.h"

/* What these point to must outlive the parser. */
typedef struct {
    const SpelledDialect *dialects; /* NULL for plain text */
    const json_t *tools;            /* those that may be called; NULL if calls are to stay text */
    const json_t *stops;
    const json_t *schema; /* that the answer must fit, or NULL */
    Opening opening;
    bool may_think;
    bool verbatim;   /* the answer follows a grammar, so nothing inside it is a marker */
    bool needs_call; /* the turn must make one */
    bool one_call;   /* the first call ends the turn */
} ParserOptions;

typedef enum {
    PLACE_START, /* where thinking may open */
    PLACE_THINKING,
    PLACE_ANSWER, /* where the answer is about to begin */
    PLACE_TEXT,
    PLACE_HEADER,   /* of a message */
    PLACE_ARGUMENTS /* the body of a message to a tool */
} ReplyPlace;

/* A call that the model has certainly begun, outside its thinking, and has not finished. */
typedef struct {
    size_t start; /* one more than its place in the reply; 0 if there is none */
    Span text;    /* from its first marker on, until the parser's next call. Empty once the header is past. */
} OpenCall;

/* All but `events` and `open_call` is private. */
typedef struct {
    ParserOptions options;
    Events events;
    OpenCall open_call;
    size_t pushed;         /* bytes of the reply so far */
    size_t addressed_call; /* the `start` of the one whose header was read last */
    Markdown markdown;
    Bytes answer; /* the text, if a schema is to judge it */
    ReplyPlace place;
    Ending ending;
    Bytes pending, plain, recipient;
    bool fresh;         /* nothing has been said in this place, so line breaks are layout */
    bool after_call;    /* likewise for all blanks */
    bool garbled;       /* a call was malformed, and the control tokens in it are part of the text */
    bool header_failed; /* what began as a header was none, and is being passed on as text */
    bool thought, in_answer_tags, has_text, has_called;
    json_t *drafts;    /* calls in the middle of thinking, which count only if nothing else is said */
    json_t *recovered; /* calls that ended the thinking, which are not made twice */
} ReplyParser;

/* Release it on failure too. */
Status parser_start(ReplyParser *parser, const ParserOptions *options);
void parser_release(ReplyParser *parser);
/* `text` is whole characters, or with `control`, the spelling of a control token. Both of these fail with
 * STATUS_INVALID for a finished call or answer that breaks its schema. */
Status parser_push(ReplyParser *parser, Span text, bool control);
Status parser_finish(ReplyParser *parser, Ending ending);

#endif
