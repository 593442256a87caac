/* Cuts requests into pieces, issues them in order of urgency, and hands back the requests that have finished.
 * checks.c takes over those of a segmented file once their bytes have landed. */
#include "io/queue/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>

#include "io/base/report.h"
#include "io/queue/state.h"

enum {
    /* More pieces in flight keep a fast disk busier, and each costs a ReadPiece and an entry of the ring. */
    DEFAULT_DEPTH = 64,
    /* Larger pieces need fewer calls, but a demand may have to wait behind a hint's piece. */
    DEFAULT_PIECE_BYTES = 2 << 20,
    /* What the memory plan allows for the part of a reader thread's stack that is touched. */
    READER_RESIDENT_BYTES = 32 << 10,
};

size_t read_span_limit(Extent within, uint64_t length) {
    const SegmentMap *map = within.file ? within.file->segments : NULL;
    if (!map)
        return round_up(length, DIRECT_ALIGNMENT) + DIRECT_ALIGNMENT;
    /* The worst read from a segment starts at its last byte. */
    size_t limit = 0;
    uint64_t end = within.offset + within.length;
    for (uint64_t at = within.offset; at < end;) {
        const Segment *segment = segments_find(map, at);
        at = min_u64(segment->start + segment->length, end);
        limit = max_u64(limit, segments_span(map, at - 1, min_u64(length, end - (at - 1))));
    }
    return limit;
}

static ReadQueueOptions with_defaults(ReadQueueOptions options) {
    options.depth = options.depth ? options.depth : DEFAULT_DEPTH;
    options.piece_bytes = options.piece_bytes ? options.piece_bytes : DEFAULT_PIECE_BYTES;
    return options;
}

Status read_queue_create_over(ReadBackend *backend, ReadQueueOptions options, ReadQueue **out) {
    options = with_defaults(options);
    ReadQueue *queue = calloc(1, sizeof *queue + options.depth * sizeof(ReadPiece));
    if (!queue) {
        backend->destroy(backend);
        return FAIL_NO_MEMORY();
    }
    queue->backend = backend;
    queue->piece_bytes = options.piece_bytes;
    queue->hint_window = (HintWindow){options.piece_bytes, options.piece_bytes};
    for (uint32_t i = 0; i < options.depth; i++) {
        queue->pieces[i].next = queue->spare;
        queue->spare = &queue->pieces[i];
    }
    *out = queue;
    return STATUS_OK;
}

Status read_queue_create(ReadQueueOptions options, ReadQueue **queue) {
    ReadBackend *backend = NULL;
    options = with_defaults(options);
    if (options.method != READ_THREADS && uring_backend_create(options.depth, &backend) != STATUS_OK) {
        if (options.method == READ_URING)
            return FAIL(STATUS_UNSUPPORTED, "%s; use --io threads or --io auto", error_message());
        report_note("%s; reading with threads", error_message());
    }
    if (!backend)
        TRY(thread_backend_create(options.depth, &backend));
    return read_queue_create_over(backend, options, queue);
}

size_t read_queue_bytes(void) {
    return sizeof(ReadQueue) + DEFAULT_DEPTH * sizeof(ReadPiece) +
           (size_t)READER_THREADS * READER_RESIDENT_BYTES;
}

void read_queue_destroy(ReadQueue *queue) {
    if (!queue)
        return;
    while (queue->bytes_in_flight > 0)
        queue->bytes_in_flight -= queue->backend->reap(queue->backend, true)->length;
    queue->backend->destroy(queue->backend);
    checker_destroy(queue->checker);
    free(queue);
}

const char *read_queue_method(const ReadQueue *queue) {
    return queue->backend->name;
}

void read_queue_set_hint_window(ReadQueue *queue, HintWindow window) {
    queue->hint_window = window;
}

double read_queue_busy_seconds(const ReadQueue *queue) {
    return queue->busy_seconds + (queue->bytes_in_flight ? clock_seconds() - queue->busy_since : 0);
}

/* Sets the first run of bytes that a new request reads. */
static void plan_reads(ReadRequest *request) {
    Extent extent = request->extent;
    const SegmentMap *map = extent.file->segments;
    if (!map) {
        request->run = (ReadRun){.offset = extent.offset - read_skip(extent),
                                 .left = read_span(extent),
                                 .buffer = request->buffer};
        return;
    }
    request->segments = (SegmentProgress){.unchecked = segments_find(map, extent.offset),
                                          .end = segments_find(map, extent.offset + extent.length - 1) + 1,
                                          .unchecked_buffer = request->buffer};
    checks_start_reading(request);
}

void read_queue_submit(ReadQueue *queue, ReadRequest *request, ReadUrgency urgency) {
    *request = (ReadRequest){.extent = request->extent,
                             .buffer = request->buffer,
                             .done = request->done,
                             .user = request->user,
                             .urgency = urgency,
                             .waiting = request->extent.length > 0};
    if (request->waiting)
        plan_reads(request);
    list_append(request->waiting ? &queue->waiting[urgency] : &queue->finished, request);
}

void read_queue_promote(ReadQueue *queue, ReadRequest *request) {
    if ((request->waiting || request->unchecked) && request->urgency == READ_HINT) {
        RequestList *lists = request->waiting ? queue->waiting : queue->unchecked;
        list_remove(&lists[READ_HINT], request);
        list_append(&lists[READ_DEMAND], request);
    }
    if (request->urgency == READ_HINT)
        queue->demand_pieces += request->pieces_in_flight;
    request->urgency = READ_DEMAND;
}

static void stop_waiting(ReadQueue *queue, ReadRequest *request) {
    if (request->waiting)
        list_remove(&queue->waiting[request->urgency], request);
    request->waiting = false;
}

void read_queue_cancel(ReadQueue *queue, ReadRequest *request) {
    if (!request->waiting)
        return;
    stop_waiting(queue, request);
    request->cancelled = true;
    if (request->pieces_in_flight == 0)
        list_append(&queue->finished, request);
}

void read_queue_discard(ReadQueue *queue, ReadRequest *request) {
    read_queue_cancel(queue, request);
    if (request->extent.file->segments && (request->unchecked || request->pieces_in_flight > 0))
        request->cancelled = true;
    if (!request->unchecked)
        return;
    list_remove(&queue->unchecked[request->urgency], request);
    request->unchecked = false;
    list_append(&queue->finished, request);
}

/* Returns the copy of a segmented file that the request reads from, or NULL for a plain file. */
static Copy *copy_in_use(const ReadRequest *request) {
    SegmentMap *map = request->extent.file->segments;
    return map ? &map->copies.each[request->segments.attempt.copy] : NULL;
}

static void start_piece(ReadQueue *queue, ReadPiece *piece) {
    Copy *copy = copy_in_use(piece->request);
    piece->file = copy ? copy->file : piece->request->extent.file;
    const File *file = piece->file;
    if (copy)
        copy_read_started(copy, piece->length, clock_seconds());
    bool direct = file->direct && piece->offset % DIRECT_ALIGNMENT == 0;
    piece->fd = direct ? file->direct_fd : file->fd;
    if (queue->bytes_in_flight == 0)
        queue->busy_since = clock_seconds();
    queue->bytes_in_flight += piece->length;
    queue->backend->start(queue->backend, piece);
}

static bool hint_window_is_open(const ReadQueue *queue) {
    return queue->bytes_in_flight <
           (queue->demand_pieces > 0 ? queue->hint_window.beside_demands : queue->hint_window.alone);
}

static ReadRequest *next_to_issue(const ReadQueue *queue) {
    if (!queue->spare)
        return NULL;
    if (queue->waiting[READ_DEMAND].first)
        return queue->waiting[READ_DEMAND].first;
    return hint_window_is_open(queue) ? queue->waiting[READ_HINT].first : NULL;
}

static void issue_pieces(ReadQueue *queue) {
    for (ReadRequest *request = next_to_issue(queue); request; request = next_to_issue(queue)) {
        const SegmentMap *map = request->extent.file->segments;
        if (map && request->issued == 0)
            request->segments.attempt = copies_choose(&map->copies, request->extent.length);
        /* A run is cut into equal pieces, since a small remainder would cost as much latency as a whole one.
         */
        ReadRun run = request->run;
        uint64_t pieces_left = divide_up(run.left, queue->piece_bytes);
        uint64_t length = round_up(divide_up(run.left, pieces_left), DIRECT_ALIGNMENT);
        ReadPiece *piece = queue->spare;
        queue->spare = piece->next;
        *piece = (ReadPiece){
            .request = request, .buffer = run.buffer, .offset = run.offset, .length = (uint32_t)length};
        request->run = (ReadRun){
            .offset = run.offset + length, .left = run.left - length, .buffer = run.buffer + length};
        request->issued += length;
        request->pieces_in_flight++;
        if (request->urgency == READ_DEMAND)
            queue->demand_pieces++;
        if (length == run.left && request->segments.unread != request->segments.end)
            checks_next_run(request);
        else if (length == run.left)
            stop_waiting(queue, request);
        start_piece(queue, piece);
    }
}

/* Records the result of a read in its piece and request. Returns true if the rest of the piece has to be read
 * again. */
static bool absorb_result(ReadPiece *piece) {
    ReadRequest *request = piece->request;
    File *file = piece->file;
    if (piece->result > 0) {
        /* Page cache that a buffered read filled would count against a container's budget. */
        if (piece->fd == file->fd)
            posix_fadvise(file->fd, (off_t)piece->offset, piece->length, POSIX_FADV_DONTNEED);
        request->landed += (uint64_t)piece->result;
        piece->buffer += piece->result;
        piece->offset += (uint64_t)piece->result;
        piece->length -= (uint32_t)piece->result;
        piece->retries = 0;
        /* A plain file may end within its last block. */
        return piece->length > 0 &&
               (copy_in_use(request) || piece->offset < request->extent.offset + request->extent.length);
    }
    if (piece->result == -EINVAL && piece->fd == file->direct_fd) {
        if (file->direct)
            report_note("%s: a direct read was refused; reading through the page cache", file->path);
        file->direct = false;
        request->extent.file->direct = false;
        return true;
    }
    if (piece->result == -EINTR || piece->result == -EAGAIN) {
        piece->retries++;
        if (piece->retries < MAX_READ_TRIES)
            return true;
    }
    request->error = piece->result == 0 ? READ_HIT_END : -piece->result;
    return false;
}

/* Deals with a piece that the back end has returned. After a request's last piece, the request moves on to
 * its checks, or is finished. */
static void end_piece(ReadQueue *queue, ReadPiece *piece) {
    ReadRequest *request = piece->request;
    Copy *copy = copy_in_use(request);
    if (copy)
        copy_read_ended(copy, piece->length, clock_seconds());
    queue->bytes_in_flight -= piece->length;
    if (queue->bytes_in_flight == 0)
        queue->busy_seconds += clock_seconds() - queue->busy_since;
    if (absorb_result(piece)) {
        start_piece(queue, piece);
        return;
    }
    piece->next = queue->spare;
    queue->spare = piece;
    request->pieces_in_flight--;
    if (request->urgency == READ_DEMAND)
        queue->demand_pieces--;
    if (request->error)
        stop_waiting(queue, request);
    if (request->pieces_in_flight > 0 || request->waiting)
        return;
    if (copy) {
        checks_receive(queue, request);
        return;
    }
    /* A plain file has no checksums to show that another model has been copied over it. */
    if (!request->error && file_has_changed(request->extent.file))
        request->error = READ_CHANGED;
    list_append(&queue->finished, request);
}

void queue_keep_reading(ReadQueue *queue) {
    for (;;) {
        issue_pieces(queue);
        if (queue->bytes_in_flight == 0)
            return;
        ReadPiece *piece = queue->backend->reap(queue->backend, false);
        if (!piece)
            return;
        end_piece(queue, piece);
    }
}

/* Calls `done` for each finished request, and keeps the disk busy in between. Returns whether there was one.
 */
static bool hand_back(ReadQueue *queue) {
    bool came_back = false;
    for (;;) {
        queue_keep_reading(queue);
        ReadRequest *request = queue->finished.first;
        if (!request)
            return came_back;
        list_remove(&queue->finished, request);
        request->done(request);
        came_back = true;
    }
}

/* Runs a round of checks, or else waits for one piece. Returns false if there is nothing to do or wait for.
 */
static bool check_or_wait(ReadQueue *queue) {
    if (queue->unchecked[READ_DEMAND].first || queue->unchecked[READ_HINT].first)
        checks_run(queue);
    else if (queue->bytes_in_flight > 0)
        end_piece(queue, queue->backend->reap(queue->backend, true));
    else
        return false;
    return true;
}

bool read_queue_advance(ReadQueue *queue, bool wait) {
    while (!hand_back(queue))
        if (!wait || !check_or_wait(queue))
            return false;
    return true;
}

void read_queue_step(ReadQueue *queue) {
    if (!queue->finished.first)
        check_or_wait(queue);
    hand_back(queue);
}

bool read_queue_has_room_for_hint(const ReadQueue *queue) {
    return !queue->waiting[READ_DEMAND].first && !queue->waiting[READ_HINT].first &&
           hint_window_is_open(queue);
}

Status read_request_status(const ReadRequest *request) {
    const Extent *extent = &request->extent;
    if (request->error && extent->file->segments)
        return copies_give_up(&extent->file->segments->copies, checks_describe_failure(request));
    if (request->error == READ_CHANGED)
        return file_fail_changed(extent->file);
    if (request->error == READ_HIT_END)
        return file_fail_truncated(extent->file, extent->offset + extent->length);
    if (request->error)
        return FAIL_SYSTEM(request->error,
                           "%s: cannot read %" PRIu64 " bytes at %" PRIu64 " (check the disk)",
                           extent->file->path, extent->length, extent->offset);
    return request->cancelled ? FAIL(STATUS_CANCELLED, "cancelled") : STATUS_OK;
}

static void count_down(ReadRequest *request) {
    size_t *pending = request->user;
    *pending -= 1;
}

Status read_queue_read_all(ReadQueue *queue, ReadRequest *requests, size_t count) {
    size_t pending = count;
    for (size_t i = 0; i < count; i++) {
        requests[i].done = count_down;
        requests[i].user = &pending;
        read_queue_submit(queue, &requests[i], READ_DEMAND);
    }
    while (pending > 0)
        read_queue_advance(queue, true);
    for (size_t i = 0; i < count; i++) {
        requests[i].user = NULL;
        TRY(read_request_status(&requests[i]));
    }
    return STATUS_OK;
}
