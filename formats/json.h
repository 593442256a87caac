/* Reads a model's JSON files. The parsing is that of json_parse. */
#ifndef FORMATS_JSON_H
#define FORMATS_JSON_H

#include <jansson.h>

#include "io/base/json.h"
#include "io/folder.h"

/* The file must hold an object, which the caller releases. */
Status json_read_file(const File *file, json_t **json);
/* STATUS_NOT_FOUND if the folder has no such file. */
Status json_read_named(Folder *folder, const char *name, json_t **json);

#endif
