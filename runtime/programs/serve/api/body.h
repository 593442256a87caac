/* A request's body as JSON, within limits that are checked before any tree is built. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_BODY_H
#define RUNTIME_PROGRAMS_SERVE_API_BODY_H

#include <jansson.h>

#include "runtime/programs/serve/api/problem.h"

enum { BODY_MAX_DEPTH = 64 };

/* Returns an object, or NULL with a problem. `text` is NUL-terminated, and is mended in place where it has
 * what clients send and jansson refuses. The tree, less its strings' text, takes at most `tree_bytes`. */
json_t *body_parse(char *text, size_t length, size_t tree_bytes, Problem *problem);
/* Parses an object or a list, with integers beyond 64 bits quoted as big_integer.h says. NULL on failure. */
json_t *body_load(const char *text, size_t length);

#endif
