#include "formats/hub/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/hub/small_files.h"
#include "io/base/json.h"
#include "io/file.h"

enum { LISTING_VERSION = 1, MAX_RECORDED = 256, MAX_FOLDER_DEPTH = 8 };
#define LOCK_POLL_SECONDS 0.1

static Status join_path(const Repository *repository, const char *area, const char *tail,
                        char path[PATH_MAX]) {
    const char *owner = repository->settings.repository;
    const char *slash = strchr(owner, '/');
    if (snprintf(path, PATH_MAX, "%s/%smodels--%.*s--%s/%s", repository->settings.cache, area,
                 (int)(slash - owner), owner, slash + 1, tail) >= PATH_MAX)
        return FAIL_SYSTEM(ENAMETOOLONG, "%s", path);
    return STATUS_OK;
}

Status store_path(const Repository *repository, char path[PATH_MAX], const char *format, ...) {
    char tail[PATH_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(tail, sizeof tail, format, args);
    va_end(args);
    return join_path(repository, "", tail, path);
}

Status store_snapshot_path(const Repository *repository, const char *name, char path[PATH_MAX]) {
    return store_path(repository, path, "snapshots/%s%s%s", repository->commit, name ? "/" : "",
                      name ? name : "");
}

/* Weights were checked when they came, and are too large to check at every start. */
static bool holds_file(const char *path, const RepositoryFile *file) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) && (uint64_t)info.st_size == file->size &&
           (!is_small_file(file) || small_file_is_intact(file, path));
}

bool store_has_link(const Repository *repository, const RepositoryFile *file) {
    char path[PATH_MAX];
    return store_snapshot_path(repository, file->name, path) == STATUS_OK && holds_file(path, file);
}

bool store_locate(const Repository *repository, const RepositoryFile *file, char path[PATH_MAX]) {
    if (store_has_link(repository, file))
        return store_snapshot_path(repository, file->name, path) == STATUS_OK;
    return file->id && store_path(repository, path, "blobs/%s", file->id) == STATUS_OK &&
           holds_file(path, file);
}

/* A holder may remove the lock file as it leaves, and a lock on a removed file guards nothing. Where the
 * file system has no locks, the checksum still guards the content. */
static bool try_lock(int fd, const char *path) {
    struct stat held;
    struct stat named;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK && errno != EINTR;
    return fstat(fd, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}

Status store_try_lock(const Repository *repository, const char *id, int *fd) {
    char path[PATH_MAX];
    char name[HEADER_WORD_BYTES + 8];
    snprintf(name, sizeof name, "%s.lock", id);
    TRY(join_path(repository, ".locks/", name, path));
    TRY(make_parent_folders(path));
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*fd < 0)
        return FAIL_SYSTEM(errno, "%s: cannot create the lock", path);
    if (!try_lock(*fd, path)) {
        close(*fd);
        *fd = -1;
    }
    return STATUS_OK;
}

Status store_lock(const Repository *repository, const RepositoryFile *file, const Observer *observer,
                  int *fd) {
    TRY(store_try_lock(repository, file->id, fd));
    if (*fd < 0)
        report_note("waiting for another process that is downloading %s", file->name);
    while (*fd < 0) {
        TRY(hub_pause(observer, LOCK_POLL_SECONDS));
        TRY(store_try_lock(repository, file->id, fd));
    }
    return STATUS_OK;
}

Status store_write_at(int fd, const char *path, uint64_t offset, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (count >= 0)
            done += (size_t)count;
        else if (errno != EINTR)
            return FAIL_SYSTEM(errno, "%s: cannot write", path);
    }
    return STATUS_OK;
}

Status store_link(const Repository *repository, const RepositoryFile *file) {
    char link[PATH_MAX];
    char blob[PATH_MAX];
    char target[PATH_MAX] = "../../";
    TRY(store_snapshot_path(repository, file->name, link));
    TRY(store_path(repository, blob, "blobs/%s", file->id));
    TRY(make_parent_folders(link));
    char *end = target + strlen(target);
    for (const char *slash = strchr(file->name, '/'); slash; slash = strchr(slash + 1, '/'))
        end = stpcpy(end, "../");
    sprintf(end, "blobs/%s", file->id);
    unlink(link);
    if (symlink(target, link) == 0)
        return STATUS_OK;
    /* exFAT and some network shares have no links: there the snapshot holds the file itself. */
    if ((errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS) && rename(blob, link) == 0)
        return STATUS_OK;
    return FAIL_SYSTEM(errno, "%s: cannot create the link", link);
}

static Status write_small_file(const char *path, const char *text) {
    TRY(make_parent_folders(path));
    return file_replace(path, text, strlen(text));
}

Status store_record(const Repository *repository) {
    char path[PATH_MAX];
    TRY(store_path(repository, path, ".offload/%s.json", repository->commit));
    json_t *listing = json_pack("{sisbsO}", "version", LISTING_VERSION, "listed", repository->listed, "files",
                                repository->files);
    char *text = listing ? json_dumps(listing, JSON_COMPACT) : NULL;
    Status status = text ? write_small_file(path, text) : FAIL_NO_MEMORY();
    free(text);
    json_decref(listing);
    if (status != STATUS_OK || !repository->is_main)
        return status;
    TRY(store_path(repository, path, "refs/main"));
    return write_small_file(path, repository->commit);
}

Status store_read_json(const char *path, json_t **json) {
    File *file;
    char *text;
    TRY(file_open(path, &file));
    Status status = file_read_all(file, MAX_JSON_BYTES, &text);
    if (status == STATUS_OK)
        status = json_load_text(text, file->size, 0, json);
    free(text);
    file_close(file);
    return status;
}

bool store_read_main(const Repository *repository, char commit[COMMIT_DIGITS + 1]) {
    char path[PATH_MAX];
    File *file;
    memset(commit, 0, COMMIT_DIGITS + 1);
    if (store_path(repository, path, "refs/main") != STATUS_OK || file_open(path, &file) != STATUS_OK)
        return false;
    bool found = file_read(file, 0, commit, COMMIT_DIGITS) == STATUS_OK && is_hex_word(commit, COMMIT_DIGITS);
    file_close(file);
    return found;
}

static Status add_saved_files(Repository *repository, json_t *files) {
    const char *name;
    json_t *entry;
    json_object_foreach(files, name, entry) {
        if (json_is_null(entry) && json_object_set(repository->files, name, entry) != 0)
            return FAIL_NO_MEMORY();
        if (json_is_object(entry) && is_plain_path(name))
            TRY(repository_add(repository, name, (uint64_t)json_integer_value(json_object_get(entry, "size")),
                               json_string_value(json_object_get(entry, "id"))));
    }
    return STATUS_OK;
}

Status store_load_listing(Repository *repository) {
    char path[PATH_MAX];
    TRY(store_path(repository, path, ".offload/%s.json", repository->commit));
    json_t *listing;
    json_t *files;
    TRY(store_read_json(path, &listing));
    int version;
    int listed;
    Status status = FAIL(STATUS_NOT_FOUND, "%s: no usable list of files", path);
    if (json_unpack(listing, "{sisbso}", "version", &version, "listed", &listed, "files", &files) == 0 &&
        version == LISTING_VERSION) {
        repository->listed = listed;
        status = add_saved_files(repository, files);
    }
    json_decref(listing);
    return status;
}

/* Adds what lies at `path`, whose first `skip` bytes are the snapshot's folder. */
static Status add_tree(Repository *repository, const char *path, size_t skip, int depth) {
    struct stat info;
    if (stat(path, &info) == 0 && S_ISREG(info.st_mode) && depth > 0)
        return repository_add(repository, path + skip, (uint64_t)info.st_size, NULL);
    DIR *folder = depth < MAX_FOLDER_DEPTH ? opendir(path) : NULL;
    if (!folder)
        return STATUS_OK;
    Status status = STATUS_OK;
    for (const struct dirent *entry = readdir(folder); entry && status == STATUS_OK;
         entry = readdir(folder)) {
        char child[PATH_MAX];
        if (is_plain_path(entry->d_name) &&
            snprintf(child, sizeof child, "%s/%s", path, entry->d_name) < PATH_MAX)
            status = add_tree(repository, child, skip, depth + 1);
    }
    closedir(folder);
    return status;
}

Status store_list_snapshot(Repository *repository) {
    char path[PATH_MAX];
    TRY(store_snapshot_path(repository, NULL, path));
    repository->listed = true;
    return add_tree(repository, path, strlen(path) + 1, 0);
}

typedef struct {
    char commit[COMMIT_DIGITS + 1];
    time_t saved;
} SavedListing;

static int latest_first(const void *a, const void *b) {
    const SavedListing *first = a;
    const SavedListing *second = b;
    if (first->saved == second->saved)
        return 0;
    return first->saved > second->saved ? -1 : 1;
}

bool store_try_recorded(Repository *repository, bool (*accept)(Repository *repository, const char *commit)) {
    char path[PATH_MAX];
    DIR *folder = store_path(repository, path, ".offload") == STATUS_OK ? opendir(path) : NULL;
    if (!folder)
        return false;
    SavedListing recorded[MAX_RECORDED];
    size_t count = 0;
    for (const struct dirent *entry = readdir(folder); entry && count < MAX_RECORDED;
         entry = readdir(folder)) {
        struct stat info;
        snprintf(recorded[count].commit, COMMIT_DIGITS + 1, "%.*s", COMMIT_DIGITS, entry->d_name);
        if (!is_hex_word(recorded[count].commit, COMMIT_DIGITS) ||
            fstatat(dirfd(folder), entry->d_name, &info, 0) != 0)
            continue;
        recorded[count].saved = info.st_mtime;
        count++;
    }
    closedir(folder);
    qsort(recorded, count, sizeof *recorded, latest_first);
    for (size_t i = 0; i < count; i++)
        if (accept(repository, recorded[i].commit))
            return true;
    return false;
}
