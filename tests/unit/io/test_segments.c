/* The read queue over a segmented file, on simulated disks that are slow, flaky or dead. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/base/report.h"
#include "io/queue/backend.h"
#include "tests/unit/support.h"

enum { SEGMENTS = 8, SEGMENT_BYTES = 3 * DIRECT_ALIGNMENT, BYTES = SEGMENTS * SEGMENT_BYTES };

typedef struct {
    ReadBackend backend;
    ReadPiece *started;
    int dead_fd;
    uint64_t garbled_offset;
    unsigned garblings, reads_of_garbled, notes;
    File *file;
    ReadQueue *queue;
    uint8_t content[BYTES];
    _Alignas(DIRECT_ALIGNMENT) uint8_t buffer[BYTES];
} SegmentRig;

static SegmentRig rig;

static void disk_start(ReadBackend *backend, ReadPiece *piece) {
    (void)backend;
    piece->next = rig.started;
    rig.started = piece;
}

/* The last to start ends first. */
static ReadPiece *disk_reap(ReadBackend *backend, bool wait) {
    (void)backend, (void)wait;
    ReadPiece *piece = rig.started;
    rig.started = piece->next;
    piece->result = piece->fd == rig.dead_fd
                        ? -EIO
                        : (int)pread(piece->fd, piece->buffer, piece->length, (off_t)piece->offset);
    if (piece->offset == rig.garbled_offset && rig.reads_of_garbled++ < rig.garblings)
        piece->buffer[5] ^= 1;
    return piece;
}

static void disk_destroy(ReadBackend *backend) {
    (void)backend;
}

static void count_note(void *user, const char *line) {
    (void)user, (void)line;
    rig.notes++;
}

static void build_rig(uint32_t copies) {
    rig = (SegmentRig){{"simulated", disk_start, disk_reap, disk_destroy}, .dead_fd = -1};
    uint64_t random = 1;
    for (size_t i = 0; i < BYTES; i++)
        rig.content[i] = (uint8_t)next_random(&random);
    SegmentMap *map;
    assert_ok(segments_create(SEGMENTS, &map));
    for (size_t i = 0; i < SEGMENTS; i++)
        map->segments[i] =
            (Segment){.offset = i * SEGMENT_BYTES,
                      .checksum = segment_checksum(rig.content + i * SEGMENT_BYTES, SEGMENT_BYTES),
                      .length = SEGMENT_BYTES,
                      .stored_length = SEGMENT_BYTES};
    assert_ok(segments_seal(map));
    for (; map->copies.count < copies; map->copies.count++)
        assert_ok(file_open(scratch_file(map->copies.count ? "second" : "first", rig.content, BYTES),
                            &map->copies.each[map->copies.count].file));
    assert_ok(file_open_segmented("whole", map, &rig.file));
    assert_ok(read_queue_create_over(
        &rig.backend, (ReadQueueOptions){.depth = 4, .piece_bytes = DIRECT_ALIGNMENT}, &rig.queue));
    assert_ok(read_queue_enable_checks(rig.queue, map, (Helpers){0}));
    segments_release(map);
    report_set_handler(count_note, NULL);
}

static int release_rig(void **state) {
    (void)state;
    read_queue_destroy(rig.queue);
    file_close(rig.file);
    return 0;
}

static Status read_and_compare(uint64_t offset, uint64_t length) {
    ReadRequest request = {.extent = {rig.file, offset, length}, .buffer = rig.buffer};
    assert_true(read_span(request.extent) <= read_span_limit((Extent){rig.file, 0, BYTES}, length));
    memset(rig.buffer, 0, BYTES);
    TRY(read_queue_read_all(rig.queue, &request, 1));
    assert_memory_equal(rig.buffer + read_skip(request.extent), rig.content + offset, length);
    return STATUS_OK;
}

static void any_range_can_be_read(void **state) {
    (void)state;
    build_rig(1);
    uint64_t random = 2;
    for (int i = 0; i < 200; i++) {
        uint64_t offset = next_random(&random) % BYTES, length = 1 + next_random(&random) % (BYTES - offset);
        assert_ok(read_and_compare(offset, length));
        assert_ok(file_read(rig.file, offset, rig.buffer, length));
        assert_memory_equal(rig.buffer, rig.content + offset, length);
    }
}

static void a_mismatch_is_read_again_exactly_once(void **state) {
    (void)state;
    build_rig(1);
    rig.garbled_offset = 4 * SEGMENT_BYTES;
    rig.garblings = 1;
    assert_ok(read_and_compare(0, BYTES));
    assert_int_equal(rig.reads_of_garbled, 2);
    assert_int_equal(rig.notes, 1);

    rig.reads_of_garbled = 0;
    rig.garblings = 2;
    assert_fails(read_and_compare(0, BYTES), STATUS_DAMAGED, "first: damaged: the 12288 bytes at 49152");
    assert_int_equal(rig.reads_of_garbled, 2);
}

static void a_disk_that_dies_is_left_alone(void **state) {
    (void)state;
    build_rig(2);
    const Copies *copies = &rig.file->segments->copies;
    rig.dead_fd = copies->each[0].file->fd;
    for (int i = 0; i < 10; i++)
        assert_ok(read_and_compare(0, BYTES));
    assert_int_equal(copies->rereads, 1);
    assert_int_equal(rig.notes, 1);

    assert_int_equal(truncate(copies->each[1].file->path, BYTES / 2), 0);
    assert_ok(read_and_compare(0, BYTES / 2));
    assert_fails(read_and_compare(0, BYTES), STATUS_IO, "every other copy failed too");
}

static void never_called(ReadRequest *request) {
    fail_msg("%zu unchecked bytes came back", (size_t)request->extent.length);
}

static void polling_never_checks(void **state) {
    (void)state;
    build_rig(1);
    ReadRequest request = {.extent = {rig.file, 0, BYTES}, .buffer = rig.buffer, .done = never_called};
    read_queue_submit(rig.queue, &request, READ_HINT);
    assert_false(read_queue_advance(rig.queue, false));
    assert_int_equal(request.landed, BYTES);
    assert_int_equal(read_queue_check_counters(rig.queue).bytes, 0);
}

static void note_return(ReadRequest *request) {
    request->user = request;
}

static void land_everything(ReadRequest *request) {
    *request = (ReadRequest){.extent = {rig.file, 0, BYTES}, .buffer = rig.buffer, .done = note_return};
    read_queue_submit(rig.queue, request, READ_DEMAND);
    assert_false(read_queue_advance(rig.queue, false));
}

static void a_discarded_request_comes_back_cancelled_and_unchecked(void **state) {
    (void)state;
    build_rig(1);
    ReadRequest request;
    land_everything(&request);
    read_queue_discard(rig.queue, &request);
    assert_true(read_queue_advance(rig.queue, false));
    assert_int_equal(read_request_status(&request), STATUS_CANCELLED);
    assert_int_equal(read_queue_check_counters(rig.queue).bytes, 0);
}

/* Rounds of twelve reads, each round waiting for the slower disk to finish its part. */
static double share_of_first(Copies *copies, const double bytes_per_second[2]) {
    uint64_t before = copies->each[0].bytes_read;
    for (int round = 0; round < 200; round++) {
        double now = clock_seconds();
        for (int i = 0; i < 12; i++)
            copy_read_started(&copies->each[copies_choose(copies, MIB).copy], MIB, now);
        for (int i = 0; i < 2; i++)
            for (double at = now; copies->each[i].bytes_in_flight > 0;)
                copy_read_ended(&copies->each[i], MIB, at += MIB / bytes_per_second[i]);
    }
    return (double)(copies->each[0].bytes_read - before) / (200 * 12 * MIB);
}

static void reads_are_shared_by_speed_as_it_changes(void **state) {
    (void)state;
    Copies copies = {.count = 2};
    assert_float_equal(share_of_first(&copies, (double[]){3e9, 1e9}), 0.75, 0.03);
    assert_float_equal(share_of_first(&copies, (double[]){1e9, 2e9}), 0.33, 0.05);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(any_range_can_be_read, release_rig),
        cmocka_unit_test_teardown(a_mismatch_is_read_again_exactly_once, release_rig),
        cmocka_unit_test_teardown(a_disk_that_dies_is_left_alone, release_rig),
        cmocka_unit_test_teardown(polling_never_checks, release_rig),
        cmocka_unit_test_teardown(a_discarded_request_comes_back_cancelled_and_unchecked, release_rig),
        cmocka_unit_test(reads_are_shared_by_speed_as_it_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
