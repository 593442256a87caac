/* jansson's parser, made safe to call when memory is short. The library parses JSON in no other way. */
#ifndef FORMATS_JSON_LOAD_H
#define FORMATS_JSON_LOAD_H

#include <jansson.h>

#include "io/base/error.h"

/* `flags` are jansson's. Bad syntax is STATUS_DAMAGED, with the line. *json is NULL on failure; otherwise
 * the caller releases it. */
Status json_load_text(const char *text, size_t length, size_t flags, json_t **json);

#endif
