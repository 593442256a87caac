/* The store's files when no folder was named: each is only an open descriptor, and ends with the process. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "runtime/programs/common/unnamed_file.h"
#include "runtime/programs/serve/prefix_cache/store_files.h"

/* Notes are counted only now and then, and some files are still being written. */
enum { MAX_FILES = MAX_NOTES + 2 * STORE_MAX_STATES + 4 * NOTES_BETWEEN_COUNTS };

typedef struct {
    StoredId id;
    int descriptor;
} UnnamedEntry;

typedef struct {
    StoreFiles files;
    pthread_mutex_t lock;
    size_t count;
    UnnamedEntry entries[MAX_FILES];
} Table;

static Table *lock_table(StoreFiles *files) {
    Table *table = (Table *)files;
    pthread_mutex_lock(&table->lock);
    return table;
}

static UnnamedEntry *find_entry(Table *table, StoredId id) {
    for (UnnamedEntry *entry = table->entries; entry < table->entries + table->count; entry++)
        if (entry->id.key == id.key && entry->id.kind == id.kind && entry->id.model == id.model)
            return entry;
    errno = ENOENT;
    return NULL;
}

static bool remove_entry(Table *table, StoredId id) {
    UnnamedEntry *entry = find_entry(table, id);
    if (!entry)
        return false;
    close(entry->descriptor);
    *entry = table->entries[--table->count];
    return true;
}

/* A duplicate would share its position with every other reader. */
static int open_again(int descriptor, int access) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return open(path, access | O_CLOEXEC);
}

static int create_file(StoreFiles *files, StoredId id) {
    Table *table = lock_table(files);
    errno = EMFILE;
    int descriptor = table->count < MAX_FILES ? unnamed_file_create() : -1;
    if (descriptor >= 0) {
        table->entries[table->count++] = (UnnamedEntry){id, descriptor};
        descriptor = open_again(descriptor, O_WRONLY);
    }
    pthread_mutex_unlock(&table->lock);
    return descriptor;
}

static int open_file(StoreFiles *files, StoredId id) {
    Table *table = lock_table(files);
    const UnnamedEntry *entry = find_entry(table, id);
    int descriptor = entry ? open_again(entry->descriptor, O_RDONLY) : -1;
    pthread_mutex_unlock(&table->lock);
    return descriptor;
}

static bool rename_file(StoreFiles *files, StoredId from, StoredId to) {
    Table *table = lock_table(files);
    remove_entry(table, to);
    UnnamedEntry *entry = find_entry(table, from);
    if (entry)
        entry->id = to;
    pthread_mutex_unlock(&table->lock);
    return entry;
}

static bool remove_file(StoreFiles *files, StoredId id) {
    Table *table = lock_table(files);
    bool removed = remove_entry(table, id);
    pthread_mutex_unlock(&table->lock);
    return removed;
}

static size_t list_files(StoreFiles *files, StoredKind kind, Listed *listed, size_t most) {
    Table *table = lock_table(files);
    size_t count = 0;
    for (const UnnamedEntry *entry = table->entries; entry < table->entries + table->count && count < most;
         entry++) {
        struct stat facts;
        if (entry->id.kind == kind && fstat(entry->descriptor, &facts) == 0)
            listed[count++] = listed_file(entry->id, &facts);
    }
    pthread_mutex_unlock(&table->lock);
    return count;
}

static void release(StoreFiles *files) {
    Table *table = (Table *)files;
    for (size_t i = 0; i < table->count; i++)
        close(table->entries[i].descriptor);
    free(table);
}

/* The usual soft limit of 1,024 exists for select(), which the server does not use. Most descriptors must
 * remain for connections and the model's files. */
static size_t affordable_notes(void) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    return limit.rlim_cur / 4 < MAX_NOTES ? limit.rlim_cur / 4 : MAX_NOTES;
}

StoreFiles *store_files_unnamed(void) {
    static const StoreFileOps ops = {.create = create_file,
                                     .open = open_file,
                                     .rename = rename_file,
                                     .remove = remove_file,
                                     .list = list_files,
                                     .release = release};
    Table *table = calloc(1, sizeof *table);
    if (!table)
        return NULL;
    pthread_mutex_init(&table->lock, NULL);
    table->files = (StoreFiles){.ops = &ops, .most_notes = affordable_notes()};
    table->files.folder = unnamed_files_folder(table->files.path);
    return &table->files;
}
