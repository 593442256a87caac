/* Text files as editors save them. */
#ifndef RUNTIME_CLI_TEXT_FILE_H
#define RUNTIME_CLI_TEXT_FILE_H

#include <stddef.h>

/* Reads a file or pipe, or stdin for "-", as UTF-8: a BOM is dropped and UTF-16 is converted. Returns an
 * exit status. *text is NUL-terminated, and the caller frees it, on failure too. */
int text_file_read(const char *path, char **text, size_t *length);

#endif
