/* The two places where the store's files can lie: in a folder that the user named, or with no names at all.
 * Any thread may call these functions. */
#ifndef RUNTIME_PROGRAMS_SERVE_PREFIX_CACHE_STORE_FILES_H
#define RUNTIME_PROGRAMS_SERVE_PREFIX_CACHE_STORE_FILES_H

#include <limits.h>
#include <sys/stat.h>

#include "runtime/programs/serve/prefix_cache/store.h"

enum { MAX_NOTES = 4096, NOTES_BETWEEN_COUNTS = 64 };

typedef struct {
    StoredId id;
    uint64_t bytes;
    double used; /* in Unix seconds */
} Listed;

typedef struct StoreFiles StoreFiles;

typedef struct {
    /* Both return a descriptor with a position of its own, or -1 with errno set. */
    int (*create)(StoreFiles *files, StoredId id);
    int (*open)(StoreFiles *files, StoredId id);
    bool (*rename)(StoreFiles *files, StoredId from, StoredId to);
    bool (*remove)(StoreFiles *files, StoredId id);
    /* Returns how many it wrote. */
    size_t (*list)(StoreFiles *files, StoredKind kind, Listed *listed, size_t most);
    void (*release)(StoreFiles *files);
} StoreFileOps;

struct StoreFiles {
    const StoreFileOps *ops;
    char path[PATH_MAX]; /* of the folder, for messages */
    int folder;
    size_t most_notes;
};

/* These return NULL if memory ran out. `folder` is -1, with errno set, if it cannot be used. */
StoreFiles *store_files_in_folder(const char *path);
StoreFiles *store_files_unnamed(void);

typedef struct {
    char text[48];
} StoredName;

StoredName stored_name(StoredId id);

static inline Listed listed_file(StoredId id, const struct stat *facts) {
    return (Listed){.id = id,
                    .bytes = (uint64_t)facts->st_size,
                    .used = (double)facts->st_mtim.tv_sec + 1e-9 * (double)facts->st_mtim.tv_nsec};
}

/* Removes what was used longest ago, to make room for one more file within `limit` bytes. Returns false,
 * having said why, if it cannot fit. One thread at a time calls this. */
bool store_files_make_room(StoreFiles *files, uint64_t limit, StoredKind kind, uint64_t bytes);

#endif
