#include "io/base/report.h"

#include <stdarg.h>
#include <stdio.h>

static void (*note_handler)(void *user, const char *line);
static void *note_user;

void report_note(const char *format, ...) {
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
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
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    unsigned unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    SizeText size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit == 0 ? 0 : unit < 3 ? 1 : 2, value, units[unit]);
    return size;
}
