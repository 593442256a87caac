/* A host on which a simulated run does not depend on how fast or busy the machine is. Each __wrap_ function
 * replaces the library's own. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/queue/backend.h"
#include "runtime/memory_watch.h"

enum { NANOSECONDS_PER_READING = 10000, NANOSECONDS_PER_SECOND = 1000000000 };

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
__typeof__(clock_gettime) __wrap_clock_gettime;
__typeof__(memory_watch_start) __wrap_memory_watch_start;
__typeof__(uring_backend_create) __wrap_uring_backend_create;
/* NOLINTEND(bugprone-reserved-identifier) */

/* The clock moves only when it is read. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    static _Thread_local int64_t nanoseconds;
    (void)clock;
    nanoseconds += NANOSECONDS_PER_READING;
    time->tv_sec = nanoseconds / NANOSECONDS_PER_SECOND;
    time->tv_nsec = nanoseconds % NANOSECONDS_PER_SECOND;
    return 0;
}

/* What other programs do with the machine's memory must not shrink the cache. */
Status __wrap_memory_watch_start(offload_model *model, MemoryWatch **out) {
    (void)model;
    *out = NULL;
    return STATUS_OK;
}

/* The disk ends its reads late and out of order, as the number in DISK_SEED decides. */
typedef struct {
    ReadBackend backend;
    uint64_t random;
    uint32_t polls_per_read; /* on average, for a caller that does not wait */
    uint32_t count;
    ReadPiece *pieces[];
} ShuffledDisk;

static void start_piece(ReadBackend *backend, ReadPiece *piece) {
    ShuffledDisk *disk = (ShuffledDisk *)backend;
    disk->pieces[disk->count++] = piece;
}

static ReadPiece *reap_piece(ReadBackend *backend, bool wait) {
    ShuffledDisk *disk = (ShuffledDisk *)backend;
    if (disk->count == 0 || (!wait && random_below(&disk->random, disk->polls_per_read) != 0))
        return NULL;
    uint32_t chosen = random_below(&disk->random, disk->count);
    ReadPiece *piece = disk->pieces[chosen];
    disk->pieces[chosen] = disk->pieces[--disk->count];
    ssize_t bytes = pread(piece->fd, piece->buffer, piece->length, (off_t)piece->offset);
    piece->result = bytes < 0 ? -errno : (int)bytes;
    return piece;
}

static void destroy_disk(ReadBackend *backend) {
    free(backend);
}

Status __wrap_uring_backend_create(uint32_t depth, ReadBackend **backend) {
    static const uint32_t polls_per_read[] = {2, 1, 4, 64};
    const char *text = getenv("DISK_SEED");
    uint64_t seed = text ? strtoull(text, NULL, 10) : 0;
    ShuffledDisk *disk = malloc(sizeof *disk + depth * sizeof(ReadPiece *));
    if (!disk)
        return FAIL_NO_MEMORY();
    *disk = (ShuffledDisk){
        .backend = {.name = "shuffled", .start = start_piece, .reap = reap_piece, .destroy = destroy_disk},
        .random = seed,
        .polls_per_read = polls_per_read[seed % COUNT_OF(polls_per_read)]};
    *backend = &disk->backend;
    return STATUS_OK;
}
