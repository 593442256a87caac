/* The reply parser's steps for tool calls: finding where one may begin, reading it, and making it an
 * event. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/reply/parser_steps.h"
#include "runtime/text/schema/check.h"

static size_t find_tool_name(const ReplyParser *parser, Span text) {
    size_t earliest = text.length;
    for (size_t i = 0; i < json_array_size(parser->options.tools); i++) {
        const json_t *function = json_object_get(json_array_get(parser->options.tools, i), "function");
        earliest =
            min_u64(earliest, parser_find(parser, text, span_of_json(json_object_get(function, "name"))));
    }
    return earliest;
}

/* Returns where a call that lacks its opener may begin. Such a call is looked for only if its head or its
 * closing marker has markup that tells it from ordinary text. */
static size_t find_head(const ReplyParser *parser, const Dialect *dialect, Span text) {
    bool marked = mark_is_markup(dialect_mark(dialect, MARK_HEAD));
    if (!marked && (parser->options.verbatim || !mark_is_markup(dialect_mark(dialect, MARK_SECTION_CLOSE))))
        return text.length;
    Span start = calls_head_start(dialect);
    return start.length > 0 ? parser_find(parser, text, start) : find_tool_name(parser, text);
}

size_t parser_find_call(const ReplyParser *parser, Span text) {
    const SpelledDialect *dialects = parser->options.dialects;
    size_t earliest = text.length;
    for (const Dialect *dialect = dialects->each; dialect < dialects->each + dialects->count; dialect++) {
        earliest =
            min_u64(earliest, parser_find(parser, text, span_trim(dialect_mark(dialect, MARK_OPENER))));
        earliest =
            min_u64(earliest, parser_find(parser, text, span_trim(dialect_mark(dialect, MARK_OTHER_OPENER))));
        earliest = min_u64(earliest, find_head(parser, dialect, text));
    }
    return earliest;
}

Status parser_check_calls(const ReplyParser *parser, const json_t *calls) {
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        Span name = span_of_json(json_object_get(call, "name"));
        char what[320];
        snprintf(what, sizeof what, "the model's call of %s", name.data);
        TRY(schema_check(json_object_get(tools_find(parser->options.tools, name), "parameters"),
                         json_object_get(call, "arguments"), what));
    }
    return STATUS_OK;
}

static bool was_recovered(const ReplyParser *parser, const json_t *call) {
    for (size_t i = 0; i < json_array_size(parser->recovered); i++)
        if (json_equal(json_array_get(parser->recovered, i), call))
            return true;
    return false;
}

Status parser_make_calls(ReplyParser *parser, const json_t *calls) {
    TRY(parser_check_calls(parser, calls));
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
        parser->has_called = parser->after_call = true;
    }
    return STATUS_OK;
}

/* Decides what calls inside thinking mean. If more thinking follows them, they are drafts and stay part of
 * the reasoning. If they end the thinking, they are made. */
static Status settle_calls_in_thinking(ReplyParser *parser, json_t *calls, size_t length) {
    Span rest = span_from(parser_pending(parser), length);
    Seen next = (Seen)max_u64(parser_look(parser, rest, dialect_think_end(parser->options.dialects->each)),
                              parser_look(parser, rest, parser_marker(parser, MARK_OPENER)));
    if (next == SEEN_START)
        return STATUS_OK;
    if (next == SEEN_NOT && span_trim(rest).length) {
        if (json_array_extend(parser->drafts, calls) != 0)
            return FAIL_NO_MEMORY();
        return parser_emit(parser, length, true);
    }
    /* If the thinking was cut short, the model may not have meant to make the calls. */
    if (next == SEEN_NOT && parser->ending == ENDING_CUT)
        return parser_emit(parser, length, true);
    bytes_drop_start(&parser->pending, length);
    TRY(parser_make_calls(parser, calls));
    return json_array_extend(parser->recovered, calls) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
}

static bool is_word_byte(char byte) {
    return isalnum((unsigned char)byte) || byte == '_';
}

static Section read_in_any_dialect(const ReplyParser *parser, size_t start) {
    const SpelledDialect *dialects = parser->options.dialects;
    Span text = span_from(parser_pending(parser), start);
    CallsContext context = {.tools = parser->options.tools,
                            .ending = parser->ending,
                            .starts_answer = parser->place == PLACE_ANSWER};
    Section best = {.state = CALLS_MALFORMED};
    bool inside_word = start == 0 && is_word_byte(parser->markdown.last) && is_word_byte(text.data[0]);
    /* The model's own dialect decides, unless the text cannot be read in it. */
    for (size_t i = 0; i < dialects->count && best.state != CALLS_WHOLE; i++) {
        context.dialect = &dialects->each[i];
        Section section = calls_read(&context, text);
        bool unfit = section.state == CALLS_WHOLE && !section.opened &&
                     parser_check_calls(parser, section.calls) != STATUS_OK;
        if (unfit || (inside_word && !section.opened)) {
            json_decref(section.calls);
            continue;
        }
        if (section.state > best.state || (section.state == best.state && section.certain))
            best = section;
        if (best.state == CALLS_UNFINISHED && best.certain)
            break;
    }
    return best;
}

void parser_set_open_call(ReplyParser *parser, size_t start) {
    Span text = span_trim_start(span_from(parser_pending(parser), start));
    parser->open_call = (OpenCall){.start = parser->pushed - text.length + 1, .text = text};
}

Status parser_step_calls(ReplyParser *parser, size_t start, Section *section) {
    *section = read_in_any_dialect(parser, start);
    if (section->state == CALLS_UNFINISHED && section->certain && parser->place != PLACE_THINKING)
        parser_set_open_call(parser, start);
    if (section->state != CALLS_WHOLE)
        return STATUS_OK;
    Status status;
    if (parser->place == PLACE_THINKING) {
        status = settle_calls_in_thinking(parser, section->calls, start + section->length);
    } else {
        bytes_drop_start(&parser->pending, start + section->length);
        parser->markdown = (Markdown){0};
        status = parser_make_calls(parser, section->calls);
    }
    json_decref(section->calls);
    section->calls = NULL;
    return status;
}

bool parser_drop_stray_closer(ReplyParser *parser) {
    static const Mark closers[] = {MARK_TAIL, MARK_SECTION_CLOSE};
    const SpelledDialect *dialects = parser->options.dialects;
    Span text = span_trim_start(parser_pending(parser));
    bool waits = false;
    for (size_t i = 0; i < dialects->count; i++) {
        for (size_t k = 0; k < COUNT_OF(closers); k++) {
            Span closer = span_trim(dialect_mark(&dialects->each[i], closers[k]));
            Seen seen = mark_is_markup(closer) ? parser_look(parser, text, closer) : SEEN_NOT;
            if (seen == SEEN_WHOLE) {
                bytes_drop_start(&parser->pending, parser->pending.length - text.length + closer.length);
                return true;
            }
            waits |= seen == SEEN_START;
        }
    }
    return waits;
}
