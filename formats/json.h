/* Reads a model's JSON files. The parsing is that of json_parse. */
#ifndef FORMATS_JSON_H
#define FORMATS_JSON_H

#include <jansson.h>

#include "io/base/json.h"
#include "io/folder.h"

/* Parses a file, which must hold an object. The caller releases it. */
Status json_read_file(const File *file, json_t **json);
/* Does the same for a file of a folder. Returns STATUS_NOT_FOUND if there is no such file. */
Status json_read_named(Folder *folder, const char *name, json_t **json);

#endif
