/* The Hugging Face cache on disk, laid out and locked as huggingface_hub does it:
 *
 *   models--OWNER--NAME/blobs/ID                 a file's content; see partial.h for while it arrives
 *   models--OWNER--NAME/snapshots/COMMIT/NAME    a relative link to the blob
 *   models--OWNER--NAME/refs/main                a commit
 *   models--OWNER--NAME/.offload/COMMIT.json     ours alone: the revision's list of files
 *   .locks/models--OWNER--NAME/ID.lock           held with flock while the blob is written */
#ifndef FORMATS_HUB_STORE_H
#define FORMATS_HUB_STORE_H

#include "formats/hub/repository.h"

enum { MAX_JSON_BYTES = 128 << 20 };

/* Writes a path under the repository's folder. */
Status store_path(const Repository *repository, char path[PATH_MAX], const char *format, ...) PRINTF_LIKE(3);
/* A NULL `name` gives the snapshot's folder. */
Status store_snapshot_path(const Repository *repository, const char *name, char path[PATH_MAX]);

/* Returns whether the snapshot has the file, with the right size and, if it is small, the right content. */
bool store_has_link(const Repository *repository, const RepositoryFile *file);
/* The same, but a blob that is not in the snapshot counts too. Gives the path at which it was found. */
bool store_locate(const Repository *repository, const RepositoryFile *file, char path[PATH_MAX]);

/* Waits for any other process that is fetching this blob. Closing *fd releases the lock. */
Status store_lock(const Repository *repository, const RepositoryFile *file, const Observer *observer,
                  int *fd);
/* The same without waiting: *fd is -1 if another process holds the lock. */
Status store_try_lock(const Repository *repository, const char *id, int *fd);
/* Writes all `size` bytes at `offset`. `path` is for the error message. */
Status store_write_at(int fd, const char *path, uint64_t offset, const void *data, size_t size);
/* Enters the file's blob in the snapshot. */
Status store_link(const Repository *repository, const RepositoryFile *file);
/* Saves the list of files and, for the main branch, the reference: from now on no network is needed. */
Status store_record(const Repository *repository);

/* The caller releases *json. */
Status store_read_json(const char *path, json_t **json);
/* Reads the commit that refs/main names. Returns false if there is none. */
bool store_read_main(const Repository *repository, char commit[COMMIT_DIGITS + 1]);
/* Fills in the files of the repository's commit from its saved list. */
Status store_load_listing(Repository *repository);
/* The same from what its snapshot holds, which gives no ids. */
Status store_list_snapshot(Repository *repository);
/* Calls `accept` for each commit that has a saved list, the latest first, until it returns true. */
bool store_try_recorded(Repository *repository, bool (*accept)(Repository *repository, const char *commit));

#endif
