#include "io/base/big_integer.h"

#include <stdbool.h>
#include <string.h>

static const char TAG[] = "big-integer-5d1c7e93b0a4:";
enum { TAG_LENGTH = sizeof TAG - 1 };

static size_t run_of(const char *text, size_t length, const char *bytes) {
    size_t run = 0;
    while (run < length && text[run] != '\0' && strchr(bytes, text[run]))
        run++;
    return run;
}

static bool is_big(const char *number, size_t length) {
    bool negative = number[0] == '-';
    const char *largest = negative ? "-9223372036854775808" : "9223372036854775807";
    size_t sign = negative ? 1 : 0;
    if (length < strlen(largest) || number[sign] == '0' ||
        run_of(number + sign, length - sign, "0123456789") < length - sign)
        return false;
    return length > strlen(largest) || memcmp(number, largest, length) > 0;
}

static size_t string_length(const char *text, size_t length) {
    size_t end = 1;
    while (end < length && text[end] != '"')
        end += text[end] == '\\' ? 2 : 1;
    return end < length ? end + 1 : length;
}

static size_t put(char *to, size_t at, const char *piece, size_t length) {
    if (to)
        memcpy(to + at, piece, length);
    return at + length;
}

size_t big_integers_quote(char *to, const char *text, size_t length) {
    size_t written = 0;
    for (size_t at = 0; at < length;) {
        size_t number = run_of(text + at, length - at, "+-.eE0123456789");
        size_t size = number > 0 ? number : 1;
        if (text[at] == '"')
            size = string_length(text + at, length - at);
        bool big = number > 0 && is_big(text + at, number);
        if (big)
            written = put(to, put(to, written, "\"", 1), TAG, TAG_LENGTH);
        written = put(to, written, text + at, size);
        if (big)
            written = put(to, written, "\"", 1);
        at += size;
    }
    return written;
}

static size_t keep(char *text, char *flags, size_t written, size_t start, size_t end) {
    memmove(text + written, text + start, end - start);
    if (flags)
        memmove(flags + written, flags + start, end - start);
    return written + end - start;
}

size_t big_integers_unquote(char *text, char *flags, size_t length) {
    size_t written = 0;
    size_t read = 0;
    for (const char *tag; (tag = memmem(text + read, length - read, TAG, TAG_LENGTH));) {
        size_t start = (size_t)(tag - text);
        size_t digits = start + TAG_LENGTH;
        size_t end = digits + run_of(text + digits, length - digits, "-0123456789");
        /* A template may have printed it as JSON, as Python does, or bare. */
        bool quoted = start > read && end < length && text[start - 1] == text[end] &&
                      (text[end] == '"' || text[end] == '\'');
        written = keep(text, flags, written, read, quoted ? start - 1 : start);
        written = keep(text, flags, written, digits, end);
        read = quoted ? end + 1 : end;
    }
    return keep(text, flags, written, read, length);
}

const char *big_integer_digits(const json_t *value) {
    size_t length = json_string_length(value);
    const char *text = json_string_value(value);
    if (length <= TAG_LENGTH || memcmp(text, TAG, TAG_LENGTH) != 0)
        return NULL;
    return is_big(text + TAG_LENGTH, length - TAG_LENGTH) ? text + TAG_LENGTH : NULL;
}
