/* JSON as Python writes it, and as editors save it. */
#ifndef FORMATS_JSON_H
#define FORMATS_JSON_H

#include <jansson.h>

#include "io/folder.h"

/* Accepts a BOM, reads NaN and Infinity as null, and integers beyond 64 bits as huge reals.
 * `name` is for messages. The caller releases *json. */
Status json_parse(const char *name, const char *text, size_t length, json_t **json);
/* Strict JSON of any type, in which integers beyond 64 bits are quoted as big_integer.h says. NULL if the
 * text is not that. */
json_t *json_parse_exactly(const char *text, size_t length);
/* The file must hold an object. */
Status json_read_file(const File *file, json_t **json);
/* STATUS_NOT_FOUND if the folder has no such file. */
Status json_read_named(Folder *folder, const char *name, json_t **json);

#endif
