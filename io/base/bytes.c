#include "io/base/bytes.h"

#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "io/base/basics.h"

size_t span_find(Span text, Span wanted) {
    const char *found = wanted.length ? memmem(text.data, text.length, wanted.data, wanted.length) : NULL;
    return found ? (size_t)(found - text.data) : text.length;
}

size_t span_find_start(Span text, Span wanted) {
    size_t at = span_find(text, wanted);
    if (at < text.length)
        return at;
    at -= min_u64(text.length, wanted.length);
    while (at < text.length && !span_starts(wanted, span_from(text, at)))
        at++;
    return at;
}

Span span_trim_start(Span text) {
    while (text.length && is_blank(text.data[0]))
        text = span_from(text, 1);
    return text;
}

Span span_trim_end(Span text) {
    while (text.length && is_blank(text.data[text.length - 1]))
        text.length--;
    return text;
}

Status bytes_reserve(Bytes *bytes, size_t extra) {
    if (bytes->data && extra <= bytes->capacity - bytes->length)
        return STATUS_OK;
    size_t capacity = max_u64(max_u64(bytes->length + extra, 2 * bytes->capacity), 64);
    char *data = realloc(bytes->data, capacity);
    if (!data)
        return FAIL_NO_MEMORY();
    bytes->data = data;
    bytes->capacity = capacity;
    return STATUS_OK;
}

Status bytes_append(Bytes *bytes, Span text) {
    TRY(bytes_reserve(bytes, text.length));
    memcpy(bytes->data + bytes->length, text.data, text.length);
    bytes->length += text.length;
    return STATUS_OK;
}

void bytes_drop_start(Bytes *bytes, size_t count) {
    bytes->length -= count;
    if (count)
        memmove(bytes->data, bytes->data + count, bytes->length);
}

Status bytes_append_replacing(Bytes *bytes, Span text, Span from, Span to) {
    for (size_t at = span_find(text, from); at < text.length; at = span_find(text, from)) {
        TRY(bytes_append(bytes, span_slice(text, 0, at)));
        TRY(bytes_append(bytes, to));
        text = span_slice(text, at + from.length, text.length);
    }
    return bytes_append(bytes, text);
}

size_t utf8_first(Span text, int32_t *code) {
    if (text.length && (uint8_t)text.data[0] < 0x80) {
        *code = (uint8_t)text.data[0];
        return 1;
    }
    utf8proc_ssize_t length =
        utf8proc_iterate((const uint8_t *)text.data, (utf8proc_ssize_t)text.length, code);
    return length > 0 ? (size_t)length : 0;
}

size_t utf8_valid_length(Span text) {
    size_t at = 0;
    while (at < text.length) {
        int32_t code;
        size_t step = utf8_first(span_from(text, at), &code);
        if (step == 0)
            break;
        at += step;
    }
    return at;
}

void utf8_copy_escaping(char *to, size_t capacity, Span text) {
    size_t written = 0;
    while (text.length > 0) {
        int32_t code;
        size_t length = utf8_first(text, &code);
        Span piece = span_slice(text, 0, length);
        char escape[sizeof "\\xff"];
        if (length == 0) {
            snprintf(escape, sizeof escape, "\\x%02x", (uint8_t)text.data[0]);
            piece = span_of(escape);
            length = 1;
        }
        if (written + piece.length >= capacity)
            break;
        memcpy(to + written, piece.data, piece.length);
        written += piece.length;
        text = span_from(text, length);
    }
    to[written] = '\0';
}

Span span_without_bom(Span text) {
    Span mark = span_of("\xEF\xBB\xBF");
    return span_starts(text, mark) ? span_from(text, mark.length) : text;
}

const char *utf16_encoding(Span head) {
    enum { SAMPLE_BYTES = 512 };
    if (span_starts(head, span_of("\xFF\xFE")) || span_starts(head, span_of("\xFE\xFF")))
        return "UTF-16";
    /* Without a byte order mark, UTF-16 shows as zeros in every other byte, which no text in UTF-8 has. */
    size_t sample = min_u64(head.length, SAMPLE_BYTES);
    size_t zeros[2] = {0, 0}; /* at even and at odd offsets */
    for (size_t i = 0; i < sample; i++)
        if (head.data[i] == '\0')
            zeros[i % 2]++;
    if (head.length % 2 != 0 || zeros[0] + zeros[1] <= sample / 4)
        return NULL;
    if (zeros[1] > 4 * zeros[0])
        return "UTF-16LE";
    if (zeros[0] > 4 * zeros[1])
        return "UTF-16BE";
    return NULL;
}
