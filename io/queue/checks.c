/* Checks and decompresses what the queue has read from a segmented file, and has it read again if need be.
 *
 * This happens when the queue's user would otherwise wait for the disk, on threads that would be idle then,
 * and with later reads still going. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "io/queue/state.h"

/* How many segments each thread checks in one round. A demand that lands meanwhile waits for the round to
 * end, so a round is long only when it checks demands and no other demand is being read. */
enum { LONG_SHARE = 4, SHORT_SHARE = 1, MAX_CHECKS = 256 };

typedef struct {
    ReadRequest *request;
    const Segment *segment;
    uint8_t *data;
    bool passed;
} SegmentCheck;

struct SegmentChecker {
    SegmentCheck checks[MAX_CHECKS]; /* of the current round */
    size_t count;
    Helpers helpers;
    ReadQueue *queue;
    Unpacker unpackers[];
};

Status read_queue_enable_checks(ReadQueue *queue, const SegmentMap *map, Helpers helpers) {
    if (!helpers.share)
        helpers.threads = 1;
    SegmentChecker *checker = calloc(1, sizeof(SegmentChecker) + helpers.threads * sizeof(Unpacker));
    if (!checker)
        return FAIL_NO_MEMORY();
    checker->helpers = helpers;
    checker->queue = queue;
    checker_destroy(queue->checker);
    queue->checker = checker;
    for (uint32_t i = 0; i < helpers.threads; i++)
        TRY(unpacker_init(&checker->unpackers[i], map));
    return STATUS_OK;
}

size_t read_queue_check_bytes(const SegmentMap *map, uint32_t threads) {
    return sizeof(SegmentChecker) + threads * (sizeof(Unpacker) + unpacker_bytes(map));
}

CheckCounters read_queue_check_counters(const ReadQueue *queue) {
    return queue->checks;
}

void checker_destroy(SegmentChecker *checker) {
    for (uint32_t i = 0; checker && i < checker->helpers.threads; i++)
        unpacker_release(&checker->unpackers[i]);
    free(checker);
}

void checks_next_run(ReadRequest *request) {
    SegmentProgress *progress = &request->segments;
    const Segment *segment = progress->unread;
    request->run = (ReadRun){.offset = segment->offset, .buffer = progress->unread_buffer};
    do {
        request->run.left += segment_stored_room(segment);
        progress->unread_buffer += segment_room(segment);
        segment++;
    } while (segment < progress->end && segment->offset == request->run.offset + request->run.left &&
             progress->unread_buffer == request->run.buffer + request->run.left);
    progress->unread = segment;
}

void checks_start_reading(ReadRequest *request) {
    request->segments.unread = request->segments.unchecked;
    request->segments.unread_buffer = request->segments.unchecked_buffer;
    checks_next_run(request);
}

Status checks_describe_failure(const ReadRequest *request) {
    const Segment *segment = request->segments.unchecked;
    const Segment *last = request->segments.end - 1;
    const File *copy = request->extent.file->segments->copies.each[request->segments.attempt.copy].file;
    if (request->error == READ_DAMAGED)
        return segment_fail_damaged(segment, copy);
    if (request->error == READ_HIT_END)
        return file_fail_truncated(copy, last->offset + segment_stored_room(last));
    return FAIL_SYSTEM(request->error, "%s: cannot read the bytes from %llu on", copy->path,
                       (unsigned long long)segment->offset);
}

/* Notes the failure and chooses the next copy, or returns false if all have been tried. The thread's error
 * message is put back afterwards, since the queue also runs while its user cleans up after another error. */
static bool may_try_again(ReadRequest *request) {
    char earlier[2048];
    snprintf(earlier, sizeof earlier, "%s", error_message());
    checks_describe_failure(request);
    bool again = copies_try_again(&request->extent.file->segments->copies, &request->segments.attempt);
    error_set("%s", earlier);
    return again;
}

static void retry_or_fail(ReadQueue *queue, ReadRequest *request) {
    if (request->cancelled || !may_try_again(request)) {
        list_append(&queue->finished, request);
        return;
    }
    request->error = 0;
    request->waiting = true;
    checks_start_reading(request);
    list_append(&queue->waiting[request->urgency], request);
}

void checks_receive(ReadQueue *queue, ReadRequest *request) {
    if (request->error) {
        retry_or_fail(queue, request);
        return;
    }
    request->unchecked = !request->cancelled;
    list_append(request->unchecked ? &queue->unchecked[request->urgency] : &queue->finished, request);
}

/* Moves a request's segments together. They land on aligned addresses, which leaves a gap after any that ends
 * within a block. The packer cuts segments so that the runtime's own reads have no such gap. */
static void close_gaps(const ReadRequest *request) {
    uint8_t *from = request->buffer;
    uint8_t *to = request->buffer;
    const Segment *first = segments_find(request->extent.file->segments, request->extent.offset);
    for (const Segment *segment = first; segment < request->segments.end; segment++) {
        if (to != from)
            memmove(to, from, segment->length);
        from += segment_room(segment);
        to += segment->length;
    }
}

/* Applies a check's result to its request, which finishes after its last segment, or is read again. */
static void accept_check(ReadQueue *queue, const SegmentCheck *check) {
    ReadRequest *request = check->request;
    SegmentProgress *progress = &request->segments;
    /* If an earlier segment of the request failed, this one will be read and checked again. */
    if (!request->unchecked || check->segment != progress->unchecked)
        return;
    if (check->passed) {
        queue->checks.bytes += check->segment->stored_length;
        if (request->urgency == READ_DEMAND)
            queue->checks.demanded_bytes += check->segment->stored_length;
        progress->attempt.failures = 0;
        progress->unchecked_buffer += segment_room(progress->unchecked);
        progress->unchecked++;
        if (progress->unchecked < progress->end)
            return;
    }
    list_remove(&queue->unchecked[request->urgency], request);
    request->unchecked = false;
    if (check->passed) {
        close_gaps(request);
        list_append(&queue->finished, request);
    } else {
        request->error = READ_DAMAGED;
        retry_or_fail(queue, request);
    }
}

/* Adds the request's unchecked segments to the round, until that has `limit` checks. */
static void add_checks(SegmentChecker *checker, ReadRequest *request, size_t limit) {
    uint8_t *data = request->segments.unchecked_buffer;
    for (const Segment *segment = request->segments.unchecked;
         segment < request->segments.end && checker->count < limit; segment++) {
        checker->checks[checker->count] =
            (SegmentCheck){.request = request, .segment = segment, .data = data};
        checker->count++;
        data += segment_room(segment);
    }
}

static void run_check(const void *context, size_t index, uint32_t thread) {
    SegmentChecker *checker = (SegmentChecker *)context;
    SegmentCheck *check = &checker->checks[index];
    check->passed = segment_unpack(check->segment, check->data, &checker->unpackers[thread]);
}

static void keep_reading(void *checker) {
    queue_keep_reading(((SegmentChecker *)checker)->queue);
}

void checks_run(ReadQueue *queue) {
    SegmentChecker *checker = queue->checker;
    assert(checker);
    double start = clock_seconds();
    ReadRequest *demand = queue->unchecked[READ_DEMAND].first;
    uint64_t share = demand && queue->demand_pieces == 0 ? LONG_SHARE : SHORT_SHARE;
    size_t limit = min_u64(checker->helpers.threads * share, MAX_CHECKS);
    for (ReadRequest *request = demand ? demand : queue->unchecked[READ_HINT].first;
         request && checker->count < limit; request = request->next)
        add_checks(checker, request, limit);
    if (checker->helpers.share)
        checker->helpers.share(checker->helpers.user, &(SharedWork){.run = run_check,
                                                                    .poll = keep_reading,
                                                                    .context = checker,
                                                                    .pieces = checker->count});
    else
        for (size_t i = 0; i < checker->count; i++)
            run_check(checker, i, 0);
    for (size_t i = 0; i < checker->count; i++)
        accept_check(queue, &checker->checks[i]);
    checker->count = 0;
    queue_keep_reading(queue);
    double seconds = clock_seconds() - start;
    queue->checks.seconds += seconds;
    if (demand)
        queue->checks.demanded_seconds += seconds;
    if (queue->bytes_in_flight == 0)
        queue->checks.idle_disk_seconds += seconds;
}
