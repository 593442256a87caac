#include "formats/reply/calls.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "formats/grammar/schema_fit.h"
#include "io/json_load.h"

enum { MAX_NAME = 256, MAX_NESTING = 200 };

/* A section is read twice: first for its extent, and once that is known, to build its values. In the first
 * pass `building` is false and every json_t is NULL. */
typedef struct {
    const CallsContext *context;
    Span rest;
    bool starved; /* something might have matched, had there been more text */
    bool building;
} Reader;

/* What the placeholders of a mark matched. */
typedef struct {
    Span name;
    enum { STRING_UNSTATED, STRING_YES, STRING_NO } string;
} Captures;

const json_t *tools_find(const json_t *tools, Span name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (span_equal(span_of_json(json_object_get(function, "name")), name))
            return function;
    }
    return NULL;
}

static Span mark(const Reader *reader, Mark which) {
    return dialect_mark(reader->context->dialect, which);
}

static bool take_text(Reader *reader, Span text) {
    Span rest = span_trim_start(reader->rest);
    if (!span_starts(rest, text)) {
        reader->starved |= span_starts(text, rest);
        return false;
    }
    reader->rest = span_from(rest, text.length);
    return true;
}

/* Up to any of the bytes in `stops`, or `next`. */
static bool take_word(Reader *reader, const char *stops, char next, Span *word) {
    Span rest = span_trim_start(reader->rest);
    size_t length = 0;
    while (length < rest.length && rest.data[length] != next && !strchr(stops, rest.data[length]))
        length++;
    *word = span_trim_end(span_slice(rest, 0, length));
    reader->rest = span_from(rest, length);
    reader->starved |= length == rest.length && length <= MAX_NAME;
    return word->length > 0 && length <= MAX_NAME;
}

static bool take_placeholder(Reader *reader, Mark which, Span pattern, Captures *captures) {
    char next = pattern.length > 1 ? pattern.data[1] : '\0';
    Span digits;
    switch (pattern.data[0]) {
    case '$': return take_word(reader, which == MARK_KEY ? "\n<\xFF" : " \t\n<{\xFF", next, &captures->name);
    case '#': return take_word(reader, " \n<\xFF", next, &digits);
    default:
        captures->string = take_text(reader, span_of("true")) ? STRING_YES : STRING_NO;
        return captures->string == STRING_YES || take_text(reader, span_of("false"));
    }
}

/* Blanks count neither in the mark nor in the text. Nothing is consumed on failure. */
static bool take_mark(Reader *reader, Mark which, Captures *captures) {
    Span before = reader->rest;
    for (Span pattern = mark(reader, which); pattern.length; pattern = span_from(pattern, 1)) {
        char byte = pattern.data[0];
        bool matches =
            is_blank(byte) || (strchr("$#?", byte) ? take_placeholder(reader, which, pattern, captures)
                                                   : take_text(reader, span_slice(pattern, 0, 1)));
        if (!matches) {
            reader->rest = before;
            return false;
        }
    }
    return true;
}

static bool take(Reader *reader, Mark which) {
    return take_mark(reader, which, &(Captures){0});
}

static bool sees(Reader *reader, Mark which) {
    Span before = reader->rest;
    bool found = take(reader, which);
    reader->rest = before;
    return found;
}

static json_t *make_string(Span text) {
    Bytes plain = {0};
    json_t *string =
        append_plain(&plain, text, true) == STATUS_OK ? json_stringn(plain.data, plain.length) : NULL;
    free(plain.data);
    return string;
}

/* Also takes Python's words, which some templates teach. */
static json_t *parse_json(Span text) {
    text = span_trim(text);
    if (span_equal(text, span_of("True")) || span_equal(text, span_of("False")))
        return json_boolean(text.data[0] == 'T');
    if (span_equal(text, span_of("None")))
        return json_null();
    json_t *string = make_string(text), *value = NULL;
    if (string)
        json_load_text(json_string_value(string), json_string_length(string),
                       JSON_DECODE_ANY | JSON_ALLOW_NUL, &value);
    json_decref(string);
    return value;
}

/* Takes over `value`. */
static bool set_member(json_t *object, Span key, json_t *value) {
    json_t *name = make_string(key);
    bool done = json_object_set_new(object, json_string_value(name), value) == 0;
    json_decref(name);
    return done;
}

static bool read_json_object(Reader *reader, json_t **object) {
    Span text = span_trim_start(reader->rest);
    if (!take_text(reader, span_of("{")))
        return false;
    bool quoted = false;
    for (size_t at = 1, depth = 1; at < text.length; at++) {
        char byte = text.data[at];
        if (quoted) {
            at += byte == '\\';
            quoted = byte != '"';
        } else if (byte == '"') {
            quoted = true;
        } else if (byte == '{' || byte == '[') {
            if (++depth > MAX_NESTING)
                return false;
        } else if ((byte == '}' || byte == ']') && --depth == 0) {
            reader->rest = span_from(text, at + 1);
            return !reader->building || (*object = parse_json(span_slice(text, 0, at + 1)));
        } else if (!isalnum((unsigned char)byte) && !strchr(" \t\r\n,:.+-}]", byte)) {
            return false;
        }
    }
    reader->starved = true;
    return false;
}

/* After the opening quote. */
static bool take_quoted(Reader *reader, Span *text) {
    Span quote = mark(reader, MARK_QUOTE);
    *text = span_slice(reader->rest, 0, span_find(reader->rest, quote));
    if (text->length == reader->rest.length) {
        reader->starved = true;
        return false;
    }
    reader->rest = span_from(reader->rest, text->length + quote.length);
    return true;
}

static bool read_bare_value(Reader *reader, int depth, json_t **value);

static bool read_bare_member(Reader *reader, int depth, bool keyed, json_t *container) {
    Span key = {0};
    json_t *value = NULL;
    if (keyed &&
        !((take(reader, MARK_QUOTE) ? take_quoted(reader, &key) : take_word(reader, "\n<\xFF", ':', &key)) &&
          take_text(reader, span_of(":"))))
        return false;
    if (!read_bare_value(reader, depth + 1, &value)) {
        json_decref(value);
        return false;
    }
    return !reader->building ||
           (keyed ? set_member(container, key, value) : json_array_append_new(container, value) == 0);
}

/* The caller releases *value, on failure too. */
static bool read_bare_value(Reader *reader, int depth, json_t **value) {
    Span text;
    if (take(reader, MARK_QUOTE))
        return take_quoted(reader, &text) && (!reader->building || (*value = make_string(text)));
    bool keyed = take_text(reader, span_of("{"));
    if (!keyed && !take_text(reader, span_of("[")))
        return take_word(reader, ",}]<\xFF", '\0', &text) &&
               (!reader->building || (*value = parse_json(text)));
    if (reader->building)
        *value = keyed ? json_object() : json_array();
    Span close = span_of(keyed ? "}" : "]");
    if (take_text(reader, close))
        return true;
    do {
        if (depth >= MAX_NESTING || !read_bare_member(reader, depth, keyed, *value))
            return false;
    } while (take_text(reader, span_of(",")));
    return take_text(reader, close);
}

/* A value may itself hold the closing tag, so one counts only where an argument or the call's end follows. */
static bool take_tagged_value(Reader *reader, Span *value) {
    Span text = reader->rest, close = span_trim(mark(reader, MARK_VALUE_CLOSE));
    Mark end = mark(reader, MARK_TAIL).length ? MARK_TAIL : MARK_SECTION_CLOSE;
    for (size_t at = 0; (at += span_find(span_from(text, at), close)) < text.length; at++) {
        reader->rest = span_from(text, at + close.length);
        if (sees(reader, MARK_KEY) || sees(reader, end) || !span_trim(reader->rest).length) {
            *value = span_slice(text, 0, at);
            return true;
        }
    }
    reader->starved = true;
    return false;
}

/* Tags do not say whether 12 is a number or a string, so the reading that fits the tool's schema better is
 * taken. Of two that fit equally it is the number; but quotes are part of the text wherever text may stand.
 */
static bool means_text(const json_t *parameters, Span key, const json_t *text, const json_t *value) {
    char name[MAX_NAME + 1];
    snprintf(name, sizeof name, "%.*s", (int)key.length, key.data);
    Fit as_text = schema_property_fit(parameters, name, text);
    return as_text > (json_is_string(value) ? FIT_NONE : schema_property_fit(parameters, name, value));
}

static json_t *type_value(Span spelling, const Captures *key, const json_t *parameters) {
    json_t *text = make_string(spelling),
           *value = text && key->string != STRING_YES ? parse_json(spelling) : NULL;
    bool is_text =
        !value || (key->string == STRING_UNSTATED && means_text(parameters, key->name, text, value));
    json_decref(is_text ? value : text);
    return is_text ? text : value;
}

static bool read_tagged(Reader *reader, Span tool, json_t **arguments) {
    const json_t *parameters = json_object_get(tools_find(reader->context->tools, tool), "parameters");
    Span newline = span_of("\n"), value;
    bool own_lines = span_ends(mark(reader, MARK_KEY), newline);
    if (reader->building)
        *arguments = json_object();
    for (Captures key = {0}; take_mark(reader, MARK_KEY, &key);) {
        if (!take_tagged_value(reader, &value))
            return false;
        value = span_from(value, own_lines && span_starts(value, newline));
        value.length -= own_lines && span_ends(value, newline);
        if (reader->building && !set_member(*arguments, key.name, type_value(value, &key, parameters)))
            return false;
    }
    return true;
}

/* Takes over `arguments`. */
static bool add_call(json_t *calls, Span name, json_t *arguments) {
    json_t *call = json_is_object(arguments) && name.length
                       ? json_pack("{s:o, s:O}", "name", make_string(name), "arguments", arguments)
                       : NULL;
    json_decref(arguments);
    return json_array_append_new(calls, call) == 0;
}

static bool add_object_call(const Reader *reader, json_t *calls, const json_t *object) {
    Span name = span_of_json(json_object_get(object, "name"));
    json_t *arguments = json_object_get(object, "arguments");
    arguments = arguments ? arguments : json_object_get(object, "parameters");
    /* With no opener, only the name tells a call from an answer in JSON. */
    if (!name.length || (!mark(reader, MARK_OPENER).length && !tools_find(reader->context->tools, name)))
        return false;
    return add_call(calls, name,
                    json_is_string(arguments) ? parse_json(span_of_json(arguments))
                    : arguments               ? json_incref(arguments)
                                              : json_object());
}

static bool read_call(Reader *reader, json_t *calls, Captures *head) {
    ArgumentStyle style = reader->context->dialect->arguments;
    json_t *value = NULL;
    bool good;
    if (style == ARGUMENTS_IN_OBJECT) {
        good =
            read_json_object(reader, &value) && (!reader->building || add_object_call(reader, calls, value));
    } else {
        good = take_mark(reader, MARK_HEAD, head) &&
               (style == ARGUMENTS_JSON     ? read_json_object(reader, &value)
                : style == ARGUMENTS_TAGGED ? read_tagged(reader, head->name, &value)
                                            : read_bare_value(reader, 0, &value)) &&
               take(reader, MARK_TAIL) &&
               (!reader->building || add_call(calls, head->name, json_incref(value)));
    }
    json_decref(value);
    return good;
}

static bool read_section(Reader *reader, json_t *calls) {
    const CallsContext *context = reader->context;
    bool closes = mark(reader, MARK_SECTION_CLOSE).length > 0;
    Captures head = {0};
    if (!take(reader, MARK_SECTION_OPEN))
        return false;
    do {
        if (!read_call(reader, calls, &head))
            return false;
        if (closes && take(reader, MARK_SECTION_CLOSE))
            return true;
        /* Models often end their turn in place of the last tag. A bare word after a tag is no call, though.
         */
        if (context->ending == ENDING_TURN && !span_trim(reader->rest).length)
            return !head.name.length || tools_find(context->tools, head.name);
    } while (context->dialect->marks[MARK_BETWEEN] && take(reader, MARK_BETWEEN));
    return !closes && (context->ending != ENDING_NONE || span_trim(reader->rest).length);
}

CallsState calls_read(const CallsContext *context, Span text, size_t *length, json_t **calls) {
    Reader reader = {.context = context, .rest = text};
    *calls = NULL;
    if (!read_section(&reader, NULL))
        return reader.starved && context->ending == ENDING_NONE ? CALLS_UNFINISHED : CALLS_MALFORMED;
    *length = text.length - reader.rest.length;
    reader = (Reader){.context = context, .rest = text, .building = true};
    if ((*calls = json_array()) && read_section(&reader, *calls))
        return CALLS_WHOLE;
    json_decref(*calls);
    *calls = NULL;
    return CALLS_MALFORMED;
}

json_t *calls_from_message(Span name, Span body) {
    json_t *calls = json_array();
    if (add_call(calls, name, span_trim(body).length ? parse_json(body) : NULL))
        return calls;
    json_decref(calls);
    return NULL;
}
