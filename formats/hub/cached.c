/* Lists and deletes the downloads in the cache, whichever program made them. Deleting never follows a link
 * and never guesses: the name must stand for exactly one download. */
#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/hub/cached_files.h"
#include "formats/hub/hub.h"
#include "formats/hub/quant.h"
#include "formats/hub/settings.h"
#include "formats/hub/store.h"
#include "io/base/basics.h"

#define FOLDER_PREFIX "models--"

enum { SPEC_BYTES = PATH_MAX + 256, STAT_BLOCK_BYTES = 512, OPEN_FOLDERS = 16 };

/* Writes what follows the colon in a download's name. It is empty for OTHER_FILES. */
static void download_label(const CachedFiles *cached, size_t index, char label[PATH_MAX]) {
    if (!quant_label(cached->downloads, cached->download_count, index, label))
        snprintf(label, PATH_MAX, "%s", cached->downloads[index]);
}

static void download_spec(const Repository *repository, const CachedFiles *cached, size_t index,
                          char spec[SPEC_BYTES]) {
    char label[PATH_MAX];
    download_label(cached, index, label);
    snprintf(spec, SPEC_BYTES, HUB_SPEC_PREFIX "%s%s%s", repository->settings.repository, *label ? ":" : "",
             label);
}

/* An unfinished file has holes, which take no room. */
static uint64_t file_bytes(const CachedFile *file) {
    uint64_t size = (uint64_t)file->content.st_size;
    if (strcmp(file->download, UNFINISHED_FILES) != 0)
        return size;
    return min_u64(size, (uint64_t)file->content.st_blocks * STAT_BLOCK_BYTES);
}

/* Adds up a download's files. A blob that several revisions share counts once. */
static uint64_t download_bytes(const CachedFiles *cached, const char *download) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < cached->count; i++) {
        const CachedFile *file = &cached->files[i];
        bool counts = strcmp(file->download, download) == 0;
        for (size_t j = 0; j < i && counts; j++)
            if (cached_files_share_content(file, &cached->files[j]) &&
                strcmp(cached->files[j].download, download) == 0)
                counts = false;
        if (counts)
            bytes += file_bytes(file);
    }
    return bytes;
}

/* Reads OWNER/NAME from a folder's name. Returns false for a folder that no spec can name. */
static bool name_repository(const char *folder, HubSettings *settings) {
    if (strncmp(folder, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) != 0)
        return false;
    const char *owner = folder + strlen(FOLDER_PREFIX);
    const char *separator = strstr(owner, "--");
    if (!separator)
        return false;
    int length = snprintf(settings->repository, sizeof settings->repository, "%.*s/%s",
                          (int)(separator - owner), owner, separator + 2);
    return length < (int)sizeof settings->repository;
}

static void list_repository(const Repository *repository,
                            void (*visit)(void *user, const char *name, uint64_t bytes), void *user) {
    CachedFiles cached;
    /* In a cache that several users share, one unreadable folder must not hide the others. */
    if (cached_files_find(repository, &cached) != STATUS_OK)
        report_note("leaving out %s: %s", repository->settings.repository, error_message());
    for (size_t i = 0; i < cached.download_count; i++) {
        char spec[SPEC_BYTES];
        download_spec(repository, &cached, i, spec);
        visit(user, spec, download_bytes(&cached, cached.downloads[i]));
    }
    cached_files_release(&cached);
}

Status hub_list_cached(void (*visit)(void *user, const char *name, uint64_t bytes), void *user) {
    Repository repository = {0};
    TRY(hub_cache_folder(repository.settings.cache));
    struct dirent **entries;
    int count = scandir(repository.settings.cache, &entries, NULL, alphasort);
    if (count < 0)
        return errno == ENOENT ? STATUS_OK : FAIL_SYSTEM(errno, "%s: cannot read", repository.settings.cache);
    for (int i = 0; i < count; i++) {
        if (name_repository(entries[i]->d_name, &repository.settings))
            list_repository(&repository, visit, user);
        free(entries[i]);
    }
    free(entries);
    return STATUS_OK;
}

static Status fail_no_such_download(const Repository *repository, const CachedFiles *cached) {
    if (cached->download_count == 0)
        return FAIL(STATUS_NOT_FOUND, "nothing of %s is in %s", repository->settings.repository,
                    repository->settings.cache);
    error_set("nothing was removed; name one of:");
    for (size_t i = 0; i < cached->download_count; i++) {
        char spec[SPEC_BYTES];
        download_spec(repository, cached, i, spec);
        error_set("%s%s %s", error_message(), i > 0 ? "," : "", spec);
    }
    return STATUS_NOT_FOUND;
}

/* Finds the download that the quant names: by its listed name or its file, and else by its listed name in
 * another case. With no quant, a repository's only download is meant too. */
static Status choose_download(const Repository *repository, const CachedFiles *cached,
                              const char **download) {
    const char *quant = repository->settings.quant;
    size_t near_matches = 0;
    for (size_t i = 0; i < cached->download_count; i++) {
        char label[PATH_MAX];
        download_label(cached, i, label);
        if (strcmp(label, quant) == 0 || strcmp(cached->downloads[i], quant) == 0) {
            *download = cached->downloads[i];
            return STATUS_OK;
        }
        if (!*quant || strcasecmp(label, quant) == 0) {
            *download = cached->downloads[i];
            near_matches++;
        }
    }
    return near_matches == 1 ? STATUS_OK : fail_no_such_download(repository, cached);
}

/* Deletes a file or a link, and adds what that frees. A blob may be a link into the store that
 * huggingface_hub shares between repositories, which keeps its own records and is left alone. */
static Status remove_path(const char *path, uint64_t bytes, uint64_t *freed_bytes) {
    struct stat info;
    if (lstat(path, &info) != 0)
        return errno == ENOENT ? STATUS_OK : FAIL_SYSTEM(errno, "%s: cannot remove", path);
    if (unlink(path) != 0)
        return FAIL_SYSTEM(errno, "%s: cannot remove", path);
    if (S_ISREG(info.st_mode) && info.st_nlink == 1)
        *freed_bytes += bytes;
    return STATUS_OK;
}

static Status remove_unfinished(const Repository *repository, const CachedFile *file, uint64_t *freed_bytes) {
    const char *name = strrchr(file->path, '/') + 1;
    char id[HEADER_WORD_BYTES];
    snprintf(id, sizeof id, "%.*s", (int)strcspn(name, "."), name);
    int lock;
    TRY(store_try_lock(repository, id, &lock));
    if (lock < 0)
        return FAIL(STATUS_IO, "another process is downloading %s; stop it first", file->path);
    Status status = remove_path(file->path, file_bytes(file), freed_bytes);
    close(lock);
    return status;
}

static bool is_used_by_another_download(const CachedFiles *cached, const CachedFile *file) {
    for (size_t i = 0; i < cached->count; i++)
        if (cached_files_share_content(file, &cached->files[i]) &&
            strcmp(cached->files[i].download, file->download) != 0)
            return true;
    return false;
}

/* Deletes the folders between a removed file and its snapshot, as far as they are empty. The snapshot stays,
 * since huggingface_hub calls a cache corrupted if a reference names one that is missing. */
static void remove_empty_parents(const CachedFile *file) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", file->path);
    for (char *slash = strrchr(path, '/'); slash > path + file->root_length; slash = strrchr(path, '/')) {
        *slash = '\0';
        rmdir(path);
    }
}

static Status remove_snapshot_file(const CachedFiles *cached, const CachedFile *file, uint64_t *freed_bytes) {
    /* The blob goes first: after a failure, a broken link is still listed, but a blob with no link is not. */
    if (file->blob && !is_used_by_another_download(cached, file))
        TRY(remove_path(file->blob, file_bytes(file), freed_bytes));
    TRY(remove_path(file->path, file_bytes(file), freed_bytes));
    remove_empty_parents(file);
    return STATUS_OK;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info;
    (void)kind;
    (void)place;
    remove(path);
    return 0;
}

static int remove_if_empty_folder(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info;
    (void)kind;
    (void)place;
    rmdir(path);
    return 0;
}

/* Deletes the records of a repository whose last download has gone. Any blob that remains, such as a config
 * that its user changed, keeps them all; and files that neither program wrote keep the folder. */
static Status remove_empty_repository(const Repository *repository) {
    static const char *const record_folders[] = {"refs", "trees", ".no_exist", ".offload"};
    char path[PATH_MAX];
    TRY(store_path(repository, path, "blobs"));
    if (rmdir(path) != 0 && errno != ENOENT)
        return STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(record_folders); i++) {
        TRY(store_path(repository, path, "%s", record_folders[i]));
        nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    }
    TRY(store_path(repository, path, "%s", ""));
    nftw(path, remove_if_empty_folder, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    return STATUS_OK;
}

static bool is_link(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0 && S_ISLNK(info.st_mode);
}

static Status remove_download(const Repository *repository, const CachedFiles *cached,
                              uint64_t *freed_bytes) {
    const char *download = NULL;
    TRY(choose_download(repository, cached, &download));
    bool has_linked_blobs = false;
    for (size_t i = 0; i < cached->count; i++) {
        const CachedFile *file = &cached->files[i];
        if (strcmp(file->download, download) != 0)
            continue;
        if (file->blob && is_link(file->blob))
            has_linked_blobs = true;
        if (strcmp(download, UNFINISHED_FILES) == 0)
            TRY(remove_unfinished(repository, file, freed_bytes));
        else
            TRY(remove_snapshot_file(cached, file, freed_bytes));
    }
    if (has_linked_blobs)
        report_note("some of the data is in huggingface_hub's shared store; `hf cache prune` frees it");
    return cached->download_count == 1 ? remove_empty_repository(repository) : STATUS_OK;
}

Status hub_remove_cached(const char *spec, uint64_t *freed_bytes) {
    Repository repository = {0};
    *freed_bytes = 0;
    TRY(hub_settings_read(spec, &repository.settings));
    CachedFiles cached;
    Status status = cached_files_find(&repository, &cached);
    if (status == STATUS_OK)
        status = remove_download(&repository, &cached, freed_bytes);
    cached_files_release(&cached);
    if (status != STATUS_OK)
        error_prefix("%s", spec);
    return status;
}
