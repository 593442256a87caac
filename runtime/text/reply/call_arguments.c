/* Reads a tool call's arguments as JSON, with unquoted keys, and as flat tags. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/text/reply/call_reader.h"

/* Arguments that nest deeper than this are not read as a call. It bounds the recursion. */
enum { MAX_NESTING = 200 };

/* Adds a member to the object, which takes over the reference to `value`. */
static bool set_member(json_t *object, Span key, json_t *value) {
    json_t *name = string_of_reply(key);
    bool done = json_object_set_new(object, json_string_value(name), value) == 0;
    json_decref(name);
    return done;
}

typedef enum { JSON_CLOSED, JSON_STILL_OPEN, JSON_MALFORMED } JsonExtent;

/* Finds the length of the object or list that the text starts with. jansson parses it later. */
static JsonExtent find_json_end(Span text, size_t *length) {
    bool quoted = false;
    size_t depth = 1;
    for (size_t at = 1; at < text.length; at++) {
        char byte = text.data[at];
        if (quoted) {
            if (byte == '\\')
                at++;
            quoted = byte != '"';
        } else if (byte == '"') {
            quoted = true;
        } else if (byte == '{' || byte == '[') {
            depth++;
            if (depth > MAX_NESTING)
                return JSON_MALFORMED;
        } else if (byte == '}' || byte == ']') {
            depth--;
            *length = at + 1;
            if (depth == 0)
                return JSON_CLOSED;
        } else if (!isalnum((unsigned char)byte) && !strchr(" \t\r\n,:.+-", byte)) {
            return JSON_MALFORMED;
        }
    }
    return JSON_STILL_OPEN;
}

bool read_json_object(CallReader *reader, json_t **object) {
    Span text = span_trim_start(reader->rest);
    if (!reader_take_text(reader, span_of("{")))
        return false;
    size_t length = 0;
    JsonExtent extent = find_json_end(text, &length);
    reader->needs_more_text |= extent == JSON_STILL_OPEN;
    if (extent != JSON_CLOSED)
        return false;
    reader->rest = span_from(text, length);
    if (!reader->building)
        return true;
    *object = value_of_reply(span_slice(text, 0, length));
    return *object != NULL;
}

/* ---- Bare keys ---- */

/* Decodes the text between ordinary quotes, which may use JSON's or Python's escapes, by rewriting it as a
 * JSON string. Returns NULL if it is malformed. */
static json_t *unescape(Span text) {
    Bytes json = {0};
    Status status = bytes_append(&json, span_of("\""));
    for (size_t at = 0; status == STATUS_OK && at < text.length; at++) {
        char spelling[8] = {text.data[at]};
        if (text.data[at] == '\\') {
            at++;
            if (text.data[at] == '\'')
                spelling[0] = '\'';
            else
                spelling[1] = text.data[at];
        } else if (text.data[at] == '"' || (unsigned char)text.data[at] < ' ') {
            snprintf(spelling, sizeof spelling, "\\u%04x", (unsigned char)text.data[at]);
        }
        status = bytes_append(&json, span_of(spelling));
    }
    if (status == STATUS_OK)
        status = bytes_append(&json, span_of("\""));
    json_t *string = status == STATUS_OK ? value_of_reply(bytes_span(&json)) : NULL;
    free(json.data);
    return string;
}

typedef enum { NOT_QUOTED, QUOTED, BADLY_QUOTED } Quoting;

/* Reads a quoted string. Models also use the ordinary quotes in place of the dialect's own. */
static Quoting read_quoted(CallReader *reader, json_t **string) {
    bool own = reader_take(reader, MARK_QUOTE);
    Span quote = reader_mark(reader, MARK_QUOTE);
    if (!own) {
        if (reader_take_text(reader, span_of("\"")))
            quote = span_of("\"");
        else if (reader_take_text(reader, span_of("'")))
            quote = span_of("'");
        else
            return NOT_QUOTED;
    }
    Span text = reader->rest;
    size_t end = own ? span_find(text, quote) : 0;
    while (!own && end < text.length && text.data[end] != quote.data[0])
        end += text.data[end] == '\\' ? 2 : 1;
    if (end >= text.length) {
        reader->needs_more_text = true;
        return BADLY_QUOTED;
    }
    reader->rest = span_from(text, end + quote.length);
    if (!reader->building)
        return QUOTED;
    Span inside = span_slice(text, 0, end);
    *string = own ? string_of_reply(inside) : unescape(inside);
    return *string ? QUOTED : BADLY_QUOTED;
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
    if (!keyed && !reader_take_text(reader, span_of("["))) {
        if (!reader_take_word(reader, ",}]<\xFF", '\0', &text))
            return false;
        if (!reader->building)
            return true;
        *value = value_of_reply(text);
        return *value != NULL;
    }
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

/* Returns the offset of the tag that closes a value, or the length of the text if there is none. A value may
 * itself hold that tag, so one counts only where an argument or the end of the call follows. */
static size_t find_closing_tag(CallReader *reader, Span text) {
    Span close = span_trim(reader_mark(reader, MARK_VALUE_CLOSE));
    size_t at = span_find(text, close);
    while (at < text.length) {
        reader->rest = span_from(text, at + close.length);
        if (reader_sees(reader, MARK_KEY) || reader_sees(reader, end_of_arguments(reader)) ||
            reader_sees(reader, MARK_SECTION_CLOSE) || sees_next_call(reader) ||
            !span_trim(reader->rest).length)
            break;
        at++;
        at += span_find(span_from(text, at), close);
    }
    return at;
}

/* Handles a last argument whose tag was never closed: returns the offset before `limit` at which the call
 * ends, or `limit` if it does not. An end counts only if the next call or the end of the turn follows it, and
 * no call has begun inside the value. */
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

/* The value is known to go on for at least `known` bytes. */
static bool take_tagged_value(CallReader *reader, size_t known, Span *value) {
    Span whole = reader->rest;
    Span text = span_from(whole, known);
    size_t closed = find_closing_tag(reader, text);
    size_t end = find_early_end(reader, text, closed);
    *value = span_slice(whole, 0, known + end);
    if (end < closed)
        reader->rest = span_from(text, end);
    reader->needs_more_text |= end == text.length;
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

/* Returns whether the rest of the reader's text has an argument of this name. */
static bool gives_argument(CallReader reader, Span name) {
    Captures key;
    for (const char *start; find_key(&reader, &key, &start);)
        if (span_equal(key.name, name))
            return true;
    return false;
}

/* Returns whether the object has this key, which need not be NUL-terminated. */
static bool has_member(const json_t *object, Span key) {
    char name[MAX_CALL_NAME + 1];
    snprintf(name, sizeof name, "%.*s", (int)key.length, key.data);
    return json_object_get(object, name) != NULL;
}

/* Handles a tag that was left open, so that its value seems to include the next argument: shortens the value,
 * and moves the reader back to that argument. It does so only if the tool has an argument of that name, the
 * call gives it nowhere else, and the value does not also close its tag. */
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
        !has_member(properties, key.name) || span_equal(key.name, own) || has_member(given, key.name) ||
        gives_argument(later, key.name))
        return;
    value->length = (size_t)(start - value->data);
    reader->rest = (Span){start, (size_t)(reader->rest.data + reader->rest.length - start)};
}

/* Converts the text of a tagged argument to a string or to the JSON value that it spells. */
static json_t *type_value(Span spelling, const Captures *key, const json_t *parameters) {
    if (key->string == STRING_UNSTATED) {
        char name[MAX_CALL_NAME + 1];
        snprintf(name, sizeof name, "%.*s", (int)key->name.length, key->name.data);
        return value_by_schema(
            spelling, (SchemaPlace){.root = parameters, .steps = &(PathStep){.name = name}, .count = 1});
    }
    json_t *value = key->string == STRING_NO ? value_of_reply(spelling) : NULL;
    return value ? value : string_of_reply(spelling);
}

/* Removes the line breaks and the CDATA wrapper that the dialect puts around a value. */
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

static bool can_be_text(const json_t *parameters, const Captures *key) {
    if (key->string != STRING_UNSTATED)
        return key->string == STRING_YES;
    char name[MAX_CALL_NAME + 1];
    snprintf(name, sizeof name, "%.*s", (int)key->name.length, key->name.data);
    json_t *text = json_string("");
    SchemaPlace place = {.root = parameters, .steps = &(PathStep){.name = name}, .count = 1};
    Fit fit = text ? schema_place_fit(place, text) : FIT_TYPE;
    json_decref(text);
    return fit != FIT_NONE;
}

/* A list or an object that cannot be text is read as JSON first, since its strings may hold the very tags
 * that would end it. Anything else counts as malformed here. */
static JsonExtent find_tagged_json(const CallReader *reader, const json_t *parameters, const Captures *key,
                                   size_t *length) {
    Span text = span_trim_start(reader->rest);
    bool opens = span_starts(text, span_of("{")) || span_starts(text, span_of("["));
    if (!opens || can_be_text(parameters, key))
        return JSON_MALFORMED;
    JsonExtent extent = find_json_end(text, length);
    *length += (size_t)(text.data - reader->rest.data);
    return extent;
}

bool read_tagged_arguments(CallReader *reader, const json_t *tool, json_t **arguments) {
    const json_t *parameters = json_object_get(tool, "parameters");
    if (reader->building)
        *arguments = json_object();
    for (Captures key = {0}; reader_take_mark(reader, MARK_KEY, &key);) {
        size_t json_length = 0;
        JsonExtent json = find_tagged_json(reader, parameters, &key, &json_length);
        if (json == JSON_STILL_OPEN && reader->context->ending != ENDING_TURN) {
            reader->needs_more_text = true;
            return false;
        }
        Span value;
        if (!take_tagged_value(reader, json == JSON_CLOSED ? json_length : 0, &value))
            return false;
        if (!reader->building)
            continue;
        if (json != JSON_CLOSED || value.length > json_length + 1)
            end_at_swallowed_key(reader, json_object_get(parameters, "properties"), *arguments, key.name,
                                 &value);
        value = without_layout(reader, value, reader->rest.data == value.data + value.length);
        if (!set_member(*arguments, key.name, type_value(value, &key, parameters)))
            return false;
    }
    return true;
}
