/* Brings the files that a model needs into the cache. A blob gets its name only once it is whole, checked
 * and on disk, so a name in the cache can be trusted after a crash. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/hub/hub.h"
#include "formats/hub/resolve.h"
#include "formats/hub/sha256.h"
#include "formats/hub/small_files.h"
#include "formats/hub/store.h"
#include "io/base/basics.h"

enum { REHASH_BYTES = 64 * 1024 };
#define PROGRESS_SECONDS 0.1

typedef struct {
    Repository *repository;
    const Observer *observer;
    uint64_t done, total; /* over the files that were missing; `done` leaves out the current one */
    double last_progress;
    /* The current file. */
    RepositoryFile file;
    char partial[PATH_MAX];
    int fd;
    Sha256 hash;
} Download;

static bool has_checksum(const RepositoryFile *file) {
    return is_hex_word(file->id, SHA256_HEX_DIGITS);
}

static Status partial_path(const Repository *repository, const RepositoryFile *file, char path[PATH_MAX]) {
    return store_path(repository, path, "blobs/%s.incomplete", file->id);
}

/* What an earlier run left is kept only if a checksum will vouch for it. */
static uint64_t resumable_bytes(const RepositoryFile *file, const char *partial) {
    struct stat info;
    bool usable = has_checksum(file) && !is_small_file(file) && stat(partial, &info) == 0 &&
                  (uint64_t)info.st_size <= file->size;
    return usable ? (uint64_t)info.st_size : 0;
}

static void take_bytes(Download *download, const void *data, size_t size) {
    sha256_add(&download->hash, data, size);
    double now = clock_seconds();
    uint64_t done = download->done + download->hash.length;
    if (now - download->last_progress >= PROGRESS_SECONDS && done < download->total) {
        download->last_progress = now;
        observer_progress(download->observer, STAGE_DOWNLOAD, done, download->total);
    }
}

static Status start_over(Download *download) {
    sha256_start(&download->hash);
    return ftruncate(download->fd, 0) == 0 ? STATUS_OK
                                           : FAIL_SYSTEM(errno, "%s: cannot write", download->partial);
}

static Status write_piece(void *user, uint64_t offset, const void *data, size_t size) {
    Download *download = user;
    if (offset == 0)
        TRY(start_over(download));
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(download->fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (count >= 0)
            done += (size_t)count;
        else if (errno != EINTR)
            return FAIL_SYSTEM(errno, "%s: cannot write", download->partial);
    }
    take_bytes(download, data, size);
    return observer_check(download->observer);
}

static Status hash_kept_bytes(Download *download, uint64_t kept) {
    char buffer[REHASH_BYTES];
    File partial = {.path = download->partial, .size = kept, .fd = download->fd, .direct_fd = -1};
    sha256_start(&download->hash);
    while (download->hash.length < kept) {
        size_t size = min_u64(sizeof buffer, kept - download->hash.length);
        TRY(file_read(&partial, download->hash.length, buffer, size));
        take_bytes(download, buffer, size);
        TRY(observer_check(download->observer));
    }
    return STATUS_OK;
}

static Status fetch_from(Download *download, uint64_t kept) {
    const RepositoryFile *file = &download->file;
    char url[URL_BYTES], digest[SHA256_HEX_DIGITS + 1];
    HttpResponse response;
    HttpRequest request = {.kind = HTTP_RESUME,
                           .url = url,
                           .offset = kept,
                           .end = file->size,
                           .file_size = file->size,
                           .write = write_piece,
                           .user = download};
    TRY(repository_url(download->repository, file->name, url));
    TRY(kept ? hash_kept_bytes(download, kept) : start_over(download));
    if (kept < file->size)
        TRY(http_fetch(download->repository->http, &request, &response));
    sha256_finish(&download->hash, digest);
    if (!has_checksum(file) || strcmp(digest, file->id) == 0)
        return STATUS_OK;
    TRY(start_over(download));
    return FAIL(STATUS_DAMAGED, "what arrived has the SHA-256 %s, not %s, and was discarded; try again",
                digest, file->id);
}

static Status fetch_blob(Download *download) {
    char blob[PATH_MAX];
    TRY(store_path(download->repository, blob, "blobs/%s", download->file.id));
    TRY(partial_path(download->repository, &download->file, download->partial));
    download->fd = open(download->partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (download->fd < 0)
        return FAIL_SYSTEM(errno, "%s: cannot write", download->partial);
    uint64_t kept = resumable_bytes(&download->file, download->partial);
    Status status = fetch_from(download, kept);
    if (status == STATUS_DAMAGED && kept > 0) {
        report_note("the resumed %s failed its check; fetching it from the start", download->file.name);
        status = fetch_from(download, 0);
    }
    if (status == STATUS_OK && (fsync(download->fd) != 0 || rename(download->partial, blob) != 0))
        status = FAIL_SYSTEM(errno, "%s: cannot write", blob);
    if (status != STATUS_OK && lseek(download->fd, 0, SEEK_END) == 0)
        unlink(download->partial);
    close(download->fd);
    return status;
}

/* The cached file may differ because its user has edited it, so it is kept. */
static Status set_changed_blob_aside(const RepositoryFile *file, const char *blob) {
    char aside[PATH_MAX + 16];
    snprintf(aside, sizeof aside, "%s.changed", blob);
    if (rename(blob, aside) == 0)
        report_note("the cached %s differed from the hub's, and was fetched again; the old one is now %s",
                    file->name, aside);
    else if (errno != ENOENT)
        return FAIL_SYSTEM(errno, "%s: cannot write", aside);
    return STATUS_OK;
}

static Status fetch_small_blob(const Repository *repository, const RepositoryFile *file) {
    char blob[PATH_MAX];
    TRY(store_path(repository, blob, "blobs/%s", file->id));
    char *data = malloc(file->size + 1);
    Status status = data ? small_file_fetch(repository, file, data) : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        status = set_changed_blob_aside(file, blob);
    if (status == STATUS_OK)
        status = file_replace(blob, data, file->size);
    free(data);
    return status;
}

static Status fetch_file(Download *download) {
    const Repository *repository = download->repository;
    const RepositoryFile *file = &download->file;
    char path[PATH_MAX];
    int lock;
    TRY(store_lock(repository, file, download->observer, &lock));
    /* Whoever held the lock may have done the work. */
    Status status = STATUS_OK;
    if (!store_locate(repository, file, path))
        status = is_small_file(file) ? fetch_small_blob(repository, file) : fetch_blob(download);
    if (status == STATUS_OK && !store_has_link(repository, file))
        status = store_link(repository, file);
    close(lock);
    return status;
}

static Status check_space(const Repository *repository, uint64_t bytes) {
    char blobs[PATH_MAX];
    TRY(store_path(repository, blobs, "blobs/"));
    if (make_parent_folders(blobs) != STATUS_OK)
        return FAIL(STATUS_IO, "%s; set HF_HOME to a folder that you may write", error_message());
    int folder = open(blobs, O_PATH | O_CLOEXEC);
    if (folder < 0)
        return FAIL_SYSTEM(errno, "%s: cannot open", blobs);
    uint64_t free_bytes;
    bool known = disk_free_bytes(folder, &free_bytes);
    close(folder);
    if (!known || free_bytes >= bytes)
        return STATUS_OK;
    return FAIL(STATUS_IO,
                "the download needs %s, but %s has %s free; make room, or set HF_HOME to a larger disk",
                size_text(bytes).text, repository->settings.cache, size_text(free_bytes).text);
}

static Status plan_download(Download *download) {
    Repository *repository = download->repository;
    uint64_t to_fetch = 0;
    for (size_t i = 0; i < json_array_size(repository->needed); i++) {
        RepositoryFile file;
        char path[PATH_MAX];
        TRY(repository_needed_file(repository, i, &file));
        if (store_locate(repository, &file, path))
            continue;
        TRY(partial_path(repository, &file, path));
        download->total += file.size;
        to_fetch += file.size - resumable_bytes(&file, path);
    }
    TRY(repository_blame(repository, NULL, check_space(repository, to_fetch)));
    if (download->total > 0) {
        report_note("downloading %s of %s into %s", size_text(to_fetch).text, repository->settings.repository,
                    repository->settings.cache);
        observer_progress(download->observer, STAGE_DOWNLOAD, 0, download->total);
    }
    return STATUS_OK;
}

static Status download_needed(Repository *repository, const Observer *observer) {
    Download download = {.repository = repository, .observer = observer};
    TRY(plan_download(&download));
    for (size_t i = 0; i < json_array_size(repository->needed); i++) {
        char path[PATH_MAX];
        TRY(repository_needed_file(repository, i, &download.file));
        if (store_has_link(repository, &download.file))
            continue;
        bool counted = !store_locate(repository, &download.file, path);
        TRY(repository_blame(repository, download.file.name, fetch_file(&download)));
        download.done += counted ? download.file.size : 0;
    }
    if (download.total > 0)
        observer_progress(observer, STAGE_DOWNLOAD, download.total, download.total);
    return store_record(repository);
}

Status hub_download(const char *spec, const Observer *observer, char **path) {
    Repository *repository;
    char result[PATH_MAX];
    *path = NULL;
    TRY(repository_resolve(spec, observer, &repository));
    Status status = repository->http ? download_needed(repository, observer) : STATUS_OK;
    if (status == STATUS_OK)
        status = store_snapshot_path(repository, repository->gguf, result);
    if (status == STATUS_OK && !(*path = strdup(result)))
        status = FAIL_NO_MEMORY();
    repository_close(repository);
    return status;
}
