#include "formats/reply/parser.h"

#include <stdlib.h>

#include "io/basics.h"

enum { MAX_HEADER = 512 };

/* Each step reads from the start of `pending`. One that must wait for more text changes neither that nor
 * the place. */

Status parser_start(Parser *parser, const ParserOptions *options) {
    static const Place places[] = {[OPENING_FREE] = PLACE_START,
                                   [OPENING_THINKING] = PLACE_THINKING,
                                   [OPENING_ANSWER] = PLACE_ANSWER,
                                   [OPENING_MIDWAY] = PLACE_TEXT};
    *parser = (Parser){.options = *options,
                       .place = places[options->opening],
                       .fresh = options->opening != OPENING_MIDWAY,
                       .drafts = json_array(),
                       .recovered = json_array()};
    if (options->dialect && dialect_has(options->dialect, MARK_MESSAGE_BODY) && parser->place == PLACE_START)
        parser->place = PLACE_HEADER;
    TRY(events_start(&parser->events, options->stops));
    TRY(bytes_reserve(&parser->pending, 8 * KIB));
    TRY(bytes_reserve(&parser->plain, 8 * KIB));
    return parser->drafts && parser->recovered ? STATUS_OK : FAIL_NO_MEMORY();
}

void parser_release(Parser *parser) {
    events_release(&parser->events);
    free(parser->pending.data);
    free(parser->plain.data);
    free(parser->recipient.data);
    json_decref(parser->drafts);
    json_decref(parser->recovered);
}

static Span pending(const Parser *parser) {
    return bytes_span(&parser->pending);
}

static Span marker(const Parser *parser, Mark mark) {
    return span_trim(dialect_mark(parser->options.dialect, mark));
}

static void move_to(Parser *parser, Place place, size_t consumed) {
    bytes_drop_start(&parser->pending, consumed);
    parser->place = place;
    parser->fresh = true;
    parser->thought |= place == PLACE_THINKING;
}

/* Passes on the first `length` bytes, as reasoning or as text. */
static Status say(Parser *parser, size_t length, bool spell_control) {
    parser->plain.length = 0;
    TRY(append_plain(&parser->plain, span_slice(pending(parser), 0, length),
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
    parser->answered |= !thinking && span_trim(text).length;
    return events_add(&parser->events, thinking ? EVENT_REASONING : EVENT_TEXT, text, NULL);
}

static bool was_recovered(const Parser *parser, const json_t *call) {
    for (size_t i = 0; i < json_array_size(parser->recovered); i++)
        if (json_equal(json_array_get(parser->recovered, i), call))
            return true;
    return false;
}

static Status make_calls(Parser *parser, const json_t *calls) {
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        char *arguments;
        if (was_recovered(parser, call))
            continue;
        TRY(jinja_to_json(json_object_get(call, "arguments"), &arguments));
        Status status = events_add(&parser->events, EVENT_CALL, span_of(arguments),
                                   json_string_value(json_object_get(call, "name")));
        free(arguments);
        TRY(status);
        if (parser->options.one_call)
            TRY(events_add(&parser->events, EVENT_END, span_of(""), NULL));
    }
    parser->answered = parser->after_call = true;
    return STATUS_OK;
}

typedef enum { SEEN_NOT, SEEN_START, SEEN_WHOLE } Seen;

/* Whether the text, after any blanks, starts with the marker or still may. */
static Seen look(const Parser *parser, Span text, Span wanted) {
    text = span_trim_start(text);
    if (wanted.length && span_starts(text, wanted))
        return SEEN_WHOLE;
    return wanted.length && parser->ending == ENDING_NONE && span_starts(wanted, text) ? SEEN_START
                                                                                       : SEEN_NOT;
}

static size_t leading_blanks(const Parser *parser) {
    return parser->pending.length - span_trim_start(pending(parser)).length;
}

/* A call after which the thinking goes on was only a draft. */
static Status settle_calls_in_thinking(Parser *parser, json_t *calls, size_t length) {
    Span rest = span_from(pending(parser), length);
    Seen next = (Seen)max_u64(look(parser, rest, dialect_think_end(parser->options.dialect)),
                              look(parser, rest, marker(parser, MARK_OPENER)));
    if (next == SEEN_START)
        return STATUS_OK;
    if (next == SEEN_NOT && span_trim(rest).length)
        return json_array_extend(parser->drafts, calls) == 0 ? say(parser, length, true) : FAIL_NO_MEMORY();
    bytes_drop_start(&parser->pending, length);
    TRY(make_calls(parser, calls));
    return json_array_extend(parser->recovered, calls) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
}

/* The opener ends at `start`. */
static Status step_calls(Parser *parser, size_t start, bool *malformed) {
    CallsContext context = {parser->options.dialect, parser->options.tools, parser->ending};
    size_t length;
    json_t *calls;
    CallsState state = calls_read(&context, span_from(pending(parser), start), &length, &calls);
    *malformed = state == CALLS_MALFORMED;
    if (state != CALLS_WHOLE)
        return STATUS_OK;
    Status status;
    if (parser->place == PLACE_THINKING) {
        status = settle_calls_in_thinking(parser, calls, start + length);
    } else {
        bytes_drop_start(&parser->pending, start + length);
        status = make_calls(parser, calls);
    }
    json_decref(calls);
    return status;
}

static Status step_start(Parser *parser) {
    Span open = marker(parser, MARK_THINK_OPEN);
    Seen seen = look(parser, pending(parser), open);
    if (seen == SEEN_WHOLE)
        move_to(parser, PLACE_THINKING, leading_blanks(parser) + open.length);
    else if (seen == SEEN_NOT)
        move_to(parser, PLACE_ANSWER, 0);
    return STATUS_OK;
}

static Status step_answer(Parser *parser) {
    Span tag = parser->thought ? marker(parser, MARK_ANSWER_OPEN) : span_of("");
    Seen seen = look(parser, pending(parser), tag);
    bool is_text = true;
    if (seen == SEEN_START)
        return STATUS_OK;
    if (parser->options.tools && !marker(parser, MARK_OPENER).length)
        TRY(step_calls(parser, 0, &is_text));
    parser->in_answer_tags = seen == SEEN_WHOLE;
    if (!is_text)
        return STATUS_OK;
    move_to(parser, PLACE_TEXT, seen == SEEN_WHOLE ? leading_blanks(parser) + tag.length : 0);
    parser->fresh = parser->thought || parser->options.opening != OPENING_FREE ||
                    dialect_has(parser->options.dialect, MARK_TEXT_OPEN);
    return STATUS_OK;
}

/* What ends the present place, if anything does. */
static Span closer(const Parser *parser) {
    if (parser->place == PLACE_THINKING)
        return dialect_think_end(parser->options.dialect);
    return marker(parser, parser->in_answer_tags ? MARK_ANSWER_CLOSE : MARK_MESSAGE_END);
}

static void close_place(Parser *parser, size_t consumed) {
    bool headed = marker(parser, MARK_MESSAGE_BODY).length > 0, thinking = parser->place == PLACE_THINKING;
    parser->in_answer_tags = parser->garbled = false;
    parser->after_call &= !thinking;
    move_to(parser, headed ? PLACE_HEADER : thinking ? PLACE_ANSWER : PLACE_TEXT, consumed);
}

/* Reasoning or text, up to the next marker. Blanks before a marker are layout, so they wait with it. */
static Status step_body(Parser *parser) {
    Span text = pending(parser), none = span_of(""), found = none;
    bool calls = parser->options.tools, more = parser->ending == ENDING_NONE;
    Span markers[] = {closer(parser), calls ? marker(parser, MARK_OPENER) : none,
                      calls ? marker(parser, MARK_OTHER_OPENER) : none};
    size_t at = text.length;
    for (size_t i = 0; i < COUNT_OF(markers); i++) {
        size_t where = more ? span_find_start(text, markers[i]) : span_find(text, markers[i]);
        if (where < at ||
            (where == at && span_starts(span_from(text, at), markers[i]) && markers[i].length)) {
            at = where;
            found = markers[i];
        }
    }
    bool whole = found.length && at + found.length <= text.length;
    bool blanks_wait = whole || parser->place == PLACE_THINKING || (more && (calls || markers[0].length));
    size_t plain = blanks_wait ? span_trim_end(span_slice(text, 0, at)).length : at;
    if (plain || !whole)
        return say(parser, plain, false);
    if (span_equal(found, markers[0])) {
        close_place(parser, at + found.length);
        return STATUS_OK;
    }
    bool malformed;
    TRY(step_calls(parser, at + found.length, &malformed));
    parser->garbled |= malformed;
    return malformed ? say(parser, at + found.length, true) : STATUS_OK;
}

/* The word after `label` in a header. */
static Span header_field(Span header, Span label) {
    Span rest = span_from(header, min_u64(span_find(header, label) + label.length, header.length));
    size_t length = 0;
    while (length < rest.length && !strchr(" \n<\xFF", rest.data[length]))
        length++;
    return span_slice(rest, 0, length);
}

static Status enter_message(Parser *parser, Span header, size_t consumed) {
    Span to = header_field(header, span_of("to=")), functions = span_of("functions.");
    Span channel = header_field(header, marker(parser, MARK_CHANNEL));
    Place place = span_equal(to, span_of("self")) || span_equal(channel, span_of("analysis")) ? PLACE_THINKING
                                                                                              : PLACE_TEXT;
    if (to.length && parser->options.tools && !marker(parser, MARK_OPENER).length) {
        place = PLACE_ARGUMENTS;
        parser->recipient.length = 0;
        TRY(bytes_append(&parser->recipient,
                         span_from(to, span_starts(to, functions) ? functions.length : 0)));
    }
    move_to(parser, place, consumed);
    return STATUS_OK;
}

static Status step_header(Parser *parser) {
    Span text = pending(parser), body = marker(parser, MARK_MESSAGE_BODY);
    Span beginnings[] = {marker(parser, MARK_MESSAGE_START), marker(parser, MARK_CHANNEL), span_of("to="),
                         body};
    Seen seen = SEEN_NOT;
    for (size_t i = 0; i < COUNT_OF(beginnings); i++)
        seen = (Seen)max_u64(seen, look(parser, text, beginnings[i]));
    size_t at = span_find(text, body);
    if (seen == SEEN_WHOLE && at < text.length && at + body.length <= MAX_HEADER)
        return enter_message(parser, span_slice(text, 0, at), at + body.length);
    if (seen == SEEN_NOT || text.length > MAX_HEADER || parser->ending == ENDING_TURN)
        move_to(parser, PLACE_TEXT, 0);
    return STATUS_OK;
}

static Status step_arguments(Parser *parser) {
    Span text = pending(parser);
    size_t length = span_find(text, marker(parser, MARK_MESSAGE_END));
    if (length == text.length && parser->ending == ENDING_NONE)
        return STATUS_OK;
    json_t *calls = calls_from_message(bytes_span(&parser->recipient), span_slice(text, 0, length));
    move_to(parser, PLACE_TEXT, calls ? length : 0);
    Status status = calls ? make_calls(parser, calls) : STATUS_OK;
    json_decref(calls);
    return status;
}

static Status advance(Parser *parser) {
    static Status (*const steps[])(Parser *) = {
        [PLACE_START] = step_start, [PLACE_THINKING] = step_body, [PLACE_ANSWER] = step_answer,
        [PLACE_TEXT] = step_body,   [PLACE_HEADER] = step_header, [PLACE_ARGUMENTS] = step_arguments};
    if (!parser->options.dialect)
        return say(parser, parser->pending.length, false);
    while (parser->pending.length && !parser->events.closed) {
        size_t length = parser->pending.length;
        Place place = parser->place;
        TRY(steps[place](parser));
        if (parser->pending.length == length && parser->place == place)
            break;
    }
    return STATUS_OK;
}

Status parser_push(Parser *parser, Span text, bool control) {
    if (parser->events.closed)
        return STATUS_OK;
    TRY(control ? append_control_token(&parser->pending, text) : bytes_append(&parser->pending, text));
    return advance(parser);
}

Status parser_finish(Parser *parser, Ending ending) {
    parser->ending = ending;
    TRY(advance(parser));
    if (ending != ENDING_TURN)
        return events_flush(&parser->events);
    if (!parser->answered)
        TRY(make_calls(parser, parser->drafts));
    return events_add(&parser->events, EVENT_END, span_of(""), NULL);
}
