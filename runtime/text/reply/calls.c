#include "runtime/text/reply/calls.h"

#include "runtime/text/reply/call_reader.h"

const json_t *tools_find(const json_t *tools, Span name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (span_equal(span_of_json(json_object_get(function, "name")), name))
            return function;
    }
    return NULL;
}

bool mark_is_markup(Span mark) {
    return memchr(mark.data, '<', mark.length) || memchr(mark.data, CONTROL_OPEN, mark.length) ||
           span_find(mark, span_of("[ARGS]")) < mark.length;
}

Span calls_head_start(const Dialect *dialect) {
    return mark_literal_start(dialect_mark(dialect, MARK_HEAD));
}

/* Appends a call to the list, and releases `arguments`. Returns false if there is no such tool, or the
 * arguments are not an object. */
static bool add_call(json_t *calls, const json_t *tool, json_t *arguments) {
    json_t *call =
        json_is_object(arguments) && tool
            ? json_pack("{s:O, s:O}", "name", json_object_get(tool, "name"), "arguments", arguments)
            : NULL;
    json_decref(arguments);
    return json_array_append_new(calls, call) == 0;
}

/* Appends a call that was written as one JSON object with the tool's name and its arguments. */
static bool add_object_call(const CallReader *reader, json_t *calls, const json_t *object) {
    const json_t *tool = tools_find(reader->context->tools, span_of_json(json_object_get(object, "name")));
    json_t *arguments = json_object_get(object, "arguments");
    if (!arguments)
        arguments = json_object_get(object, "parameters");
    if (json_is_string(arguments))
        return add_call(calls, tool, value_of_reply(span_of_json(arguments)));
    return add_call(calls, tool, arguments ? json_incref(arguments) : json_object());
}

/* Consumes the head of a call, and returns the tool that it names, or NULL. */
static const json_t *take_head(CallReader *reader) {
    Captures head = {0};
    return reader_take_mark(reader, MARK_HEAD, &head) ? tools_find(reader->context->tools, head.name) : NULL;
}

/* Reads one call. *ended is set to false if more arguments could still follow, which is so for tagged
 * arguments that lack the TAIL mark. */
static bool read_call(CallReader *reader, json_t *calls, bool *ended) {
    ArgumentStyle style = reader->context->dialect->arguments;
    json_t *value = NULL;
    bool good;
    *ended = true;
    if (style == ARGUMENTS_IN_OBJECT) {
        good =
            read_json_object(reader, &value) && (!reader->building || add_object_call(reader, calls, value));
        json_decref(value);
        return good;
    }
    const json_t *tool = take_head(reader);
    if (!tool)
        return false;
    if (style == ARGUMENTS_TAGGED)
        good = read_tagged_arguments(reader, tool, &value);
    else if (style == ARGUMENTS_ELEMENTS)
        good = read_element_arguments(reader, tool, &value);
    else if (style == ARGUMENTS_JSON)
        good = read_json_object(reader, &value);
    else
        good = read_bare_value(reader, 0, &value);
    bool has_tail = good && reader_take(reader, MARK_TAIL);
    *ended = has_tail || !dialect_tags_arguments(reader->context->dialect);
    good = good && (!reader->building || add_call(calls, tool, json_incref(value)));
    json_decref(value);
    return good;
}

/* Consumes the separator between two calls of one section, if another call follows it. */
static bool take_between(CallReader *reader) {
    const Dialect *dialect = reader->context->dialect;
    if (!dialect->marks[MARK_BETWEEN])
        return false;
    Span before = reader->rest;
    Span start = dialect->arguments == ARGUMENTS_IN_OBJECT ? span_of("{") : calls_head_start(dialect);
    if (reader_take_mark(reader, MARK_BETWEEN, &(Captures){0}) &&
        (start.length == 0 || reader_sees_text(reader, start)))
        return true;
    reader->rest = before;
    return false;
}

/* Reads all the calls of a section. *closed says whether the section has its closing marker. */
static bool read_calls(CallReader *reader, json_t *calls, bool *closed) {
    Ending ending = reader->context->ending;
    bool ended;
    do {
        if (!read_call(reader, calls, &ended))
            return false;
        *closed = reader_take(reader, MARK_SECTION_CLOSE);
        if (*closed)
            return true;
    } while (take_between(reader));
    if (!ended)
        ended =
            reader_sees(reader, MARK_OPENER) || (ending == ENDING_TURN && !span_trim(reader->rest).length);
    /* The closing marker may be yet to come, or may have been cut off with more calls. */
    bool has_closer = reader_mark(reader, MARK_SECTION_CLOSE).length > 0;
    bool may_be_incomplete = ending == ENDING_NONE || (ending == ENDING_CUT && has_closer);
    return ended && !(reader->needs_more_text && may_be_incomplete);
}

static bool read_section(CallReader *reader, Section *section) {
    const CallsContext *context = reader->context;
    bool has_opener = dialect_has(context->dialect, MARK_OPENER);
    section->opened = reader_take(reader, MARK_OPENER) || reader_take(reader, MARK_OTHER_OPENER);
    reader_take(reader, MARK_SECTION_OPEN);
    CallReader ahead = *reader;
    bool names_tool = take_head(&ahead);
    /* Where a call needs no opener, only the name tells it from an answer in JSON. */
    bool in_place = section->opened || (!has_opener && context->starts_answer);
    bool marked = mark_is_markup(reader_mark(reader, MARK_HEAD));
    section->certain = (section->opened && has_opener) || (names_tool && (in_place || marked));
    if (!in_place && !names_tool) {
        reader->needs_more_text = ahead.needs_more_text;
        return false;
    }
    bool closed;
    if (!read_calls(reader, section->calls, &closed))
        return false;
    if (in_place || marked || (closed && mark_is_markup(reader_mark(reader, MARK_SECTION_CLOSE))))
        return true;
    /* With no marker at all, it is a call only if it is the whole reply, and more than a tool's name. */
    bool alone = context->starts_answer && !span_trim(reader->rest).length &&
                 !dialect_tags_arguments(context->dialect);
    reader->needs_more_text |= alone;
    return alone && context->ending == ENDING_TURN;
}

Section calls_read(const CallsContext *context, Span text) {
    CallReader reader = {.context = context, .rest = text};
    Section section = {.state = CALLS_MALFORMED};
    if (!read_section(&reader, &section)) {
        if (reader.needs_more_text && context->ending == ENDING_NONE)
            section.state = CALLS_UNFINISHED;
        return section;
    }
    reader = (CallReader){.context = context, .rest = text, .building = true};
    section.calls = json_array();
    if (section.calls && read_section(&reader, &section)) {
        section.state = CALLS_WHOLE;
        section.length = text.length - reader.rest.length;
    } else {
        json_decref(section.calls);
        section.calls = NULL;
    }
    return section;
}

json_t *calls_from_message(const json_t *tools, Span name, Span body) {
    json_t *calls = json_array();
    if (add_call(calls, tools_find(tools, name), span_trim(body).length ? value_of_reply(body) : NULL))
        return calls;
    json_decref(calls);
    return NULL;
}
