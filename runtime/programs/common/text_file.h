/* Reads text files in the encodings that editors save them in. */
#ifndef RUNTIME_PROGRAMS_COMMON_TEXT_FILE_H
#define RUNTIME_PROGRAMS_COMMON_TEXT_FILE_H

#include <stddef.h>

/* Reads a file or pipe, or stdin for "-", as UTF-8: a BOM is dropped and UTF-16 is converted. Returns an
 * exit status. *text is NUL-terminated, and the caller frees it, on failure too. */
int text_file_read(const char *path, char **text, size_t *length);
/* Does the same for a file that is in memory. */
int text_decode(void *bytes, size_t size, char **text, size_t *length);

/* Sees each piece of a long text as it arrives, except the last. Any status but EXIT_DONE ends the reading.
 */
typedef int TextCheck(void *user, const char *piece, size_t length);
int text_file_read_checked(const char *path, TextCheck *check, void *user, char **text, size_t *length);

#endif
