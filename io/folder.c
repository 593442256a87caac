/* Opens files by name in a folder, and implements the kind of folder that is on a local disk. */
#include "io/folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Folder folder;
    char path[];
} LocalFolder;

static Status open_local_file(Folder *folder, const char *name, File **file) {
    size_t length = strlen(folder->path);
    const char *separator = length == 0 || folder->path[length - 1] == '/' ? "" : "/";
    char *path;
    if (asprintf(&path, "%s%s%s", folder->path, separator, name) < 0)
        return FAIL_NO_MEMORY();
    Status status = file_open(path, file);
    free(path);
    return status;
}

static void close_local(Folder *folder) {
    free(folder);
}

Status folder_open_local(const char *path, Folder **folder) {
    size_t size = strlen(path) + 1;
    LocalFolder *local = malloc(sizeof *local + size);
    if (!local)
        return FAIL_NO_MEMORY();
    memcpy(local->path, path, size);
    local->folder = (Folder){.path = local->path, .open_file = open_local_file, .close = close_local};
    *folder = &local->folder;
    return STATUS_OK;
}

bool name_stays_inside(const char *name) {
    if (*name == '\0' || *name == '/')
        return false;
    for (const char *part = name; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && part[0] == '.' && part[1] == '.')
            return false;
        part += length;
    }
    return true;
}

Status folder_open_file(Folder *folder, const char *name, File **file) {
    *file = NULL;
    if (!name_stays_inside(name))
        return FAIL(STATUS_DAMAGED, "%s: the name '%s' points outside the folder", folder->path, name);
    return folder->open_file(folder, name, file);
}

void folder_close(Folder *folder) {
    if (folder)
        folder->close(folder);
}
