#include "io/base/report.h"

#include <stdarg.h>
#include <stdio.h>

#include "io/base/bytes.h"

enum { NOTE_BYTES = 1024 };

static void (*note_handler)(void *user, const char *line);
static void *note_user;

void report_note(const char *format, ...) {
    char text[NOTE_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    char line[NOTE_BYTES];
    utf8_copy_escaping(line, sizeof line, span_of(text));
    if (note_handler)
        note_handler(note_user, line);
    else
        fprintf(stderr, "offload: %s\n", line);
}

void report_set_handler(void (*handler)(void *user, const char *line), void *user) {
    note_handler = handler;
    note_user = user;
}

void observer_progress(const Observer *observer, Stage stage, uint64_t done, uint64_t total) {
    if (observer && observer->progress)
        observer->progress(observer->user, stage, done, total);
}

Status observer_check(const Observer *observer) {
    if (observer && observer->cancel && observer->cancel(observer->user))
        return FAIL(STATUS_CANCELLED, "cancelled");
    return STATUS_OK;
}

SizeText size_text(uint64_t bytes) {
    static const struct {
        const char *name;
        int decimals;
    } units[] = {{"bytes", 0}, {"KiB", 1}, {"MiB", 1}, {"GiB", 2}, {"TiB", 2}, {"PiB", 2}, {"EiB", 2}};
    double value = (double)bytes;
    unsigned unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    SizeText size;
    snprintf(size.text, sizeof size.text, "%.*f %s", units[unit].decimals, value, units[unit].name);
    return size;
}
