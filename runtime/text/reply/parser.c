/* The reply parser's main loop, and its steps for reasoning and text. */
#include "runtime/text/reply/parser.h"

#include <assert.h>
#include <stdlib.h>

#include "formats/json.h"
#include "io/base/basics.h"
#include "runtime/text/reply/parser_steps.h"
#include "runtime/text/schema/check.h"

static bool has_headers(const ReplyParser *parser) {
    return parser->options.dialects && parser_marker(parser, MARK_MESSAGE_BODY).length > 0;
}

Status parser_start(ReplyParser *parser, const ParserOptions *options) {
    static const ReplyPlace places[] = {[OPENING_FREE] = PLACE_START,
                                        [OPENING_THINKING] = PLACE_THINKING,
                                        [OPENING_ANSWER] = PLACE_ANSWER,
                                        [OPENING_TEXT] = PLACE_TEXT,
                                        [OPENING_MIDWAY] = PLACE_TEXT};
    *parser = (ReplyParser){.options = *options,
                            .place = places[options->opening],
                            .fresh = options->opening != OPENING_MIDWAY,
                            .drafts = json_array(),
                            .recovered = json_array()};
    if (has_headers(parser) && parser->place == PLACE_START)
        parser->place = PLACE_HEADER;
    TRY(events_start(&parser->events, options->stops));
    TRY(bytes_reserve(&parser->pending, REPLY_BUFFER_BYTES));
    TRY(bytes_reserve(&parser->plain, REPLY_BUFFER_BYTES));
    TRY(bytes_reserve(&parser->answer, options->schema ? REPLY_BUFFER_BYTES : 0));
    return parser->drafts && parser->recovered ? STATUS_OK : FAIL_NO_MEMORY();
}

void parser_release(ReplyParser *parser) {
    events_release(&parser->events);
    free(parser->pending.data);
    free(parser->plain.data);
    free(parser->recipient.data);
    free(parser->answer.data);
    json_decref(parser->drafts);
    json_decref(parser->recovered);
}

void parser_move_to(ReplyParser *parser, ReplyPlace place, size_t consumed) {
    bytes_drop_start(&parser->pending, consumed);
    parser->place = place;
    parser->fresh = true;
    parser->thought |= place == PLACE_THINKING;
    parser->markdown = (Markdown){0};
}

Status parser_emit(ReplyParser *parser, size_t length, bool spell_control) {
    parser->plain.length = 0;
    TRY(append_plain(&parser->plain, span_slice(parser_pending(parser), 0, length),
                     spell_control || parser->garbled));
    bytes_drop_start(&parser->pending, length);
    Span text = bytes_span(&parser->plain);
    bool thinking = parser->place == PLACE_THINKING;
    if (parser->after_call)
        text = span_trim_start(text);
    while (parser->fresh && text.length && (text.data[0] == '\n' || text.data[0] == '\r'))
        text = span_from(text, 1);
    if (!text.length)
        return STATUS_OK;
    parser->fresh = parser->after_call = false;
    markdown_add(&parser->markdown, text);
    if (thinking)
        return events_add(&parser->events, EVENT_REASONING, text, NULL);
    parser->has_text |= span_trim(text).length > 0;
    if (parser->options.schema)
        TRY(bytes_append(&parser->answer, text));
    return events_add(&parser->events, EVENT_TEXT, text, NULL);
}

Seen parser_look(const ReplyParser *parser, Span text, Span marker) {
    text = span_trim_start(text);
    if (marker.length && span_starts(text, marker))
        return SEEN_WHOLE;
    return marker.length && parser->ending == ENDING_NONE && span_starts(marker, text) ? SEEN_START
                                                                                       : SEEN_NOT;
}

size_t parser_find(const ReplyParser *parser, Span text, Span marker) {
    return parser->ending == ENDING_NONE ? span_find_start(text, marker) : span_find(text, marker);
}

static size_t leading_blanks(const ReplyParser *parser) {
    return parser->pending.length - span_trim_start(parser_pending(parser)).length;
}

static Seen look_at_start(const ReplyParser *parser, Mark mark) {
    return parser_look(parser, parser_pending(parser), parser_marker(parser, mark));
}

static void move_past(ReplyParser *parser, Mark mark, ReplyPlace place) {
    parser_move_to(parser, place, leading_blanks(parser) + parser_marker(parser, mark).length);
}

static Status step_start(ReplyParser *parser) {
    bool may_open = parser->options.may_think || !parser->options.verbatim;
    Seen seen = may_open ? look_at_start(parser, MARK_THINK_OPEN) : SEEN_NOT;
    Seen closed = SEEN_NOT;
    if (parser->options.dialects->each->always_closes_thinking)
        closed = look_at_start(parser, MARK_THINK_CLOSE);
    if (seen == SEEN_WHOLE)
        move_past(parser, MARK_THINK_OPEN, PLACE_THINKING);
    else if (closed == SEEN_WHOLE)
        move_past(parser, MARK_THINK_CLOSE, PLACE_ANSWER);
    else if (seen == SEEN_NOT && closed == SEEN_NOT)
        parser_move_to(parser, PLACE_ANSWER, 0);
    return STATUS_OK;
}

static bool may_think_again(const ReplyParser *parser) {
    return parser->options.may_think && !parser->options.verbatim && !has_headers(parser);
}

/* Handles a model that opens thinking although it was turned off, or closes it a second time. Returns whether
 * such a marker is there or may be beginning. */
static bool step_late_thinking(ReplyParser *parser) {
    Seen open = look_at_start(parser, MARK_THINK_OPEN);
    Seen close = look_at_start(parser, MARK_THINK_CLOSE);
    if (open == SEEN_WHOLE)
        move_past(parser, MARK_THINK_OPEN, PLACE_THINKING);
    else if (close == SEEN_WHOLE)
        move_past(parser, MARK_THINK_CLOSE, PLACE_ANSWER);
    parser->thought |= close == SEEN_WHOLE;
    return open != SEEN_NOT || close != SEEN_NOT;
}

/* Decides how the answer begins: with more thinking, an opening marker, a call or plain text. */
static Status step_answer(ReplyParser *parser) {
    assert(parser->options.dialects); /* Plain text never comes to this place. */
    const Dialect *dialect = parser->options.dialects->each;
    if (may_think_again(parser) && step_late_thinking(parser))
        return STATUS_OK;
    Span text_open = dialect_mark(dialect, MARK_TEXT_OPEN);
    bool tagged = parser->thought && !parser->options.verbatim && dialect_has(dialect, MARK_ANSWER_OPEN);
    Span tag = tagged ? parser_marker(parser, MARK_ANSWER_OPEN) : text_open;
    Seen seen = span_trim(tag).length > 0 ? parser_look(parser, parser_pending(parser), tag) : SEEN_NOT;
    if (seen == SEEN_START)
        return STATUS_OK;
    Section section = {.state = CALLS_MALFORMED};
    if (parser->options.tools && seen == SEEN_NOT &&
        !(parser->options.verbatim && dialect_has(dialect, MARK_OPENER)))
        TRY(parser_step_calls(parser, 0, &section));
    if (section.state == CALLS_UNFINISHED)
        return STATUS_OK;
    parser->in_answer_tags = seen == SEEN_WHOLE && tagged;
    parser_move_to(parser, PLACE_TEXT, seen == SEEN_WHOLE ? leading_blanks(parser) + tag.length : 0);
    parser->fresh = parser->thought || parser->options.opening != OPENING_FREE || text_open.length > 0;
    return STATUS_OK;
}

/* Returns the marker that ends the current part of the reply. It is empty if there is none. */
static Span closer(const ReplyParser *parser) {
    if (parser->place == PLACE_THINKING)
        return dialect_think_end(parser->options.dialects->each);
    if (dialect_has(parser->options.dialects->each, MARK_TEXT_CLOSE))
        return parser_marker(parser, MARK_TEXT_CLOSE);
    return parser_marker(parser, parser->in_answer_tags ? MARK_ANSWER_CLOSE : MARK_MESSAGE_END);
}

static void close_place(ReplyParser *parser, size_t consumed) {
    bool thinking = parser->place == PLACE_THINKING;
    parser->in_answer_tags = parser->garbled = parser->header_failed = false;
    parser->after_call &= !thinking;
    if (has_headers(parser))
        parser_move_to(parser, PLACE_HEADER, consumed);
    else
        parser_move_to(parser, thinking ? PLACE_ANSWER : PLACE_TEXT, consumed);
}

/* What may interrupt reasoning or text. */
typedef enum {
    FOUND_CLOSER,
    FOUND_REPLY_CLOSE,
    FOUND_TEXT_OPEN,
    FOUND_HEADER,
    FOUND_CHANNEL,
    FOUND_THINK_OPEN,
    FOUND_THINK_CLOSE,
    FOUND_CALL
} Found;

/* "<think>" is also a word that a text may mention, so it counts only at the start of a line or after a
 * sentence. */
static bool is_mention(const ReplyParser *parser, Span marker, size_t at) {
    if (memchr(marker.data, '|', marker.length) || marker.data[0] == CONTROL_OPEN)
        return false;
    char before = at > 0 ? parser->pending.data[at - 1] : parser->markdown.last;
    return !strchr("\n.!?", before);
}

/* Handles thinking that opens in the middle of the text. A plain "<think>" counts only if it is closed later,
 * so the parser waits until that is known. */
static Status step_thought_in_text(ReplyParser *parser, size_t start, Span open) {
    Span rest = span_from(parser_pending(parser), start);
    bool closed = span_find(rest, parser_marker(parser, MARK_THINK_CLOSE)) < rest.length;
    if (closed || !span_equal(open, span_of("<think>")))
        parser_move_to(parser, PLACE_THINKING, start + open.length);
    else if (parser->ending != ENDING_NONE)
        return parser_emit(parser, start + open.length, true);
    return STATUS_OK;
}

/* Acts on the marker or the possible call at offset `start` of `pending`. Only blanks come before it. */
static Status step_marker(ReplyParser *parser, Found found, Span marker, size_t start) {
    if (found <= FOUND_CHANNEL) {
        bool begins_header = found == FOUND_HEADER || found == FOUND_CHANNEL;
        close_place(parser, begins_header ? start : start + marker.length);
        return STATUS_OK;
    }
    bool shown = markdown_shows_code(parser->markdown, span_slice(parser_pending(parser), 0, start));
    Section section = {.state = CALLS_MALFORMED};
    if (found == FOUND_CALL && !shown)
        TRY(parser_step_calls(parser, start, &section));
    if (section.state != CALLS_MALFORMED)
        return STATUS_OK;
    if (found != FOUND_CALL && !shown && !is_mention(parser, marker, start)) {
        if (found == FOUND_THINK_OPEN)
            return step_thought_in_text(parser, start, marker);
        bytes_drop_start(&parser->pending, start + marker.length);
        return STATUS_OK;
    }
    /* It is ordinary text after all. One character or control token is emitted, so that the search moves on.
     */
    Span rest = span_from(parser_pending(parser), start);
    int32_t character;
    bool is_control = rest.data[0] == CONTROL_OPEN;
    size_t length =
        is_control ? span_find(rest, (Span){&(char){CONTROL_CLOSE}, 1}) + 1 : utf8_first(rest, &character);
    parser->garbled |= shown || section.certain || is_control;
    return parser_emit(parser, min_u64(start + max_u64(length, 1), parser->pending.length), true);
}

/* Emits reasoning or text up to the next marker. Blanks before a marker are only layout, so they are held
 * back until it is known whether one follows. */
static Status step_body(ReplyParser *parser) {
    assert(parser->options.dialects); /* For plain text, advance runs no steps. */
    if (parser->after_call && parser_drop_stray_closer(parser))
        return STATUS_OK;
    Span text = parser_pending(parser);
    Span none = span_of("");
    bool thinking = parser->place == PLACE_THINKING;
    bool thinks_again = !thinking && may_think_again(parser);
    /* A model that wraps its text may open it without having closed its thinking. */
    bool wraps_text = dialect_has(parser->options.dialects->each, MARK_TEXT_CLOSE);
    Span markers[FOUND_CALL + 1] = {
        [FOUND_CLOSER] = closer(parser),
        [FOUND_REPLY_CLOSE] = parser_marker(parser, MARK_REPLY_CLOSE),
        [FOUND_TEXT_OPEN] = wraps_text ? parser_marker(parser, MARK_TEXT_OPEN) : none,
        [FOUND_HEADER] = parser_marker(parser, MARK_MESSAGE_START),
        [FOUND_CHANNEL] = parser_marker(parser, MARK_CHANNEL),
        [FOUND_THINK_OPEN] = thinks_again ? parser_marker(parser, MARK_THINK_OPEN) : none,
        [FOUND_THINK_CLOSE] = thinks_again ? parser_marker(parser, MARK_THINK_CLOSE) : none,
        [FOUND_CALL] = none};
    /* Where a header has just been given up on, the markers that begin one must be passed. */
    if (parser->header_failed)
        markers[FOUND_HEADER] = markers[FOUND_CHANNEL] = none;
    bool calls = parser->options.tools && !(parser->options.verbatim && parser->has_text && !thinking);
    size_t at = calls ? parser_find_call(parser, text) : text.length;
    Found found = FOUND_CALL;
    for (Found kind = 0; kind < FOUND_CALL; kind++) {
        size_t where = parser_find(parser, text, markers[kind]);
        bool is_whole = markers[kind].length > 0 && span_starts(span_from(text, where), markers[kind]);
        if (where < at || (where == at && is_whole)) {
            at = where;
            found = kind;
        }
    }
    bool may_follow =
        parser->ending == ENDING_NONE && (calls || thinks_again || markers[FOUND_CLOSER].length > 0);
    bool blanks_wait = at < text.length || thinking || may_follow;
    size_t plain = blanks_wait ? span_trim_end(span_slice(text, 0, at)).length : at;
    if (plain > 0 || at == text.length)
        return parser_emit(parser, plain, false);
    /* A call's first bytes may also be those of another marker. */
    for (Found kind = 0; kind < FOUND_CALL; kind++)
        if (parser_look(parser, text, markers[kind]) == SEEN_START)
            return STATUS_OK;
    return step_marker(parser, found, markers[found], at);
}

/* Runs steps until `pending` is empty, or a step must wait for more text. */
static Status advance(ReplyParser *parser) {
    static Status (*const steps[])(ReplyParser *) = {
        [PLACE_START] = step_start,          [PLACE_THINKING] = step_body,
        [PLACE_ANSWER] = step_answer,        [PLACE_TEXT] = step_body,
        [PLACE_HEADER] = parser_step_header, [PLACE_ARGUMENTS] = parser_step_arguments};
    if (!parser->options.dialects)
        return parser_emit(parser, parser->pending.length, false);
    parser->open_call = (OpenCall){0};
    while (parser->pending.length && !parser->events.closed) {
        size_t length = parser->pending.length;
        ReplyPlace place = parser->place;
        TRY(steps[place](parser));
        if (parser->pending.length == length && parser->place == place)
            break;
    }
    if (parser->place == PLACE_ARGUMENTS)
        parser->open_call = (OpenCall){.start = parser->addressed_call, .text = span_of("")};
    return STATUS_OK;
}

/* Closes the event queue if `status` is a failure, so that no event follows an error. */
static Status close_on_failure(ReplyParser *parser, Status status) {
    parser->events.closed |= status != STATUS_OK;
    return status;
}

Status parser_push(ReplyParser *parser, Span text, bool control) {
    if (parser->events.closed)
        return STATUS_OK;
    size_t before = parser->pending.length;
    TRY(control ? append_control_token(&parser->pending, text) : bytes_append(&parser->pending, text));
    parser->pushed += parser->pending.length - before;
    return close_on_failure(parser, advance(parser));
}

static Status check_answer(const ReplyParser *parser) {
    if (parser->options.needs_call)
        return FAIL(STATUS_INVALID,
                    "the model ended its turn without the call that \"tool_choice\" requires");
    if (!parser->options.schema)
        return STATUS_OK;
    json_t *value = json_parse_exactly(parser->answer.data, parser->answer.length);
    Status status =
        value ? schema_check(parser->options.schema, value, "the model's answer")
              : FAIL(STATUS_INVALID, "the model's answer is not the JSON that \"response_format\" requires");
    json_decref(value);
    return status;
}

static Status finish(ReplyParser *parser) {
    TRY(advance(parser));
    if (parser->ending != ENDING_TURN)
        return events_flush(&parser->events);
    if (!parser->has_text && !parser->has_called && parser_check_calls(parser, parser->drafts) == STATUS_OK)
        TRY(parser_make_calls(parser, parser->drafts));
    if (!parser->has_called && !parser->events.closed)
        TRY(check_answer(parser));
    return events_add(&parser->events, EVENT_END, span_of(""), NULL);
}

Status parser_finish(ReplyParser *parser, Ending ending) {
    parser->ending = ending;
    return close_on_failure(parser, finish(parser));
}
