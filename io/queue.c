#include "io/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>

#include "io/queue_backend.h"
#include "io/report.h"

enum {
    DEFAULT_DEPTH = 64,
    DEFAULT_PIECE_BYTES = 1 << 20,
    MAX_RETRIES = 64, /* in a row, of a read that brought nothing */
};

typedef struct {
    ReadRequest *first, *last;
} RequestList;

struct ReadQueue {
    ReadBackend *backend;
    uint32_t piece_bytes;
    RequestList waiting[READ_URGENCIES], finished;
    uint64_t bytes_in_flight, hint_window;
    double busy_since, busy_seconds;
    ReadPiece *spare;
    ReadPiece pieces[];
};

static void list_append(RequestList *list, ReadRequest *request) {
    request->previous = list->last;
    request->next = NULL;
    *(list->last ? &list->last->next : &list->first) = request;
    list->last = request;
}

static void list_remove(RequestList *list, ReadRequest *request) {
    *(request->previous ? &request->previous->next : &list->first) = request->next;
    *(request->next ? &request->next->previous : &list->last) = request->previous;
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
    queue->hint_window = options.piece_bytes;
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
    return sizeof(ReadQueue) + DEFAULT_DEPTH * sizeof(ReadPiece) + READER_THREADS * (32 * KIB);
}

void read_queue_destroy(ReadQueue *queue) {
    if (!queue)
        return;
    while (queue->bytes_in_flight > 0)
        queue->bytes_in_flight -= queue->backend->reap(queue->backend, true)->length;
    queue->backend->destroy(queue->backend);
    free(queue);
}

const char *read_queue_method(const ReadQueue *queue) {
    return queue->backend->name;
}

void read_queue_set_hint_window(ReadQueue *queue, uint64_t bytes) {
    queue->hint_window = bytes;
}

double read_queue_busy_seconds(const ReadQueue *queue) {
    return queue->busy_seconds + (queue->bytes_in_flight ? clock_seconds() - queue->busy_since : 0);
}

void read_queue_submit(ReadQueue *queue, ReadRequest *request, ReadUrgency urgency) {
    *request = (ReadRequest){.extent = request->extent,
                             .buffer = request->buffer,
                             .done = request->done,
                             .user = request->user,
                             .urgency = urgency,
                             .waiting = request->extent.length > 0};
    list_append(request->waiting ? &queue->waiting[urgency] : &queue->finished, request);
}

void read_queue_promote(ReadQueue *queue, ReadRequest *request) {
    if (request->waiting && request->urgency == READ_HINT) {
        list_remove(&queue->waiting[READ_HINT], request);
        list_append(&queue->waiting[READ_DEMAND], request);
    }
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

static void start_piece(ReadQueue *queue, ReadPiece *piece) {
    const File *file = piece->request->extent.file;
    bool direct = file->direct && piece->offset % DIRECT_ALIGNMENT == 0;
    piece->fd = direct ? file->direct_fd : file->fd;
    if (queue->bytes_in_flight == 0)
        queue->busy_since = clock_seconds();
    queue->bytes_in_flight += piece->length;
    queue->backend->start(queue->backend, piece);
}

static ReadRequest *next_to_issue(const ReadQueue *queue) {
    if (!queue->spare)
        return NULL;
    if (queue->waiting[READ_DEMAND].first)
        return queue->waiting[READ_DEMAND].first;
    return queue->bytes_in_flight < queue->hint_window ? queue->waiting[READ_HINT].first : NULL;
}

static void issue_pieces(ReadQueue *queue) {
    for (ReadRequest *request; (request = next_to_issue(queue));) {
        /* Equal pieces, since a small remainder would cost as much latency as a whole one. */
        uint64_t left = read_span(request->extent) - request->issued;
        uint64_t length = round_up(divide_up(left, divide_up(left, queue->piece_bytes)), DIRECT_ALIGNMENT);
        ReadPiece *piece = queue->spare;
        queue->spare = piece->next;
        *piece = (ReadPiece){.request = request,
                             .buffer = request->buffer + request->issued,
                             .offset = request->extent.offset - read_skip(request->extent) + request->issued,
                             .length = (uint32_t)length};
        request->issued += length;
        request->pieces_in_flight++;
        if (length == left)
            stop_waiting(queue, request);
        start_piece(queue, piece);
    }
}

/* Takes in what a read brought. True if the rest of the piece has to be read again. */
static bool absorb_result(ReadPiece *piece) {
    ReadRequest *request = piece->request;
    File *file = request->extent.file;
    if (piece->result > 0) {
        /* Page cache that a buffered read filled would count against a container's budget. */
        if (piece->fd == file->fd)
            posix_fadvise(file->fd, (off_t)piece->offset, piece->length, POSIX_FADV_DONTNEED);
        request->landed += (uint64_t)piece->result;
        piece->buffer += piece->result;
        piece->offset += (uint64_t)piece->result;
        piece->length -= (uint32_t)piece->result;
        piece->retries = 0;
        return piece->length > 0 && piece->offset < request->extent.offset + request->extent.length;
    }
    if (piece->result == -EINVAL && piece->fd == file->direct_fd) {
        if (file->direct)
            report_note("%s: a direct read was refused; reading through the page cache", file->path);
        file->direct = false;
        return true;
    }
    if ((piece->result == -EINTR || piece->result == -EAGAIN) && ++piece->retries < MAX_RETRIES)
        return true;
    request->error = piece->result == 0 ? READ_HIT_END : -piece->result;
    return false;
}

static void end_piece(ReadQueue *queue, ReadPiece *piece) {
    ReadRequest *request = piece->request;
    queue->bytes_in_flight -= piece->length;
    if (queue->bytes_in_flight == 0)
        queue->busy_seconds += clock_seconds() - queue->busy_since;
    if (absorb_result(piece)) {
        start_piece(queue, piece);
        return;
    }
    piece->next = queue->spare;
    queue->spare = piece;
    if (request->error)
        stop_waiting(queue, request);
    if (--request->pieces_in_flight == 0 && !request->waiting)
        list_append(&queue->finished, request);
}

bool read_queue_advance(ReadQueue *queue, bool wait) {
    for (bool came_back = false;;) {
        issue_pieces(queue);
        ReadPiece *piece = NULL;
        if (queue->bytes_in_flight > 0)
            piece = queue->backend->reap(queue->backend, wait && !came_back && !queue->finished.first);
        ReadRequest *request = queue->finished.first;
        if (piece) {
            end_piece(queue, piece);
        } else if (request) {
            list_remove(&queue->finished, request);
            request->done(request);
            came_back = true;
        } else {
            return came_back;
        }
    }
}

bool read_queue_has_room_for_hint(const ReadQueue *queue) {
    return !queue->waiting[READ_DEMAND].first && !queue->waiting[READ_HINT].first &&
           queue->bytes_in_flight < queue->hint_window;
}

Status read_request_status(const ReadRequest *request) {
    const Extent *extent = &request->extent;
    if (request->error == READ_HIT_END)
        return file_fail_truncated(extent->file, extent->offset + extent->length);
    if (request->error)
        return FAIL_SYSTEM(request->error,
                           "%s: cannot read %" PRIu64 " bytes at %" PRIu64 " (check the disk)",
                           extent->file->path, extent->length, extent->offset);
    return request->cancelled ? FAIL(STATUS_CANCELLED, "cancelled") : STATUS_OK;
}

static void count_down(ReadRequest *request) {
    --*(size_t *)request->user;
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
