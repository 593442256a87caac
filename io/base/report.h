/* What the library tells the user while it works: one-line notes, progress, and sizes in words. */
#ifndef IO_BASE_REPORT_H
#define IO_BASE_REPORT_H

#include <stdbool.h>
#include <stdint.h>

#include "io/base/error.h"

/* Tells the user one line, given without a newline. It goes to stderr unless a handler is set. */
void report_note(const char *format, ...) PRINTF_LIKE(1);
void report_set_handler(void (*handler)(void *user, const char *line), void *user);

/* The values are those of offload_stage. */
typedef enum { STAGE_DOWNLOAD, STAGE_LOAD, STAGE_PRELOAD, STAGE_PREFILL } Stage;

/* Watches a long job. Either function may be NULL, and so may a pointer to the whole. */
typedef struct {
    void (*progress)(void *user, Stage stage, uint64_t done, uint64_t total);
    bool (*cancel)(void *user);
    void *user;
} Observer;

void observer_progress(const Observer *observer, Stage stage, uint64_t done, uint64_t total);
/* Returns STATUS_CANCELLED once the observer asks to stop. */
Status observer_check(const Observer *observer);

/* A size in words, such as "1.50 GiB". Use it as size_text(bytes).text within one expression. */
typedef struct {
    char text[24];
} SizeText;
SizeText size_text(uint64_t bytes);

#endif
