#include "runtime/server/store_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "runtime/cli/console.h"

#define TEMPORARY_PREFIX "serve-"
#define DISK_RESERVE (UINT64_C(256) << 20)

enum { MAX_NOTES = 4096, NOTES_BETWEEN_COUNTS = 64, MAX_LISTED = 2 * MAX_NOTES };
enum { ID_DIGITS = 16, ABANDONED_SECONDS = 3600 };

typedef struct {
    StoredId id;
    uint64_t bytes;
    double used;
} Listed;

StoredName stored_name(StoredId id) {
    static const char *const suffixes[] = {"state", "checkpoint", "note", "partial"};
    StoredName name;
    snprintf(name.text, sizeof name.text, "%016" PRIx64 "-%016" PRIx64 ".%s", id.model, id.key,
             suffixes[id.kind]);
    return name;
}

static int open_folder(int parent, const char *name, int flags) {
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
}

DIR *store_list(int folder) {
    int own = open_folder(folder, ".", 0); /* with a position of its own */
    DIR *list = own < 0 ? NULL : fdopendir(own);
    if (!list && own >= 0)
        close(own);
    return list;
}

bool store_list_next(DIR *list, StoredId *id) {
    for (const struct dirent *entry; list && (entry = readdir(list));) {
        if (strlen(entry->d_name) <= (size_t)2 * ID_DIGITS)
            continue;
        id->model = strtoull(entry->d_name, NULL, 16);
        id->key = strtoull(entry->d_name + ID_DIGITS + 1, NULL, 16);
        for (id->kind = 0; id->kind < STORED_KINDS; id->kind++)
            if (strcmp(stored_name(*id).text, entry->d_name) == 0)
                return true;
    }
    return false;
}

static void empty_folder(int folder) {
    DIR *list = store_list(folder);
    for (StoredId id; store_list_next(list, &id);)
        unlinkat(folder, stored_name(id).text, 0);
    if (list)
        closedir(list);
}

/* A temporary folder that nobody has locked was left by a server that was killed. */
static void remove_abandoned_folders(int parent) {
    DIR *list = store_list(parent);
    for (const struct dirent *entry; list && (entry = readdir(list));) {
        if (strncmp(entry->d_name, TEMPORARY_PREFIX, strlen(TEMPORARY_PREFIX)) != 0 ||
            strlen(entry->d_name) != strlen(TEMPORARY_PREFIX "XXXXXX"))
            continue;
        int folder = open_folder(parent, entry->d_name, O_NOFOLLOW);
        if (folder < 0)
            continue;
        if (flock(folder, LOCK_EX | LOCK_NB) == 0) {
            empty_folder(folder);
            unlinkat(parent, entry->d_name, AT_REMOVEDIR);
        }
        close(folder);
    }
    if (list)
        closedir(list);
}

static int make_folders(char *path) {
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    return mkdir(path, 0700) == 0 || errno == EEXIST ? open_folder(AT_FDCWD, path, 0) : -1;
}

/* Under the user's cache, because /tmp is often memory. */
static int make_temporary_folder(char path[PATH_MAX]) {
    const char *base = getenv("XDG_CACHE_HOME"), *below = "";
    if (!base || *base != '/') {
        base = getenv("HOME");
        below = "/.cache";
    }
    int length = snprintf(path, PATH_MAX / 2, "%s%s/offload", base ? base : "", below);
    errno = ENOENT;
    int parent = *path == '/' && base && length < PATH_MAX / 2 ? make_folders(path) : -1;
    if (parent < 0)
        return -1;
    flock(parent, LOCK_EX); /* so that no other server finds the new folder before it is locked */
    remove_abandoned_folders(parent);
    snprintf(path + length, PATH_MAX / 2, "/" TEMPORARY_PREFIX "XXXXXX");
    int folder = mkdtemp(path) ? open_folder(AT_FDCWD, path, 0) : -1, cause = errno;
    if (folder >= 0)
        flock(folder, LOCK_EX);
    close(parent);
    errno = cause;
    return folder;
}

Store *store_open(const char *path, uint64_t limit) {
    Store *store = malloc(sizeof *store);
    if (!store) {
        console_say("out of memory");
        return NULL;
    }
    *store = (Store){.temporary = !path, .limit = limit, .lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(store->path, sizeof store->path, "%s", path ? path : "");
    store->folder = path ? make_folders(store->path) : make_temporary_folder(store->path);
    if (store->folder >= 0 && access(store->path, W_OK) == 0)
        return store;
    console_say("%s: cannot keep conversations there: %s; name a writable folder with --state-dir",
                store->path, strerror(errno));
    store_close(store);
    return NULL;
}

void store_set_model(Store *store, uint64_t state_id) {
    if (store)
        store->model = state_id;
}

void store_close(Store *store) {
    if (store && store->folder >= 0) {
        if (store->temporary) {
            empty_folder(store->folder);
            rmdir(store->path);
        }
        close(store->folder);
    }
    free(store);
}

static size_t list_files(const Store *store, Listed *files) {
    size_t count = 0;
    DIR *list = store_list(store->folder);
    for (StoredId id; count < MAX_LISTED && store_list_next(list, &id);) {
        struct stat facts;
        if (fstatat(store->folder, stored_name(id).text, &facts, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        if (id.kind == STORED_PARTIAL && facts.st_mtime + ABANDONED_SECONDS < time(NULL))
            unlinkat(store->folder, stored_name(id).text, 0);
        else
            files[count++] = (Listed){id, (uint64_t)facts.st_size,
                                      (double)facts.st_mtim.tv_sec + 1e-9 * (double)facts.st_mtim.tv_nsec};
    }
    if (list)
        closedir(list);
    return count;
}

/* Notes come last: each is tiny, and the states are of little use without them. */
static int compare_worth(const void *left, const void *right) {
    const Listed *a = left, *b = right;
    int notes = (a->id.kind == STORED_NOTE) - (b->id.kind == STORED_NOTE);
    return notes ? notes : (a->used > b->used) - (a->used < b->used);
}

static uint64_t usable_bytes(const Store *store, uint64_t held) {
    struct statvfs disk;
    if (fstatvfs(store->folder, &disk) != 0)
        return store->limit;
    uint64_t reachable = held + (uint64_t)disk.f_bavail * disk.f_frsize;
    reachable = reachable > DISK_RESERVE ? reachable - DISK_RESERVE : 0;
    return reachable < store->limit ? reachable : store->limit;
}

static bool remove_least_used(const Store *store, Listed *files, StoredKind kind, uint64_t bytes) {
    static const size_t most[] = {STORE_MAX_STATES, STORE_MAX_STATES, MAX_NOTES, MAX_LISTED};
    size_t count = list_files(store, files), counts[STORED_KINDS] = {0};
    uint64_t held = 0;
    for (size_t i = 0; i < count; i++) {
        held += files[i].bytes;
        counts[files[i].id.kind]++;
    }
    uint64_t usable = usable_bytes(store, held);
    if (bytes > usable) {
        console_say("%s: not saving %s where %s may be used; raise --state-size or free some disk space",
                    store->path, console_size(bytes).text, console_size(usable).text);
        return false;
    }
    counts[kind]++;
    qsort(files, count, sizeof *files, compare_worth);
    for (const Listed *file = files; file < files + count; file++)
        if ((held + bytes > usable || counts[file->id.kind] > most[file->id.kind]) &&
            unlinkat(store->folder, stored_name(file->id).text, 0) == 0) {
            held -= file->bytes;
            counts[file->id.kind]--;
        }
    return true;
}

bool store_make_room(Store *store, StoredKind kind, uint64_t bytes) {
    pthread_mutex_lock(&store->lock);
    bool room = kind == STORED_NOTE && store->notes_written++ % NOTES_BETWEEN_COUNTS != 0;
    Listed *files = room ? NULL : malloc(MAX_LISTED * sizeof *files);
    if (files)
        room = remove_least_used(store, files, kind, bytes);
    free(files);
    pthread_mutex_unlock(&store->lock);
    return room;
}
