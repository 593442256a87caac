/* Turns a reply, as it is generated, into text, reasoning and tool calls. The result does not depend on how
 * the reply is divided into pieces. */
#ifndef FORMATS_REPLY_PARSER_H
#define FORMATS_REPLY_PARSER_H

#include "formats/reply/calls.h"
#include "formats/reply/events.h"

/* What these point to must outlive the parser. */
typedef struct {
    const Dialect *dialect; /* spelled; NULL for plain text */
    const json_t *tools;    /* NULL if calls are to stay text */
    const json_t *stops;
    Opening opening;
    bool one_call; /* the first call ends the turn */
} ParserOptions;

typedef enum {
    PLACE_START, /* where thinking may open */
    PLACE_THINKING,
    PLACE_ANSWER, /* where the answer is about to begin */
    PLACE_TEXT,
    PLACE_HEADER,   /* of a message */
    PLACE_ARGUMENTS /* the body of a message to a tool */
} Place;

/* All but `events` is private. */
typedef struct {
    ParserOptions options;
    Events events;
    Place place;
    Ending ending;
    Bytes pending, plain, recipient;
    bool fresh;      /* nothing has been said in this place, so line breaks are layout */
    bool after_call; /* likewise for all blanks */
    bool garbled;    /* a call was malformed, and the control tokens in it are part of the text */
    bool thought, in_answer_tags, answered;
    json_t *drafts;    /* calls in the middle of thinking, which count only if nothing else is said */
    json_t *recovered; /* calls that ended the thinking, which are not made twice */
} Parser;

/* Release it on failure too. */
Status parser_start(Parser *parser, const ParserOptions *options);
void parser_release(Parser *parser);
/* `text` is whole characters, or with `control`, the spelling of a control token. */
Status parser_push(Parser *parser, Span text, bool control);
Status parser_finish(Parser *parser, Ending ending);

#endif
