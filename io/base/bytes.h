/* Views of text, a growing byte buffer, and UTF-8. */
#ifndef IO_BASE_BYTES_H
#define IO_BASE_BYTES_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "io/base/error.h"

typedef struct {
    const char *data;
    size_t length;
} Span;

static inline Span span_of(const char *text) {
    return (Span){text, strlen(text)};
}

static inline Span span_of_json(const json_t *string) {
    return json_is_string(string) ? (Span){json_string_value(string), json_string_length(string)}
                                  : span_of("");
}

static inline Span span_slice(Span span, size_t start, size_t end) {
    return (Span){span.data + start, end - start};
}

static inline bool span_starts(Span span, Span prefix) {
    return span.length >= prefix.length && memcmp(span.data, prefix.data, prefix.length) == 0;
}

static inline bool span_equal(Span a, Span b) {
    return a.length == b.length && span_starts(a, b);
}

static inline Span span_from(Span span, size_t start) {
    return span_slice(span, start, span.length);
}

static inline bool span_ends(Span span, Span suffix) {
    return span.length >= suffix.length && span_starts(span_from(span, span.length - suffix.length), suffix);
}

static inline bool is_blank(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Returns the offset at which `wanted` first occurs, or text.length if it does not. */
size_t span_find(Span text, Span wanted);
/* Like span_find, but also finds a beginning of `wanted` with which the text ends. */
size_t span_find_start(Span text, Span wanted);
Span span_trim_start(Span text);
Span span_trim_end(Span text);

static inline Span span_trim(Span text) {
    return span_trim_start(span_trim_end(text));
}

typedef struct {
    char *data;
    size_t length, capacity;
} Bytes;

static inline Span bytes_span(const Bytes *bytes) {
    return (Span){bytes->data ? bytes->data : "", bytes->length};
}

Status bytes_reserve(Bytes *bytes, size_t extra);
Status bytes_append(Bytes *bytes, Span text);
void bytes_drop_start(Bytes *bytes, size_t count);
Status bytes_append_replacing(Bytes *bytes, Span text, Span from, Span to);
/* Decodes the first character into *code. Returns its length in bytes, or 0 if it is not valid UTF-8. */
size_t utf8_first(Span text, int32_t *code);
/* Returns the length of the longest prefix that is valid UTF-8. */
size_t utf8_valid_length(Span text);
/* Copies as many whole characters as fit, and a NUL. A byte that is not valid UTF-8 is written as \xNN. */
void utf8_copy_escaping(char *to, size_t capacity, Span text);
/* Returns the text without the byte order mark with which some editors open a file in UTF-8. */
Span span_without_bom(Span text);
/* Returns iconv's name for the encoding if a file that starts with `head` is in UTF-16, and otherwise NULL.
 */
const char *utf16_encoding(Span head);

#endif
