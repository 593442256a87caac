/* The inside of the read queue, shared by its two parts: moving bytes (queue.c) and checking those of a
 * segmented file (checks.c). */
#ifndef IO_QUEUE_STATE_H
#define IO_QUEUE_STATE_H

#include "io/queue/backend.h"

typedef struct {
    ReadRequest *first, *last;
} RequestList;

typedef struct SegmentChecker SegmentChecker;

struct ReadQueue {
    ReadBackend *backend;
    uint32_t piece_bytes;
    RequestList waiting[READ_URGENCIES], unchecked[READ_URGENCIES], finished;
    uint64_t bytes_in_flight;
    uint32_t demand_pieces; /* in flight */
    HintWindow hint_window;
    double busy_since, busy_seconds;
    SegmentChecker *checker;
    CheckCounters checks;
    ReadPiece *spare;
    ReadPiece pieces[];
};

static inline void list_append(RequestList *list, ReadRequest *request) {
    request->previous = list->last;
    request->next = NULL;
    *(list->last ? &list->last->next : &list->first) = request;
    list->last = request;
}

static inline void list_remove(RequestList *list, ReadRequest *request) {
    *(request->previous ? &request->previous->next : &list->first) = request->next;
    *(request->next ? &request->next->previous : &list->last) = request->previous;
}

/* Takes in the pieces that have ended and issues more, without handing any request back. */
void queue_keep_reading(ReadQueue *queue);

/* Sets a segmented request to read from its first unchecked segment on. */
void checks_start_reading(ReadRequest *request);
/* Gives a segmented request its next run of segments that lie in the file as they do in the buffer. */
void checks_next_run(ReadRequest *request);
/* Takes over a segmented request that has no piece left to read. */
void checks_receive(ReadQueue *queue, ReadRequest *request);
/* Checks a few of the segments that have landed, those of demands first. */
void checks_run(ReadQueue *queue);
/* Sets and returns the error of a segmented request's latest attempt. */
Status checks_describe_failure(const ReadRequest *request);
void checker_destroy(SegmentChecker *checker);

#endif
