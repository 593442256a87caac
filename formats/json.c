#include "formats/json.h"

#include <stdlib.h>

#include "io/base/basics.h"

#define JSON_FILE_LIMIT (256 * MIB)

Status json_read_file(const File *file, json_t **json) {
    char *text;
    *json = NULL;
    TRY(file_read_all(file, JSON_FILE_LIMIT, &text));
    Status status = json_parse(file->path, text, file->size, json);
    free(text);
    if (status == STATUS_OK && !json_is_object(*json)) {
        json_decref(*json);
        *json = NULL;
        return FAIL(STATUS_DAMAGED, "%s: holds a JSON list where an object is expected", file->path);
    }
    return status;
}

Status json_read_named(Folder *folder, const char *name, json_t **json) {
    File *file;
    *json = NULL;
    TRY(folder_open_file(folder, name, &file));
    Status status = json_read_file(file, json);
    file_close(file);
    return status;
}
