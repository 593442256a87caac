/* The store's files in a folder. The folder is the only index, so servers may share one. */
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/programs/common/unnamed_file.h"
#include "runtime/programs/serve/prefix_cache/store_files.h"

enum { ID_DIGITS = 16 };

StoredName stored_name(StoredId id) {
    static const char *const suffixes[] = {"state", "checkpoint", "note", "partial"};
    StoredName name;
    snprintf(name.text, sizeof name.text, "%016" PRIx64 "-%016" PRIx64 ".%s", id.model, id.key,
             suffixes[id.kind]);
    return name;
}

static int create_file(StoreFiles *files, StoredId id) {
    return openat(files->folder, stored_name(id).text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

static int open_file(StoreFiles *files, StoredId id) {
    return openat(files->folder, stored_name(id).text, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
}

static bool rename_file(StoreFiles *files, StoredId from, StoredId to) {
    return renameat(files->folder, stored_name(from).text, files->folder, stored_name(to).text) == 0;
}

static bool remove_file(StoreFiles *files, StoredId id) {
    return unlinkat(files->folder, stored_name(id).text, 0) == 0;
}

static bool read_name(const char *name, StoredKind kind, StoredId *id) {
    if (strlen(name) <= (size_t)2 * ID_DIGITS)
        return false;
    *id = (StoredId){
        .kind = kind, .model = strtoull(name, NULL, 16), .key = strtoull(name + ID_DIGITS + 1, NULL, 16)};
    return strcmp(stored_name(*id).text, name) == 0;
}

static size_t list_files(StoreFiles *files, StoredKind kind, Listed *listed, size_t most) {
    int own = openat(files->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC); /* with a position of its own */
    DIR *list = own < 0 ? NULL : fdopendir(own);
    if (!list) {
        if (own >= 0)
            close(own);
        return 0;
    }
    size_t count = 0;
    for (const struct dirent *entry = readdir(list); entry && count < most; entry = readdir(list)) {
        StoredId id;
        struct stat facts;
        if (read_name(entry->d_name, kind, &id) &&
            fstatat(files->folder, entry->d_name, &facts, AT_SYMLINK_NOFOLLOW) == 0)
            listed[count++] = listed_file(id, &facts);
    }
    closedir(list);
    return count;
}

static void release(StoreFiles *files) {
    free(files);
}

StoreFiles *store_files_in_folder(const char *path) {
    static const StoreFileOps ops = {.create = create_file,
                                     .open = open_file,
                                     .rename = rename_file,
                                     .remove = remove_file,
                                     .list = list_files,
                                     .release = release};
    StoreFiles *files = malloc(sizeof *files);
    if (!files)
        return NULL;
    *files = (StoreFiles){.ops = &ops, .most_notes = MAX_NOTES};
    snprintf(files->path, sizeof files->path, "%s", path);
    files->folder = private_folder_open(files->path);
    return files;
}
