/* Parallel reads straight into their buffers. A request is either a demand, which the caller needs now, or a
 * hint, which is a prefetch that may never be used. Requests are cut into pieces, so that a demand never
 * waits long behind a hint, and a hint can be dropped half way. A request "comes back" when its `done` is
 * called.
 *
 * The queue has no thread of its own: it moves inside read_queue_advance. One thread at a time uses
 * it, and a thread that exits must leave nothing in flight. It allocates nothing after creation. */
#ifndef IO_QUEUE_QUEUE_H
#define IO_QUEUE_QUEUE_H

#include "io/segments.h"

typedef struct ReadQueue ReadQueue;

/* The values are those of offload_io. */
typedef enum { READ_AUTO, READ_URING, READ_THREADS } ReadMethod;

typedef enum { READ_DEMAND, READ_HINT, READ_URGENCIES } ReadUrgency;

/* Aligned bytes that have yet to be issued, and that follow each other in a file as in a buffer. */
typedef struct {
    uint64_t offset, left;
    uint8_t *buffer;
} ReadRun;

/* How far a request to a segmented file has come. */
typedef struct {
    const Segment *unchecked, *unread, *end;
    uint8_t *unchecked_buffer, *unread_buffer;
    Attempt attempt;
} SegmentProgress;

/* The caller fills the first four members, and keeps the request in place until it comes back. */
typedef struct ReadRequest {
    Extent extent;
    uint8_t *buffer; /* aligned, with read_span(extent) bytes; the data lands at read_skip(extent) */
    void (*done)(struct ReadRequest *request); /* may submit, promote and cancel requests */
    void *user;

    uint64_t issued, landed; /* bytes asked of the disk, and received */
    ReadRun run;
    SegmentProgress segments;
    struct ReadRequest *previous, *next;
    uint32_t pieces_in_flight;
    int error; /* an errno, or one of those below */
    ReadUrgency urgency;
    bool waiting;   /* some pieces have yet to be issued */
    bool unchecked; /* all have landed, and some segments have yet to be checked */
    bool cancelled;
} ReadRequest;

enum { READ_HIT_END = -1, READ_DAMAGED = -2, READ_CHANGED = -3 };

/* A read takes whole blocks of a plain file, and whole segments of a segmented one. */
static inline size_t read_skip(Extent extent) {
    if (extent.file && extent.file->segments)
        return extent.length ? extent.offset - segments_find(extent.file->segments, extent.offset)->start : 0;
    return extent.offset % DIRECT_ALIGNMENT;
}

static inline size_t read_span(Extent extent) {
    if (extent.file && extent.file->segments)
        return segments_span(extent.file->segments, extent.offset, extent.length);
    return round_up(read_skip(extent) + extent.length, DIRECT_ALIGNMENT);
}

/* Returns the largest read_span that any `length` bytes within the extent can have. */
size_t read_span_limit(Extent within, uint64_t length);

/* Zeros choose the defaults. */
typedef struct {
    ReadMethod method;
    uint32_t depth;       /* pieces in flight */
    uint32_t piece_bytes; /* a multiple of DIRECT_ALIGNMENT */
} ReadQueueOptions;

/* READ_AUTO falls back to threads with a note; a named method that is unavailable is refused. */
Status read_queue_create(ReadQueueOptions options, ReadQueue **queue);
/* Returns the most memory that a queue with the default options uses. */
size_t read_queue_bytes(void);
/* Waits for the pieces in flight. */
void read_queue_destroy(ReadQueue *queue);
/* Returns "uring" or "threads". */
const char *read_queue_method(const ReadQueue *queue);

/* Pieces of work that may run on any threads, of which the caller's is number 0 and also polls. */
typedef struct {
    void (*run)(const void *context, size_t piece, uint32_t thread);
    void (*poll)(void *context);
    void *context;
    size_t pieces;
} SharedWork;

/* The threads that are idle while the caller waits, and so can help to check segments. If this is zeroed,
 * the caller checks alone. */
typedef struct {
    void (*share)(void *user, const SharedWork *work);
    void *user;
    uint32_t threads;
} Helpers;

/* Must be called before reading a segmented file. Its requests come back only once they are checked, and the
 * queue makes checks only within read_queue_step, or a read_queue_advance that waits. */
Status read_queue_enable_checks(ReadQueue *queue, const SegmentMap *map, Helpers helpers);
size_t read_queue_check_bytes(const SegmentMap *map, uint32_t threads);

typedef struct {
    uint64_t bytes;
    double seconds;
    uint64_t demanded_bytes;  /* of those, the bytes that the queue's user was waiting for */
    double demanded_seconds;  /* spent on them */
    double idle_disk_seconds; /* spent in rounds that ended with no read in flight */
} CheckCounters;

CheckCounters read_queue_check_counters(const ReadQueue *queue);

/* Hints are issued only behind all demands, and while fewer than so many bytes are in flight. */
typedef struct {
    uint64_t beside_demands, alone;
} HintWindow;

void read_queue_set_hint_window(ReadQueue *queue, HintWindow window);

void read_queue_submit(ReadQueue *queue, ReadRequest *request, ReadUrgency urgency);
/* Makes what remains of a hint a demand. */
void read_queue_promote(ReadQueue *queue, ReadRequest *request);
/* Drops the pieces that have not been issued, and if there were any, marks the request cancelled. It
 * still comes back. */
void read_queue_cancel(ReadQueue *queue, ReadRequest *request);
/* Cancels a request that nobody wants any more, even if all that it lacks is a check. */
void read_queue_discard(ReadQueue *queue, ReadRequest *request);
/* Issues what it can and hands finished requests to their `done`. With `wait` it first waits for one,
 * unless none is outstanding. Returns false if none came back. */
bool read_queue_advance(ReadQueue *queue, bool wait);
/* Waits as briefly as it can: it runs one round of checks, or else waits until one piece has been read. */
void read_queue_step(ReadQueue *queue);
/* Tells whether a hint submitted now would be issued at once. */
bool read_queue_has_room_for_hint(const ReadQueue *queue);
/* Returns the outcome of a request that has come back. */
Status read_request_status(const ReadRequest *request);

/* Reads them all as demands, and returns the first failure. They need only an extent and a buffer. */
Status read_queue_read_all(ReadQueue *queue, ReadRequest *requests, size_t count);

/* Returns how long at least one piece has been in flight, as far as the queue could see. */
double read_queue_busy_seconds(const ReadQueue *queue);

#endif
