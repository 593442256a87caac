/* Matches a dialect's marks against the text of a reply, and converts pieces of that text to JSON values. */
#include "runtime/text/reply/call_reader.h"

#include <stdlib.h>

#include "formats/json.h"
#include "io/base/big_integer.h"

bool reader_take_text(CallReader *reader, Span text) {
    Span rest = span_trim_start(reader->rest);
    if (!span_starts(rest, text)) {
        reader->needs_more_text |= span_starts(text, rest);
        return false;
    }
    reader->rest = span_from(rest, text.length);
    return true;
}

bool reader_take_word(CallReader *reader, const char *stops, char next, Span *word) {
    Span rest = span_trim_start(reader->rest);
    size_t length = 0;
    while (length < rest.length && rest.data[length] != next && !strchr(stops, rest.data[length]))
        length++;
    *word = span_trim_end(span_slice(rest, 0, length));
    reader->rest = span_from(rest, length);
    reader->needs_more_text |= length == rest.length && length <= MAX_CALL_NAME;
    return word->length > 0 && length <= MAX_CALL_NAME;
}

/* Consumes the text that stands for the placeholder at the start of `pattern`. A name or id ends at
 * CONTROL_OPEN (\xFF), among other bytes. */
static bool take_placeholder(CallReader *reader, Mark which, Span pattern, Captures *captures) {
    char next = pattern.length > 1 ? pattern.data[1] : '\0';
    Span word;
    bool in_key = which == MARK_KEY || which == MARK_VALUE_CLOSE;
    switch (pattern.data[0]) {
    case '$': return reader_take_word(reader, in_key ? "\n<\xFF" : " \t\n<{`\xFF", next, &captures->name);
    case '?':
        captures->string = reader_take_text(reader, span_of("true")) ? STRING_YES : STRING_NO;
        return captures->string == STRING_YES || reader_take_text(reader, span_of("false"));
    case '%':
        if (!reader_take_word(reader, " \n<\xFF", next, &word))
            return false;
        captures->string = span_equal(word, span_of("string")) ? STRING_YES : STRING_NO;
        return true;
    default: return reader_take_word(reader, " \n<\xFF", next, &word);
    }
}

bool reader_take_mark(CallReader *reader, Mark which, Captures *captures) {
    Span before = reader->rest;
    for (Span pattern = reader_mark(reader, which); pattern.length; pattern = span_from(pattern, 1)) {
        char byte = pattern.data[0];
        if (is_blank(byte))
            continue;
        bool matches = is_placeholder(byte) ? take_placeholder(reader, which, pattern, captures)
                                            : reader_take_text(reader, span_slice(pattern, 0, 1));
        if (!matches) {
            reader->rest = before;
            return false;
        }
    }
    return true;
}

bool reader_take(CallReader *reader, Mark which) {
    return span_trim(reader_mark(reader, which)).length > 0 &&
           reader_take_mark(reader, which, &(Captures){0});
}

bool reader_sees(CallReader *reader, Mark which) {
    Span before = reader->rest;
    bool found = reader_take(reader, which);
    reader->rest = before;
    return found;
}

bool reader_sees_text(CallReader *reader, Span text) {
    Span before = reader->rest;
    bool found = text.length > 0 && reader_take_text(reader, text);
    reader->rest = before;
    return found;
}

json_t *string_of_reply(Span text) {
    Bytes plain = {0};
    json_t *string =
        append_plain(&plain, text, true) == STATUS_OK ? json_stringn(plain.data, plain.length) : NULL;
    free(plain.data);
    return string;
}

json_t *value_of_reply(Span text) {
    text = span_trim(text);
    if (span_equal(text, span_of("True")) || span_equal(text, span_of("False")))
        return json_boolean(text.data[0] == 'T');
    if (span_equal(text, span_of("None")))
        return json_null();
    json_t *string = string_of_reply(text);
    json_t *value = string ? json_parse_exactly(json_string_value(string), json_string_length(string)) : NULL;
    json_decref(string);
    return value;
}

static bool means_text(SchemaPlace place, const json_t *string, const json_t *value) {
    Fit as_text = schema_place_fit(place, string);
    bool is_quoted = json_is_string(value) && !big_integer_digits(value);
    return as_text > (is_quoted ? FIT_NONE : schema_place_fit(place, value));
}

json_t *value_by_schema(Span text, SchemaPlace place) {
    json_t *string = string_of_reply(text);
    json_t *value = string ? value_of_reply(text) : NULL;
    bool is_text = !value || means_text(place, string, value);
    json_decref(is_text ? value : string);
    return is_text ? string : value;
}
