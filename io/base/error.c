#include "io/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "io/base/bytes.h"
#include "io/base/shortage.h"

enum { MESSAGE_BYTES = 1536 };

static _Thread_local char message[MESSAGE_BYTES];
static _Thread_local uint64_t shortages;

/* Sets the message, followed by `tail` unless that is NULL. It formats into a copy, since the arguments may
 * point into the current message. They may also hold a damaged file's bytes, or be cut inside a character, so
 * the result is made valid UTF-8. */
__attribute__((format(printf, 2, 0))) static void compose(const char *tail, const char *format,
                                                          va_list args) {
    char text[MESSAGE_BYTES];
    int length = vsnprintf(text, sizeof text, format, args);
    if (tail && length >= 0 && length < MESSAGE_BYTES)
        snprintf(text + length, sizeof text - (size_t)length, ": %.1400s", tail);
    utf8_copy_escaping(message, sizeof message, span_of(text));
}

const char *error_message(void) {
    return message;
}

void error_set(const char *format, ...) {
    va_list args;
    va_start(args, format);
    compose(NULL, format, args);
    va_end(args);
    if (span_starts(span_of(message), span_of("out of memory")))
        shortage_note();
}

void error_prefix(const char *format, ...) {
    va_list args;
    va_start(args, format);
    compose(message, format, args);
    va_end(args);
}

void error_set_system(int number, const char *format, ...) {
    char buffer[128];
    va_list args;
    va_start(args, format);
    compose(strerror_r(number, buffer, sizeof buffer), format, args);
    va_end(args);
}

void shortage_note(void) {
    shortages++;
}

uint64_t shortage_count(void) {
    return shortages;
}

Status unless_short_of_memory(uint64_t earlier, Status status) {
    if (shortages == earlier || status == STATUS_NO_MEMORY)
        return status;
    return FAIL(STATUS_NO_MEMORY, "out of memory");
}
