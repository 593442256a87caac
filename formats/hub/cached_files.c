#include "formats/hub/cached_files.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/hub/quant.h"
#include "formats/hub/store.h"

static bool is_same_inode(const struct stat *first, const struct stat *second) {
    return first->st_dev == second->st_dev && first->st_ino == second->st_ino;
}

bool cached_files_share_content(const CachedFile *first, const CachedFile *second) {
    return S_ISREG(first->content.st_mode) && is_same_inode(&first->content, &second->content);
}

/* `blob` may be NULL. */
static Status add_file(CachedFiles *cached, const char *path, size_t root_length, const char *download,
                       const char *blob) {
    if (cached->count == cached->capacity) {
        size_t capacity = 2 * cached->capacity + 16;
        CachedFile *larger = realloc(cached->files, capacity * sizeof *larger);
        if (!larger)
            return FAIL_NO_MEMORY();
        cached->files = larger;
        cached->capacity = capacity;
    }
    CachedFile *file = &cached->files[cached->count];
    cached->count++;
    *file = (CachedFile){.path = strdup(path),
                         .download = strdup(download),
                         .blob = blob ? strdup(blob) : NULL,
                         .root_length = root_length};
    if (stat(path, &file->content) != 0)
        file->content = (struct stat){0};
    bool copied = file->path && file->download && (file->blob || !blob);
    return copied ? STATUS_OK : FAIL_NO_MEMORY();
}

/* Returns whether `path` is a link to one of the repository's own blobs, and if so writes the blob's path. */
static bool find_blob(const Repository *repository, const char *path, char blob[PATH_MAX]) {
    char target[PATH_MAX] = "";
    if (readlink(path, target, sizeof target - 1) < 0)
        return false;
    const char *slash = strrchr(target, '/');
    struct stat linked;
    struct stat named;
    return slash && store_path(repository, blob, "blobs/%s", slash + 1) == STATUS_OK &&
           stat(path, &linked) == 0 && stat(blob, &named) == 0 && S_ISREG(named.st_mode) &&
           is_same_inode(&linked, &named);
}

static Status add_snapshot_file(const Repository *repository, CachedFiles *cached, const char *path,
                                size_t root_length) {
    const char *name = path + root_length + 1;
    char download[PATH_MAX] = OTHER_FILES;
    GgufName gguf;
    bool is_gguf = gguf_name_parse(name, &gguf);
    if (is_gguf && gguf.part > 1)
        gguf_part_name(&gguf, 1, download, sizeof download);
    else if (is_gguf)
        snprintf(download, sizeof download, "%s", name);
    char blob[PATH_MAX];
    bool has_blob = find_blob(repository, path, blob);
    return add_file(cached, path, root_length, download, has_blob ? blob : NULL);
}

/* Adds the files under a folder, without following links to folders. `root_length` is 0 for the folder that
 * holds the snapshots. */
static Status add_snapshots(const Repository *repository, CachedFiles *cached, const char *path,
                            size_t root_length) {
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT ? STATUS_OK : FAIL_SYSTEM(errno, "%s: cannot read", path);
    Status status = STATUS_OK;
    for (const struct dirent *entry = readdir(folder); entry && status == STATUS_OK;
         entry = readdir(folder)) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0)
            continue;
        char child[PATH_MAX];
        int length = snprintf(child, sizeof child, "%s/%s", path, entry->d_name);
        struct stat info;
        if (length >= PATH_MAX)
            status = FAIL_SYSTEM(ENAMETOOLONG, "%s", path);
        else if (lstat(child, &info) != 0)
            status = FAIL_SYSTEM(errno, "%s: cannot read", child);
        else if (S_ISDIR(info.st_mode))
            status = add_snapshots(repository, cached, child, root_length ? root_length : (size_t)length);
        else if (root_length > 0)
            status = add_snapshot_file(repository, cached, child, root_length);
    }
    closedir(folder);
    return status;
}

static Status add_unfinished(const Repository *repository, CachedFiles *cached) {
    char path[PATH_MAX];
    TRY(store_path(repository, path, "blobs"));
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT ? STATUS_OK : FAIL_SYSTEM(errno, "%s: cannot read", path);
    Status status = STATUS_OK;
    for (const struct dirent *entry = readdir(folder); entry && status == STATUS_OK;
         entry = readdir(folder)) {
        const char *ending = strrchr(entry->d_name, '.');
        if (!ending || strcmp(ending, ".incomplete") != 0)
            continue;
        status = store_path(repository, path, "blobs/%s", entry->d_name);
        if (status == STATUS_OK)
            status = add_file(cached, path, 0, UNFINISHED_FILES, NULL);
    }
    closedir(folder);
    return status;
}

static int by_download(const void *a, const void *b) {
    const CachedFile *first = a;
    const CachedFile *second = b;
    return strcmp(first->download, second->download);
}

Status cached_files_find(const Repository *repository, CachedFiles *cached) {
    char snapshots[PATH_MAX];
    *cached = (CachedFiles){0};
    TRY(store_path(repository, snapshots, "snapshots"));
    TRY(add_snapshots(repository, cached, snapshots, 0));
    TRY(add_unfinished(repository, cached));
    if (cached->count == 0)
        return STATUS_OK;
    qsort(cached->files, cached->count, sizeof *cached->files, by_download);
    cached->downloads = calloc(cached->count, sizeof *cached->downloads);
    if (!cached->downloads)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < cached->count; i++) {
        if (i > 0 && by_download(&cached->files[i - 1], &cached->files[i]) == 0)
            continue;
        cached->downloads[cached->download_count] = cached->files[i].download;
        cached->download_count++;
    }
    return STATUS_OK;
}

void cached_files_release(CachedFiles *cached) {
    for (size_t i = 0; i < cached->count; i++) {
        free(cached->files[i].path);
        free(cached->files[i].download);
        free(cached->files[i].blob);
    }
    free(cached->files);
    free(cached->downloads);
}
