/* The store's folder: its files' names, and keeping it within its limits. */
#ifndef RUNTIME_SERVER_STORE_FOLDER_H
#define RUNTIME_SERVER_STORE_FOLDER_H

#include <dirent.h>
#include <limits.h>
#include <pthread.h>

#include "runtime/server/store.h"

struct Store {
    char path[PATH_MAX];
    int folder;
    bool temporary;
    uint64_t limit, model;
    pthread_mutex_t lock; /* held while making room */
    unsigned notes_written;
};

typedef struct {
    StoredKind kind;
    uint64_t model, key;
} StoredId;

typedef struct {
    char text[48];
} StoredName;

StoredName stored_name(StoredId id);
/* NULL if it cannot be read. */
DIR *store_list(int folder);
/* Passes over the files that are not ours. */
bool store_list_next(DIR *list, StoredId *id);
/* For one more file. Returns false, having said why, if it cannot fit. */
bool store_make_room(Store *store, StoredKind kind, uint64_t bytes);

#endif
