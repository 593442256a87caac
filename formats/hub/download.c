/* Brings the files that a model needs into the cache. A blob gets its name only once it is whole, checked
 * and on disk, so a name in the cache can be trusted after a crash. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/hub/hub.h"
#include "formats/hub/ranges.h"
#include "formats/hub/resolve.h"
#include "formats/hub/small_files.h"
#include "formats/hub/store.h"

typedef struct {
    Repository *repository;
    const Observer *observer;
    RepositoryFile file;  /* the one that is being fetched */
    uint64_t total_bytes; /* of the files that were missing */
    uint64_t done_bytes;  /* of those before the current one */
} Download;

/* Turns the progress of one file into that of the whole download, whose end download_needed reports. */
static void show_file_progress(void *user, Stage stage, uint64_t done, uint64_t total) {
    (void)total;
    const Download *download = user;
    if (download->done_bytes + done < download->total_bytes)
        observer_progress(download->observer, stage, download->done_bytes + done, download->total_bytes);
}

static bool is_cancelled(void *user) {
    const Download *download = user;
    return observer_check(download->observer) != STATUS_OK;
}

/* Completes the partial file, and empties it again if it fails its check. */
static Status fill_and_check(Download *download, PartialFile *partial) {
    const RepositoryFile *file = &download->file;
    Observer file_observer = {.progress = show_file_progress, .cancel = is_cancelled, .user = download};
    char url[URL_BYTES];
    char digest[SHA256_HEX_DIGITS + 1];
    TRY(repository_url(download->repository, file->name, url));
    TRY(ranges_fetch(download->repository->http, url, partial, &file_observer, digest));
    if (!is_hex_word(file->id, SHA256_HEX_DIGITS) || strcmp(digest, file->id) == 0)
        return STATUS_OK;
    TRY(partial_clear(partial));
    return FAIL(STATUS_DAMAGED, "what arrived has the SHA-256 %s, not %s, and was discarded; try again",
                digest, file->id);
}

static Status complete_partial(Download *download, PartialFile *partial) {
    TRY(partial_open(partial));
    bool resumed = partial_received_bytes(partial) > 0;
    Status status = fill_and_check(download, partial);
    bool discarded = status == STATUS_DAMAGED && partial_received_bytes(partial) == 0;
    if (resumed && discarded) {
        report_note("the resumed %s failed its check; fetching it from the start", download->file.name);
        status = fill_and_check(download, partial);
    }
    if (status == STATUS_OK)
        return partial_commit(partial);
    if (partial_received_bytes(partial) == 0)
        partial_remove(partial);
    return status;
}

static Status fetch_large_blob(Download *download) {
    PartialFile partial;
    Status status = partial_find(download->repository, &download->file, &partial);
    if (status == STATUS_OK)
        status = complete_partial(download, &partial);
    partial_release(&partial);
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
        status = is_small_file(file) ? fetch_small_blob(repository, file) : fetch_large_blob(download);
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

/* Finds how many bytes of a file an earlier run has left. */
static Status find_resumable_bytes(const Repository *repository, const RepositoryFile *file,
                                   uint64_t *bytes) {
    *bytes = 0;
    if (is_small_file(file))
        return STATUS_OK;
    PartialFile partial;
    Status status = partial_find(repository, file, &partial);
    if (status == STATUS_OK)
        *bytes = partial_received_bytes(&partial);
    partial_release(&partial);
    return status;
}

/* Adds up what is missing, checks that the disk has room for it, and tells the user. */
static Status plan_download(Download *download) {
    Repository *repository = download->repository;
    uint64_t to_fetch = 0;
    char path[PATH_MAX];
    for (size_t i = 0; i < json_array_size(repository->needed); i++) {
        RepositoryFile file;
        TRY(repository_needed_file(repository, i, &file));
        if (store_locate(repository, &file, path))
            continue;
        uint64_t resumable;
        TRY(find_resumable_bytes(repository, &file, &resumable));
        download->total_bytes += file.size;
        to_fetch += file.size - resumable;
    }
    TRY(repository_blame(repository, NULL, check_space(repository, to_fetch)));
    /* huggingface_hub calls a repository without this folder corrupted, as an interrupted one would be. */
    TRY(store_path(repository, path, "snapshots/"));
    TRY(make_parent_folders(path));
    if (download->total_bytes > 0) {
        report_note("downloading %s of %s into %s", size_text(to_fetch).text, repository->settings.repository,
                    repository->settings.cache);
        observer_progress(download->observer, STAGE_DOWNLOAD, 0, download->total_bytes);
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
        bool was_missing = !store_locate(repository, &download.file, path);
        TRY(repository_blame(repository, download.file.name, fetch_file(&download)));
        if (was_missing)
            download.done_bytes += download.file.size;
    }
    if (download.total_bytes > 0)
        observer_progress(observer, STAGE_DOWNLOAD, download.total_bytes, download.total_bytes);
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
    repository_close(repository);
    TRY(status);
    *path = strdup(result);
    return *path ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status download_draft_head(Repository *repository, const Observer *observer) {
    RepositoryFile head;
    TRY(repository_find_draft_head(repository, &head));
    if (!head.name)
        return STATUS_OK;
    json_array_clear(repository->needed);
    if (json_array_append_new(repository->needed, json_string_nocheck(head.name)) != 0)
        return FAIL_NO_MEMORY();
    return download_needed(repository, observer);
}

Status hub_download_draft_head(const char *spec, const Observer *observer) {
    Repository *repository;
    TRY(repository_resolve(spec, observer, &repository));
    Status status = repository->http ? download_draft_head(repository, observer) : STATUS_OK;
    repository_close(repository);
    return status;
}
