/* How the programs talk on stderr: notes, errors, a progress line, and Ctrl-C. */
#ifndef RUNTIME_PROGRAMS_COMMON_CONSOLE_H
#define RUNTIME_PROGRAMS_COMMON_CONSOLE_H

#include "runtime/offload.h"

enum { EXIT_DONE, EXIT_FAILED, EXIT_USAGE };

/* Routes the library's notes through the console, and turns a closed pipe into a write error. */
void console_start(const char *program);
/* Prints one line, after the program's name. */
void console_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* These print the line, and evaluate to the exit status that goes with it. */
#define CONSOLE_FAIL(...) (console_say(__VA_ARGS__), EXIT_FAILED)
#define CONSOLE_USAGE(...) (console_say(__VA_ARGS__), EXIT_USAGE)
/* Returns the exit status for a library call's result, having said what failed. */
int console_check(offload_status status);
/* Flushes stdout. Returns `status`, or EXIT_FAILED if some output could not be written. */
int console_finish(int status);

/* A terminal gets one line that updates; a log gets a line every few seconds. */
offload_progress_fn console_progress;
void console_end_progress(void);

/* From now on the first Ctrl-C or SIGTERM only makes console_interrupted true. */
void console_catch_interrupts(void);
offload_cancel_fn console_interrupted;
/* Forgets a Ctrl-C, and catches the next. Returns false after a SIGTERM or SIGHUP, which is not forgotten. */
bool console_forgive_interrupt(void);
/* Dies of the signal that was caught, if there was one, so that a shell sees why. */
void console_honour_interrupt(void);

/* Holds a time such as "1.5 min". Use as console_duration(seconds).text within one expression. */
typedef struct {
    char text[32];
} ConsoleText;
ConsoleText console_duration(double seconds);

#endif
