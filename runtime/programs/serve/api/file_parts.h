/* Text files that a message carries in base64: OpenAI's "file" and "input_file", and Anthropic's "document".
 */
#ifndef RUNTIME_PROGRAMS_SERVE_API_FILE_PARTS_H
#define RUNTIME_PROGRAMS_SERVE_API_FILE_PARTS_H

#include "runtime/programs/serve/api/request.h"

typedef struct {
    const char *name; /* "" if it has none */
    char *text;       /* UTF-8; the caller frees it */
    size_t length;
} TextPart;

/* Decodes a part that is a text file. Returns false for any other part, and after a problem. */
bool file_part_read(Request *request, const json_t *part, TextPart *file);

#endif
