/* The reply parser's steps for dialects, such as gpt-oss's, in which a reply is a series of messages. Each
 * message has a header that names its channel or its recipient. */
#include "io/base/basics.h"
#include "runtime/text/reply/parser_steps.h"

/* A header that is still open after this many bytes is passed on as text. */
enum { MAX_HEADER = 512 };

#define TO_FUNCTION "to=functions."

/* Returns the word after the last `label`. Models sometimes begin a header twice, and then mean the
 * second. */
static Span header_field(Span header, Span label) {
    Span rest = span_from(header, header.length);
    for (size_t at = span_find(header, label); at < header.length; at = span_find(header, label)) {
        header = span_from(header, at + label.length);
        rest = header;
    }
    size_t length = 0;
    while (length < rest.length && !strchr(" \n<{\xFF", rest.data[length]))
        length++;
    return span_slice(rest, 0, length);
}

static bool addresses_tools(const ReplyParser *parser) {
    return parser->options.tools && !parser_marker(parser, MARK_OPENER).length;
}

/* Returns the name of the tool that the header addresses, or an empty span. */
static Span tool_addressed(const ReplyParser *parser, Span header) {
    Span to = header_field(header, span_of("to="));
    Span prefix = span_of("functions.");
    Span name = span_from(to, span_starts(to, prefix) ? prefix.length : 0);
    return addresses_tools(parser) && tools_find(parser->options.tools, name) ? name : span_of("");
}

static Status enter_message(ReplyParser *parser, Span header, size_t consumed) {
    Span tool = tool_addressed(parser, header);
    bool thinks = span_equal(header_field(header, span_of("to=")), span_of("self")) ||
                  span_equal(header_field(header, parser_marker(parser, MARK_CHANNEL)), span_of("analysis"));
    parser->recipient.length = 0;
    TRY(bytes_append(&parser->recipient, tool));
    if (tool.length > 0)
        parser_move_to(parser, PLACE_ARGUMENTS, consumed);
    else
        parser_move_to(parser, thinks ? PLACE_THINKING : PLACE_TEXT, consumed);
    return STATUS_OK;
}

static Seen look_for_header(const ReplyParser *parser) {
    static const Mark beginnings[] = {MARK_MESSAGE_START, MARK_CHANNEL, MARK_MESSAGE_BODY, MARK_THINK_OPEN};
    Seen seen = parser_look(parser, parser_pending(parser), span_of("to="));
    for (size_t i = 0; i < COUNT_OF(beginnings); i++)
        seen = (Seen)max_u64(
            seen, parser_look(parser, parser_pending(parser), parser_marker(parser, beginnings[i])));
    return seen;
}

/* Solar Open has a marker for each kind of message, where the others have one for the body of any. */
static bool enter_by_own_marker(ReplyParser *parser, Span header) {
    Span think = parser_marker(parser, MARK_THINK_OPEN);
    if (span_ends(think, parser_marker(parser, MARK_MESSAGE_BODY)))
        return false;
    size_t thinking = span_find(header, think);
    size_t calling = span_find(header, parser_marker(parser, MARK_OPENER));
    if (thinking < calling)
        parser_move_to(parser, PLACE_THINKING, thinking + think.length);
    else if (calling < header.length)
        parser_move_to(parser, PLACE_TEXT, calling);
    return min_u64(thinking, calling) < header.length;
}

Status parser_step_header(ReplyParser *parser) {
    Span text = parser_pending(parser);
    Span body = parser_marker(parser, MARK_MESSAGE_BODY);
    Span limited = span_slice(text, 0, min_u64(text.length, MAX_HEADER));
    Span header = span_slice(limited, 0, span_find(limited, body));
    Seen seen = look_for_header(parser);
    if (seen == SEEN_WHOLE) {
        /* A call's arguments also end its header, if the marker before them is missing. */
        Span to_brace = span_slice(header, 0, span_find(header, span_of("{")));
        if (enter_by_own_marker(parser, header))
            return STATUS_OK;
        if (to_brace.length < header.length && tool_addressed(parser, to_brace).length > 0)
            return enter_message(parser, to_brace, to_brace.length);
        if (header.length < limited.length)
            return enter_message(parser, header, header.length + body.length);
    }
    size_t address = span_find(header, span_of(TO_FUNCTION));
    if (seen == SEEN_NOT || text.length > MAX_HEADER || parser->ending == ENDING_TURN) {
        parser_move_to(parser, PLACE_TEXT, 0);
        parser->header_failed = seen != SEEN_NOT;
    } else if (address < header.length && addresses_tools(parser)) {
        parser_set_open_call(parser, address);
    }
    parser->addressed_call = parser->open_call.start;
    return STATUS_OK;
}

Status parser_step_arguments(ReplyParser *parser) {
    Span text = parser_pending(parser);
    size_t length = min_u64(span_find(text, parser_marker(parser, MARK_MESSAGE_END)),
                            span_find(text, parser_marker(parser, MARK_MESSAGE_START)));
    if (length == text.length && parser->ending == ENDING_NONE)
        return STATUS_OK;
    json_t *calls = calls_from_message(parser->options.tools, bytes_span(&parser->recipient),
                                       span_slice(text, 0, length));
    parser_move_to(parser, PLACE_TEXT, calls ? length : 0);
    parser->addressed_call = 0;
    Status status = parser_make_calls(parser, calls);
    json_decref(calls);
    return status;
}
