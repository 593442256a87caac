/* The one way in which the library and the programs parse JSON: jansson's parser, made safe to call when
 * memory is short, and the repairs of what people send and jansson refuses. */
#ifndef IO_BASE_JSON_H
#define IO_BASE_JSON_H

#include <jansson.h>

#include "io/base/error.h"

/* Parses strict JSON, with jansson's `flags`. Bad syntax is STATUS_DAMAGED, and the message gives the place.
 * *json is NULL on failure; otherwise the caller releases it. */
Status json_load_text(const char *text, size_t length, size_t flags, json_t **json);

/* Parses an object or a list as Python writes it and editors save it: a BOM is skipped, and REPAIR_PYTHON is
 * applied. `name` is for messages. */
Status json_parse(const char *name, const char *text, size_t length, json_t **json);
/* Parses a value of any type with REPAIR_BIG_INTEGERS. On failure it sets the error and returns NULL. */
json_t *json_parse_exactly(const char *text, size_t length);

typedef enum {
    REPAIR_BIG_INTEGERS, /* Integers beyond 64 bits are quoted, as big_integer.h describes. */
    REPAIR_PYTHON,       /* Such integers become huge reals, and NaN and Infinity become null. */
} JsonRepair;

/* Writes a repaired copy of the text, and returns its length. With `to` NULL it only measures. */
size_t json_repair(char *to, const char *text, size_t length, JsonRepair repair);
/* Replaces the escape of half a UTF-16 surrogate pair with that of U+FFFD, in place. JavaScript clients that
 * shorten a text can cut a pair in two. */
void json_repair_surrogates(char *text, size_t length);

/* Returns the length of the string that `text` opens, with its quotes, or `length` if it is not closed. */
size_t json_quoted_length(const char *text, size_t length);

#endif
