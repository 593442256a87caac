#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/base/kernel_files.h"
#include "io/base/region.h"
#include "io/queue/backend.h"
#include "tests/unit/support.h"

enum { FILE_BYTES = 1000003, PIECE_BYTES = 16384, DEPTH = 8, REQUESTS = 24, ROOM = 128 << 10 };

typedef struct {
    const char *path;
    uint8_t content[FILE_BYTES];
    File *file;
    Region buffers;
    ReadRequest requests[REQUESTS];
    uint64_t random;
} Bench;

/* Ends pieces in random order, and spoils some of them. */
typedef struct {
    ReadBackend backend;
    ReadPiece *started[DEPTH];
    uint32_t count;
    uint64_t random;
    bool flaky, refuses_direct;
    uint64_t bad_offset; /* unless 0, a read that covers it fails */
} FakeDisk;

static void fake_start(ReadBackend *backend, ReadPiece *piece) {
    FakeDisk *disk = (FakeDisk *)backend;
    assert_true(disk->count < DEPTH);
    disk->started[disk->count++] = piece;
}

static ReadPiece *fake_reap(ReadBackend *backend, bool wait) {
    FakeDisk *disk = (FakeDisk *)backend;
    if (!wait)
        return NULL;
    uint32_t index = next_random(&disk->random) % disk->count, luck = next_random(&disk->random) % 4;
    ReadPiece *piece = disk->started[index];
    disk->started[index] = disk->started[--disk->count];
    const File *file = piece->request->extent.file;
    size_t length = disk->flaky && luck == 0 ? 1 + next_random(&disk->random) % piece->length : piece->length;
    if (disk->refuses_direct && piece->fd == file->direct_fd)
        piece->result = -EINVAL;
    else if (disk->bad_offset && disk->bad_offset - piece->offset < piece->length)
        piece->result = -EIO;
    else if (disk->flaky && luck == 1)
        piece->result = next_random(&disk->random) % 2 ? -EINTR : -EAGAIN;
    else
        piece->result = (int)pread(file->fd, piece->buffer, length, (off_t)piece->offset);
    return piece;
}

static void fake_destroy(ReadBackend *backend) {
    assert_int_equal(((FakeDisk *)backend)->count, 0);
}

static ReadQueue *queue_over(FakeDisk *disk) {
    ReadQueue *queue;
    disk->backend = (ReadBackend){"fake", fake_start, fake_reap, fake_destroy};
    assert_ok(read_queue_create_over(&disk->backend,
                                     (ReadQueueOptions){.depth = DEPTH, .piece_bytes = PIECE_BYTES}, &queue));
    return queue;
}

static int set_up(void **state) {
    Bench *bench = *state = calloc(1, sizeof *bench);
    for (size_t i = 0; i < FILE_BYTES; i++)
        bench->content[i] = (uint8_t)next_random(&bench->random);
    bench->path = scratch_file("data", bench->content, FILE_BYTES);
    assert_ok(file_open(bench->path, &bench->file));
    file_enable_direct(bench->file);
    assert_ok(region_map((size_t)REQUESTS * ROOM, &bench->buffers));
    return 0;
}

static int tear_down(void **state) {
    Bench *bench = *state;
    file_close(bench->file);
    region_unmap(&bench->buffers);
    free(bench);
    return 0;
}

static void mark_done(ReadRequest *request) {
    request->user = request;
}

static ReadRequest *request_for(Bench *bench, size_t index, uint64_t offset, uint64_t length) {
    bench->requests[index] = (ReadRequest){.extent = {bench->file, offset, length},
                                           .buffer = bench->buffers.data + index * ROOM,
                                           .done = mark_done};
    return &bench->requests[index];
}

static void check_data(const Bench *bench, const ReadRequest *request) {
    assert_ok(read_request_status(request));
    assert_memory_equal(request->buffer + read_skip(request->extent), bench->content + request->extent.offset,
                        request->extent.length);
}

/* The first ends with the file, whose size is not aligned. */
static void check_random_reads(Bench *bench, ReadQueue *queue) {
    for (int round = 0; round < 8; round++) {
        for (size_t i = 0; i < REQUESTS; i++) {
            uint64_t length = 1 + next_random(&bench->random) % (ROOM - 2 * DIRECT_ALIGNMENT);
            request_for(bench, i,
                        i ? next_random(&bench->random) % (FILE_BYTES - length) : FILE_BYTES - length,
                        length);
        }
        assert_ok(read_queue_read_all(queue, bench->requests, REQUESTS));
        for (size_t i = 0; i < REQUESTS; i++)
            check_data(bench, &bench->requests[i]);
    }
    read_queue_destroy(queue);
}

static void threads_read_unaligned_extents(void **state) {
    ReadQueue *queue;
    assert_ok(read_queue_create((ReadQueueOptions){READ_THREADS, DEPTH, PIECE_BYTES}, &queue));
    check_random_reads(*state, queue);
}

static void uring_reads_unaligned_extents(void **state) {
    ReadQueue *queue;
    if (read_queue_create((ReadQueueOptions){READ_URING, DEPTH, PIECE_BYTES}, &queue) != STATUS_OK)
        skip();
    check_random_reads(*state, queue);
}

static bool linux_is_at_least(long major, long minor) {
    char release[KERNEL_FILE_BYTES];
    char *end;
    kernel_file_read("/proc/sys/kernel", "osrelease", release);
    long own_major = strtol(release, &end, 10);
    return own_major > major || (own_major == major && strtol(end + 1, NULL, 10) >= minor);
}

static bool has_kernel_worker(void) {
    glob_t tasks;
    bool found = false;
    assert_int_equal(glob("/proc/self/task/*", 0, NULL, &tasks), 0);
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        char name[KERNEL_FILE_BYTES];
        kernel_file_read(tasks.gl_pathv[i], "comm", name);
        found |= strncmp(name, "iou-wrk", strlen("iou-wrk")) == 0;
    }
    globfree(&tasks);
    return found;
}

static void uring_leaves_reads_beyond_the_disks_queue_to_the_kernels_workers(void **state) {
    Bench *bench = *state;
    ReadQueue *queue;
    if (read_queue_create((ReadQueueOptions){READ_URING, DEPTH, PIECE_BYTES}, &queue) != STATUS_OK)
        skip();
    bench->file->disk = (DiskQueue){.requests = 4, .request_bytes = PIECE_BYTES};
    assert_ok(read_queue_read_all(queue, request_for(bench, 0, 0, 6 * PIECE_BYTES), 1));
    /* Linux has shown a ring's workers among the process's threads since 5.12. */
    bool shown = has_kernel_worker();
    check_random_reads(bench, queue);
    if (!shown && !linux_is_at_least(5, 12))
        skip();
    assert_true(shown);
}

static void short_interrupted_and_reordered_reads_change_nothing(void **state) {
    FakeDisk disk = {.flaky = true};
    check_random_reads(*state, queue_over(&disk));
}

static void a_refused_direct_read_falls_back_to_the_page_cache(void **state) {
    Bench *bench = *state;
    if (!bench->file->direct)
        skip();
    FakeDisk disk = {.refuses_direct = true};
    check_random_reads(bench, queue_over(&disk));
    assert_false(bench->file->direct);
}

static void a_bad_sector_fails_only_its_own_request(void **state) {
    Bench *bench = *state;
    FakeDisk disk = {.bad_offset = 250000};
    ReadQueue *queue = queue_over(&disk);
    request_for(bench, 0, 200000, 100000);
    request_for(bench, 1, 400000, 100000);
    assert_fails(read_queue_read_all(queue, bench->requests, 2), STATUS_IO, "data: cannot read");
    check_data(bench, &bench->requests[1]);
    read_queue_destroy(queue);
}

static void a_file_cut_short_after_opening_is_reported(void **state) {
    Bench *bench = *state;
    ReadQueue *queue;
    assert_ok(read_queue_create((ReadQueueOptions){0}, &queue));
    assert_int_equal(truncate(bench->path, 250001), 0);
    assert_fails(read_queue_read_all(queue, request_for(bench, 0, 200000, 100000), 1), STATUS_DAMAGED,
                 "truncated");
    read_queue_destroy(queue);
}

static void hints_trickle_behind_demands_until_promoted(void **state) {
    Bench *bench = *state;
    FakeDisk disk = {0};
    ReadQueue *queue = queue_over(&disk);
    ReadRequest *hint = request_for(bench, 0, 0, 4 * PIECE_BYTES),
                *demand = request_for(bench, 1, 8 * PIECE_BYTES, PIECE_BYTES);
    read_queue_submit(queue, hint, READ_HINT);
    read_queue_submit(queue, demand, READ_DEMAND);
    read_queue_advance(queue, false);
    assert_int_equal(hint->issued, 0);
    read_queue_advance(queue, true);
    check_data(bench, demand);
    assert_int_equal(hint->issued, PIECE_BYTES);
    read_queue_promote(queue, hint);
    read_queue_advance(queue, false);
    assert_int_equal(hint->issued, 4 * PIECE_BYTES);
    assert_true(read_queue_advance(queue, true));
    check_data(bench, hint);
    read_queue_destroy(queue);
}

static void the_hint_window_widens_once_no_demand_is_in_flight(void **state) {
    Bench *bench = *state;
    FakeDisk disk = {0};
    ReadQueue *queue = queue_over(&disk);
    read_queue_set_hint_window(queue, (HintWindow){.beside_demands = PIECE_BYTES, .alone = 3 * PIECE_BYTES});
    ReadRequest *hint = request_for(bench, 0, 0, 4 * PIECE_BYTES),
                *promoted = request_for(bench, 1, 8 * PIECE_BYTES, PIECE_BYTES);
    read_queue_submit(queue, promoted, READ_HINT);
    read_queue_advance(queue, false);
    read_queue_promote(queue, promoted);
    read_queue_submit(queue, hint, READ_HINT);
    read_queue_advance(queue, false);
    assert_int_equal(hint->issued, 0);
    assert_true(read_queue_advance(queue, true));
    assert_int_equal(hint->issued, 3 * PIECE_BYTES);
    assert_true(read_queue_advance(queue, true));
    check_data(bench, hint);
    read_queue_destroy(queue);
}

static void a_cancelled_request_comes_back_only_once_the_disk_has_let_go(void **state) {
    Bench *bench = *state;
    FakeDisk disk = {0};
    ReadQueue *queue = queue_over(&disk);
    ReadRequest *hint = request_for(bench, 0, 0, 4 * PIECE_BYTES);
    read_queue_submit(queue, hint, READ_HINT);
    read_queue_advance(queue, false);
    read_queue_cancel(queue, hint);
    assert_false(read_queue_advance(queue, false));
    assert_null(hint->user);
    assert_true(read_queue_advance(queue, true));
    assert_int_equal(hint->issued, PIECE_BYTES);
    assert_int_equal(read_request_status(hint), STATUS_CANCELLED);
    read_queue_destroy(queue);
}

#define QUEUE_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        QUEUE_TEST(threads_read_unaligned_extents),
        QUEUE_TEST(uring_leaves_reads_beyond_the_disks_queue_to_the_kernels_workers),
        QUEUE_TEST(uring_reads_unaligned_extents),
        QUEUE_TEST(short_interrupted_and_reordered_reads_change_nothing),
        QUEUE_TEST(a_refused_direct_read_falls_back_to_the_page_cache),
        QUEUE_TEST(a_bad_sector_fails_only_its_own_request),
        QUEUE_TEST(a_file_cut_short_after_opening_is_reported),
        QUEUE_TEST(hints_trickle_behind_demands_until_promoted),
        QUEUE_TEST(the_hint_window_widens_once_no_demand_is_in_flight),
        QUEUE_TEST(a_cancelled_request_comes_back_only_once_the_disk_has_let_go),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
