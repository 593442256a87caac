/* Keeps the store within its limits. */
#include <stdlib.h>
#include <time.h>

#include "io/base/basics.h"
#include "io/base/disk.h"
#include "io/base/report.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/prefix_cache/store_files.h"

/* The store leaves this much of the disk free for everything else. */
#define DISK_RESERVE (256 * MIB)

enum { MAX_LISTED = 2 * MAX_NOTES, ABANDONED_SECONDS = 3600 };

/* Orders files for removal, the least recently used first. Notes come last: each is tiny, and the states are
 * of little use without them. */
static int compare_worth(const void *left, const void *right) {
    const Listed *a = left;
    const Listed *b = right;
    bool a_is_note = a->id.kind == STORED_NOTE;
    bool b_is_note = b->id.kind == STORED_NOTE;
    if (a_is_note != b_is_note)
        return a_is_note ? 1 : -1;
    if (a->used == b->used)
        return 0;
    return a->used < b->used ? -1 : 1;
}

static uint64_t usable_bytes(const StoreFiles *files, uint64_t limit, uint64_t held) {
    uint64_t free_bytes;
    if (!disk_free_bytes(files->folder, &free_bytes))
        return limit;
    return min_u64(subtract(held + free_bytes, DISK_RESERVE), limit);
}

/* A server that was killed may have left a file half written. */
static void remove_abandoned(StoreFiles *files, Listed *listed) {
    size_t count = files->ops->list(files, STORED_PARTIAL, listed, MAX_LISTED);
    for (size_t i = 0; i < count; i++)
        if (listed[i].used + ABANDONED_SECONDS < (double)time(NULL))
            files->ops->remove(files, listed[i].id);
}

static bool remove_least_used(StoreFiles *files, Listed *listed, uint64_t limit, StoredKind kind,
                              uint64_t bytes) {
    const size_t most[] = {STORE_MAX_STATES, STORE_MAX_STATES, files->most_notes, MAX_LISTED};
    size_t count = 0;
    size_t counts[STORED_KINDS];
    for (StoredKind each = 0; each < STORED_KINDS; each++) {
        counts[each] = files->ops->list(files, each, listed + count, MAX_LISTED - count);
        count += counts[each];
    }
    uint64_t held = 0;
    for (size_t i = 0; i < count; i++)
        held += listed[i].bytes;
    uint64_t usable = usable_bytes(files, limit, held);
    if (bytes > usable) {
        console_say("%s: not saving %s where %s may be used; raise --state-size or free some disk space",
                    files->path, size_text(bytes).text, size_text(usable).text);
        return false;
    }
    counts[kind]++;
    qsort(listed, count, sizeof *listed, compare_worth);
    for (const Listed *file = listed; file < listed + count; file++)
        if ((held + bytes > usable || counts[file->id.kind] > most[file->id.kind]) &&
            files->ops->remove(files, file->id)) {
            held -= file->bytes;
            counts[file->id.kind]--;
        }
    return true;
}

bool store_files_make_room(StoreFiles *files, uint64_t limit, StoredKind kind, uint64_t bytes) {
    Listed *listed = malloc(MAX_LISTED * sizeof *listed);
    if (!listed)
        return false;
    remove_abandoned(files, listed);
    bool room = remove_least_used(files, listed, limit, kind, bytes);
    free(listed);
    return room;
}
