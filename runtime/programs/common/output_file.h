/* A file that a flag names for output. Functions that return an int return an exit status, having said what
 * failed. An Output with no path is valid, and every function passes over it. */
#ifndef RUNTIME_PROGRAMS_COMMON_OUTPUT_FILE_H
#define RUNTIME_PROGRAMS_COMMON_OUTPUT_FILE_H

#include <stdbool.h>
#include <stdio.h>

typedef struct {
    const char *path;
    FILE *stream;
    bool replaces; /* otherwise it is a pipe, a device or an inherited stream, and is only added to */
    bool created;
    bool started;
} Output;

/* Opens it early, to fail early, but leaves what it holds until output_start. Refuses a model file. */
int output_open(const char *path, Output *output);
/* Refuses the output if it would replace the file at `path` under any name. `path` may be NULL, or "-" for
 * stdin. `role` says what that file is. */
int output_protect(const Output *output, const char *path, const char *role);
/* Empties a file that is to be replaced. */
int output_start(Output *output);
/* Removes a file that was created but never started. */
int output_close(const Output *output);

#endif
