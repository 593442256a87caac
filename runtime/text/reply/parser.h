/* Turns a reply, as it is generated, into text, reasoning and tool calls. The result does not depend on how
 * the reply is divided into pieces. */
#ifndef RUNTIME_TEXT_REPLY_PARSER_H
#define RUNTIME_TEXT_REPLY_PARSER_H

#include "runtime/text/reply/calls.h"
#include "runtime/text/reply/events.h"
#include "runtime/text/reply/markdown.h"

/* Whatever the options point to must outlive the parser. */
typedef struct {
    const SpelledDialect *dialects; /* NULL for plain text */
    const json_t *tools;            /* the tools that may be called; NULL leaves calls as text */
    const json_t *stops;
    const json_t *schema; /* the schema that the answer must fit, or NULL */
    Opening opening;
    bool may_think;
    bool verbatim;   /* the answer follows a grammar, so nothing inside it is a marker */
    bool needs_call; /* the turn must make a tool call */
    bool one_call;   /* the first call ends the turn */
} ParserOptions;

/* The part of the reply that the parser is in. */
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
    size_t start; /* its offset in the reply plus one; 0 if there is none */
    Span text;    /* from its first marker on, until the parser's next call. Empty once the header is past. */
} OpenCall;

/* Callers may read `events` and `open_call`. The other members are private. */
typedef struct {
    ParserOptions options;
    Events events;
    OpenCall open_call;
    size_t pushed;         /* bytes of the reply so far */
    size_t addressed_call; /* OpenCall.start of the call whose header was read last */
    Markdown markdown;
    Bytes answer; /* the text, if a schema is to judge it */
    ReplyPlace place;
    Ending ending;
    Bytes pending;      /* input that is not parsed yet */
    Bytes plain;        /* scratch space for the text of one event */
    Bytes recipient;    /* the tool that the last header named */
    bool fresh;         /* this place has had no text yet, so line breaks are dropped */
    bool after_call;    /* no text has followed the last call, so blanks are dropped */
    bool garbled;       /* a call was malformed, and the control tokens in it are part of the text */
    bool header_failed; /* what began as a header was none, and is being passed on as text */
    bool thought, in_answer_tags, has_text, has_called;
    json_t *drafts;    /* calls in the middle of thinking, which count only if nothing else is said */
    json_t *recovered; /* calls that ended the thinking, which are not made twice */
} ReplyParser;

/* The caller must release the parser even if this fails. */
Status parser_start(ReplyParser *parser, const ParserOptions *options);
void parser_release(ReplyParser *parser);
/* `text` is whole characters, or with `control`, the spelling of a control token. Both of these fail with
 * STATUS_INVALID for a finished call or answer that breaks its schema. */
Status parser_push(ReplyParser *parser, Span text, bool control);
Status parser_finish(ReplyParser *parser, Ending ending);

#endif
