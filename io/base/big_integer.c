#include "io/base/big_integer.h"

#include <stdbool.h>
#include <string.h>

enum { TAG_LENGTH = sizeof BIG_INTEGER_TAG - 1 };

/* Counts how many of the first bytes of the text are among `bytes`. */
static size_t run_of(const char *text, size_t length, const char *bytes) {
    size_t run = 0;
    while (run < length && text[run] != '\0' && strchr(bytes, text[run]))
        run++;
    return run;
}

bool is_big_integer(Span number) {
    bool negative = span_starts(number, span_of("-"));
    Span digits = span_from(number, negative ? 1 : 0);
    Span largest = span_of(negative ? "9223372036854775808" : "9223372036854775807");
    if (digits.length < largest.length || digits.data[0] == '0' ||
        run_of(digits.data, digits.length, "0123456789") < digits.length)
        return false;
    return digits.length > largest.length || memcmp(digits.data, largest.data, digits.length) > 0;
}

/* Moves the bytes from `start` to `end` down to `written`, and returns where they now end. */
static size_t keep(char *text, char *flags, size_t written, size_t start, size_t end) {
    memmove(text + written, text + start, end - start);
    if (flags)
        memmove(flags + written, flags + start, end - start);
    return written + end - start;
}

size_t big_integers_unquote(char *text, char *flags, size_t length) {
    size_t written = 0;
    size_t read = 0;
    for (const char *tag; (tag = memmem(text + read, length - read, BIG_INTEGER_TAG, TAG_LENGTH));) {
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
    if (length <= TAG_LENGTH || memcmp(text, BIG_INTEGER_TAG, TAG_LENGTH) != 0)
        return NULL;
    return is_big_integer((Span){text + TAG_LENGTH, length - TAG_LENGTH}) ? text + TAG_LENGTH : NULL;
}
