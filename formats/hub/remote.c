/* A repository as a Folder whose files are read by HTTP range. The folder and its files share one
 * connection and one read-ahead window under a lock; the last of them to close frees those. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/hub/hub.h"
#include "formats/hub/resolve.h"
#include "formats/hub/settings.h"
#include "formats/hub/small_files.h"
#include "formats/hub/store.h"
#include "io/base/basics.h"

/* Parsers read headers in small steps, and each request costs a round trip. */
enum { MIN_WINDOW_BYTES = 64 << 10, MAX_WINDOW_BYTES = 2 << 20 };

typedef struct {
    Folder folder;
    Repository *repository;
    HubPreview *preview; /* may be NULL */
    pthread_mutex_t lock;
    size_t users; /* the folder itself, and its open files */
    Extent held;  /* what the window holds */
    uint8_t *window;
    char path[256];
} RemoteFolder;

typedef struct {
    RemoteFolder *folder;
    RepositoryFile listed;
    char *content; /* of a small file, while it is being read in parts */
    char url[URL_BYTES], shortcut[URL_BYTES];
} RemoteFile;

typedef struct {
    uint8_t *data;
    uint64_t offset;
} Destination;

/* Notes that the folder, or the file `closing`, is no longer used. The last user frees the folder. */
static void release(RemoteFolder *remote, const File *closing) {
    pthread_mutex_lock(&remote->lock);
    if (remote->held.file == closing)
        remote->held = (Extent){0};
    remote->users--;
    bool last = remote->users == 0;
    pthread_mutex_unlock(&remote->lock);
    if (!last)
        return;
    pthread_mutex_destroy(&remote->lock);
    repository_close(remote->repository);
    free(remote->window);
    free(remote);
}

static Status copy_piece(void *user, uint64_t offset, const void *data, size_t size) {
    const Destination *destination = user;
    memcpy(destination->data + (offset - destination->offset), data, size);
    return STATUS_OK;
}

static Status fetch_range(const File *file, uint64_t offset, void *data, size_t size) {
    RemoteFile *state = file->remote_state;
    Destination destination = {data, offset};
    HttpResponse response;
    HttpRequest request = {.kind = HTTP_RANGE,
                           .url = state->url,
                           .offset = offset,
                           .end = offset + size,
                           .file_size = file->size,
                           .write = copy_piece,
                           .user = &destination,
                           .shortcut = state->shortcut};
    Status status = http_fetch(state->folder->repository->http, &request, &response);
    if (response.range_ignored && state->folder->preview)
        state->folder->preview->range_ignored = true;
    if (status != STATUS_OK)
        error_prefix("%s", file->path);
    return status;
}

static Status read_through_window(RemoteFolder *remote, const File *file, uint64_t offset, uint8_t *data,
                                  size_t size) {
    Extent *held = &remote->held;
    while (size > 0) {
        bool same_file = held->file == file;
        if (!same_file || offset < held->offset || offset >= held->offset + held->length) {
            if (size >= MAX_WINDOW_BYTES)
                return fetch_range(file, offset, data, size);
            /* The window doubles for as long as reading goes straight on. */
            bool sequential = same_file && offset == held->offset + held->length;
            uint64_t ahead = sequential ? 2 * held->length : 0;
            ahead = min_u64(max_u64(ahead, max_u64(size, MIN_WINDOW_BYTES)), MAX_WINDOW_BYTES);
            ahead = min_u64(ahead, file->size - offset);
            *held = (Extent){0};
            TRY(fetch_range(file, offset, remote->window, ahead));
            *held = (Extent){.file = (File *)file, .offset = offset, .length = ahead};
        }
        size_t step = min_u64(size, held->offset + held->length - offset);
        memcpy(data, remote->window + (offset - held->offset), step);
        data += step;
        offset += step;
        size -= step;
    }
    return STATUS_OK;
}

/* Only a whole file can be checked, so a small one is never read by range. */
static Status read_small_file(const File *file, uint64_t offset, void *data, size_t size) {
    RemoteFile *state = file->remote_state;
    const Repository *repository = state->folder->repository;
    const RepositoryFile *listed = &state->listed;
    if (size == file->size)
        return repository_blame(repository, listed->name, small_file_fetch(repository, listed, data));
    Status status = STATUS_OK;
    if (!state->content) {
        state->content = malloc(file->size);
        status = state->content ? small_file_fetch(repository, listed, state->content) : FAIL_NO_MEMORY();
    }
    if (status == STATUS_OK)
        memcpy(data, state->content + offset, size);
    if (status != STATUS_OK || offset + size == file->size) {
        free(state->content);
        state->content = NULL;
    }
    return repository_blame(repository, listed->name, status);
}

static Status read_remote(const File *file, uint64_t offset, void *data, size_t size) {
    const RemoteFile *state = file->remote_state;
    RemoteFolder *remote = state->folder;
    pthread_mutex_lock(&remote->lock);
    Status status = is_small_file(&state->listed) ? read_small_file(file, offset, data, size)
                                                  : read_through_window(remote, file, offset, data, size);
    pthread_mutex_unlock(&remote->lock);
    return status;
}

static void close_remote(File *file) {
    RemoteFile *state = file->remote_state;
    release(state->folder, file);
    free(state->content);
    free(state);
}

static Status open_locked(RemoteFolder *remote, const char *name, File **file) {
    static const RemoteFileOps ops = {.read = read_remote, .close = close_remote};
    char path[PATH_MAX];
    RepositoryFile found;
    TRY(repository_find(remote->repository, name, &found));
    if (!found.name)
        return FAIL(STATUS_NOT_FOUND, "%s/%s: no such file", remote->path, name);
    if (store_locate(remote->repository, &found, path))
        return file_open(path, file);
    RemoteFile *state = calloc(1, sizeof *state);
    if (!state)
        return FAIL_NO_MEMORY();
    state->folder = remote;
    state->listed = found;
    snprintf(path, sizeof path, "%s/%s", remote->path, name);
    Status status = repository_url(remote->repository, name, state->url);
    if (status == STATUS_OK)
        status = file_open_remote(path, found.size, &ops, state, file);
    if (status == STATUS_OK)
        remote->users++;
    else
        free(state);
    return status;
}

static Status open_in_folder(Folder *folder, const char *name, File **file) {
    RemoteFolder *remote = (RemoteFolder *)folder;
    pthread_mutex_lock(&remote->lock);
    Status status = open_locked(remote, name, file);
    pthread_mutex_unlock(&remote->lock);
    return status;
}

static void close_folder(Folder *folder) {
    release((RemoteFolder *)folder, NULL);
}

/* On success the folder owns the repository. */
static Status open_remote_folder(Repository *repository, HubPreview *preview, Folder **folder) {
    RemoteFolder *remote = malloc(sizeof *remote);
    uint8_t *window = malloc(MAX_WINDOW_BYTES);
    if (!remote || !window) {
        free(remote);
        free(window);
        return FAIL_NO_MEMORY();
    }
    *remote = (RemoteFolder){
        .folder = {.path = remote->path, .open_file = open_in_folder, .close = close_folder},
        .repository = repository,
        .preview = preview,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .users = 1,
        .window = window,
    };
    snprintf(remote->path, sizeof remote->path, HUB_SPEC_PREFIX "%s", repository->settings.repository);
    *folder = &remote->folder;
    return STATUS_OK;
}

static Status open_snapshot(const Repository *repository, Folder **folder) {
    char path[PATH_MAX];
    TRY(store_snapshot_path(repository, NULL, path));
    return folder_open_local(path, folder);
}

Status hub_open_preview(const char *spec, HubPreview *preview, Folder **folder, char **gguf_name) {
    Repository *repository;
    *folder = NULL;
    *gguf_name = NULL;
    TRY(repository_resolve(spec, preview ? preview->observer : NULL, &repository));
    Status status = repository->http ? open_remote_folder(repository, preview, folder)
                                     : open_snapshot(repository, folder);
    if (status == STATUS_OK) {
        *gguf_name = repository->gguf;
        repository->gguf = NULL;
    }
    if (status != STATUS_OK || !repository->http)
        repository_close(repository);
    return status;
}

Status hub_open_remote(const char *spec, Folder **folder, char **gguf_name) {
    return hub_open_preview(spec, NULL, folder, gguf_name);
}
