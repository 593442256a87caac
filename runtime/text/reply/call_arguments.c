/* A call's arguments in each style: as JSON, with bare keys, and as tags. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/base/big_integer.h"
#include "runtime/text/reply/call_reader.h"
#include "runtime/text/schema/fit.h"

enum { MAX_NESTING = 200 };

/* Takes over `value`. */
static bool set_member(json_t *object, Span key, json_t *value) {
    json_t *name = string_of_reply(key);
    bool done = json_object_set_new(object, json_string_value(name), value) == 0;
    json_decref(name);
    return done;
}

bool read_json_object(CallReader *reader, json_t **object) {
    Span text = span_trim_start(reader->rest);
    if (!reader_take_text(reader, span_of("{")))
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
            return !reader->building || (*object = value_of_reply(span_slice(text, 0, at + 1)));
        } else if (!isalnum((unsigned char)byte) && !strchr(" \t\r\n,:.+-}]", byte)) {
            return false;
        }
    }
    reader->starved = true;
    return false;
}

/* ---- Bare keys ---- */

/* The text between " or ', with the escapes of JSON or Python. */
static json_t *unescape(Span text) {
    Bytes json = {0};
    Status status = bytes_append(&json, span_of("\""));
    for (size_t at = 0; status == STATUS_OK && at < text.length; at++) {
        char spelling[8] = {text.data[at]};
        if (text.data[at] == '\\' && text.data[at + 1] == '\'')
            spelling[0] = text.data[++at];
        else if (text.data[at] == '\\')
            spelling[1] = text.data[++at];
        else if (text.data[at] == '"' || (unsigned char)text.data[at] < ' ')
            snprintf(spelling, sizeof spelling, "\\u%04x", (unsigned char)text.data[at]);
        status = bytes_append(&json, span_of(spelling));
    }
    json_t *string = status == STATUS_OK && bytes_append(&json, span_of("\"")) == STATUS_OK
                         ? value_of_reply(bytes_span(&json))
                         : NULL;
    free(json.data);
    return string;
}

typedef enum { NOT_QUOTED, QUOTED, BADLY_QUOTED } Quoting;

/* Models also use the ordinary quotes in place of the dialect's own. */
static Quoting read_quoted(CallReader *reader, json_t **string) {
    bool own = reader_take(reader, MARK_QUOTE);
    Span quote = reader_mark(reader, MARK_QUOTE);
    if (!own && !reader_take_text(reader, quote = span_of("\"")) &&
        !reader_take_text(reader, quote = span_of("'")))
        return NOT_QUOTED;
    Span text = reader->rest;
    size_t end = own ? span_find(text, quote) : 0;
    while (!own && end < text.length && text.data[end] != quote.data[0])
        end += text.data[end] == '\\' ? 2 : 1;
    if (end >= text.length) {
        reader->starved = true;
        return BADLY_QUOTED;
    }
    reader->rest = span_from(text, end + quote.length);
    if (reader->building && !(*string = (own ? string_of_reply : unescape)(span_slice(text, 0, end))))
        return BADLY_QUOTED;
    return QUOTED;
}

static bool read_bare_key(CallReader *reader, json_t **key) {
    Quoting quoting = read_quoted(reader, key);
    Span word;
    if (quoting == NOT_QUOTED && reader_take_word(reader, ":=\"\n<\xFF", '\0', &word)) {
        quoting = QUOTED;
        *key = reader->building ? string_of_reply(word) : NULL;
    }
    return quoting == QUOTED &&
           (reader_take_text(reader, span_of(":")) || reader_take_text(reader, span_of("=")));
}

static bool read_bare_member(CallReader *reader, int depth, bool keyed, json_t *container) {
    json_t *key = NULL;
    json_t *value = NULL;
    bool good = (!keyed || read_bare_key(reader, &key)) && read_bare_value(reader, depth + 1, &value);
    if (good && reader->building)
        good = (keyed ? json_object_set(container, json_string_value(key), value)
                      : json_array_append(container, value)) == 0;
    json_decref(key);
    json_decref(value);
    return good;
}

bool read_bare_value(CallReader *reader, int depth, json_t **value) {
    Quoting quoting = read_quoted(reader, value);
    if (quoting != NOT_QUOTED)
        return quoting == QUOTED;
    Span text;
    bool keyed = reader_take_text(reader, span_of("{"));
    if (!keyed && !reader_take_text(reader, span_of("[")))
        return reader_take_word(reader, ",}]<\xFF", '\0', &text) &&
               (!reader->building || (*value = value_of_reply(text)));
    if (reader->building)
        *value = keyed ? json_object() : json_array();
    Span close = span_of(keyed ? "}" : "]");
    while (!reader_take_text(reader, close)) {
        if (depth >= MAX_NESTING || !read_bare_member(reader, depth, keyed, *value))
            return false;
        if (!reader_take_text(reader, span_of(",")))
            return reader_take_text(reader, close);
    }
    return true;
}

/* ---- Tags ---- */

static Mark end_of_arguments(const CallReader *reader) {
    return reader_mark(reader, MARK_TAIL).length ? MARK_TAIL : MARK_SECTION_CLOSE;
}

static bool sees_next_call(CallReader *reader) {
    return reader_sees(reader, MARK_OPENER) ||
           reader_sees_text(reader, calls_head_start(reader->context->dialect));
}

/* A value may itself hold the closing tag, so one counts only where an argument or the call's end follows.
 * Returns the length of the text if there is none. */
static size_t find_closing_tag(CallReader *reader, Span text) {
    Span close = span_trim(reader_mark(reader, MARK_VALUE_CLOSE));
    size_t at = 0;
    for (; (at += span_find(span_from(text, at), close)) < text.length; at++) {
        reader->rest = span_from(text, at + close.length);
        if (reader_sees(reader, MARK_KEY) || reader_sees(reader, end_of_arguments(reader)) ||
            reader_sees(reader, MARK_SECTION_CLOSE) || sees_next_call(reader) ||
            !span_trim(reader->rest).length)
            break;
    }
    return at;
}

/* Where a call ends inside what would otherwise be one value, because its last tag was never closed. That
 * takes the next call or the turn's end to follow, and no call to have begun inside the value. Returns
 * `limit` if there is none. */
static size_t find_early_end(const CallReader *reader, Span text, size_t limit) {
    Span end = span_trim(reader_mark(reader, end_of_arguments(reader)));
    size_t at = span_find(span_slice(text, 0, limit), end);
    Span before = span_slice(text, 0, at);
    if (at == limit || span_find(before, span_trim(reader_mark(reader, MARK_OPENER))) < at ||
        span_find(before, calls_head_start(reader->context->dialect)) < at)
        return limit;
    CallReader ahead = {.context = reader->context, .rest = span_from(text, at + end.length)};
    reader_take(&ahead, MARK_SECTION_CLOSE);
    bool over = reader->context->ending == ENDING_TURN && !span_trim(ahead.rest).length;
    return over || sees_next_call(&ahead) ? at : limit;
}

static bool take_tagged_value(CallReader *reader, Span *value) {
    Span text = reader->rest;
    size_t closed = find_closing_tag(reader, text);
    size_t end = find_early_end(reader, text, closed);
    *value = span_slice(text, 0, end);
    if (end < closed)
        reader->rest = span_from(text, end);
    reader->starved |= end == text.length;
    return end < text.length;
}

/* Finds the next tag that opens an argument. The reader is left after it. */
static bool find_key(CallReader *reader, Captures *key, const char **start) {
    Span opening = mark_literal_start(reader_mark(reader, MARK_KEY));
    for (;; reader->rest = span_from(reader->rest, 1)) {
        reader->rest = span_from(reader->rest, span_find(reader->rest, opening));
        *start = reader->rest.data;
        if (reader->rest.length == 0)
            return false;
        if (reader_take_mark(reader, MARK_KEY, key))
            return true;
    }
}

static bool gives_argument(CallReader reader, Span name) {
    Captures key;
    for (const char *start; find_key(&reader, &key, &start);)
        if (span_equal(key.name, name))
            return true;
    return false;
}

/* Where a tag was left open, its value has swallowed the next argument. That is so if the tool has an
 * argument of that name which the call gives nowhere else, and if the value does not also close it. The
 * reader then goes back to it. */
static void end_at_swallowed_key(CallReader *reader, const json_t *properties, const json_t *given, Span own,
                                 Span *value) {
    Span end = span_trim(reader_mark(reader, end_of_arguments(reader)));
    CallReader later = {.context = reader->context,
                        .rest = span_slice(reader->rest, 0, span_find(reader->rest, end))};
    CallReader inner = {.context = reader->context, .rest = *value};
    Span close = span_trim(reader_mark(reader, MARK_VALUE_CLOSE));
    Captures key = {0};
    const char *start;
    if (!find_key(&inner, &key, &start) || span_find(inner.rest, close) < inner.rest.length ||
        !json_object_getn(properties, key.name.data, key.name.length) || span_equal(key.name, own) ||
        json_object_getn(given, key.name.data, key.name.length) || gives_argument(later, key.name))
        return;
    value->length = (size_t)(start - value->data);
    reader->rest = (Span){start, (size_t)(reader->rest.data + reader->rest.length - start)};
}

/* Tags do not say whether 12 is a number or a string, so the reading that fits the tool's schema better is
 * taken. Of two that fit equally it is the number; but quotes are part of the text wherever text may stand.
 */
static bool means_text(const json_t *parameters, Span key, const json_t *text, const json_t *value) {
    char name[MAX_CALL_NAME + 1];
    snprintf(name, sizeof name, "%.*s", (int)key.length, key.data);
    Fit as_text = schema_property_fit(parameters, name, text);
    return as_text > (json_is_string(value) && !big_integer_digits(value)
                          ? FIT_NONE
                          : schema_property_fit(parameters, name, value));
}

static json_t *type_value(Span spelling, const Captures *key, const json_t *parameters) {
    json_t *text = string_of_reply(spelling),
           *value = text && key->string != STRING_YES ? value_of_reply(spelling) : NULL;
    bool is_text =
        !value || (key->string == STRING_UNSTATED && means_text(parameters, key->name, text, value));
    json_decref(is_text ? value : text);
    return is_text ? text : value;
}

/* Takes off the layout that the dialect puts around a value. */
static Span without_layout(const CallReader *reader, Span value, bool left_open) {
    Span newline = span_of("\n");
    Span cdata_open = span_of("<![CDATA[");
    Span cdata_close = span_of("]]>");
    bool own_lines = span_ends(reader_mark(reader, MARK_KEY), newline);
    if (own_lines && span_starts(value, newline))
        value = span_from(value, 1);
    if ((own_lines || left_open) && span_ends(value, newline))
        value.length--;
    if (reader->context->dialect->cdata && span_starts(value, cdata_open) &&
        span_ends(span_from(value, cdata_open.length), cdata_close))
        return span_slice(value, cdata_open.length, value.length - cdata_close.length);
    return value;
}

bool read_tagged_arguments(CallReader *reader, const json_t *tool, json_t **arguments) {
    const json_t *parameters = json_object_get(tool, "parameters");
    if (reader->building)
        *arguments = json_object();
    for (Captures key = {0}; reader_take_mark(reader, MARK_KEY, &key);) {
        Span value;
        if (!take_tagged_value(reader, &value))
            return false;
        if (!reader->building)
            continue;
        end_at_swallowed_key(reader, json_object_get(parameters, "properties"), *arguments, key.name, &value);
        value = without_layout(reader, value, reader->rest.data == value.data + value.length);
        if (!set_member(*arguments, key.name, type_value(value, &key, parameters)))
            return false;
    }
    return true;
}
