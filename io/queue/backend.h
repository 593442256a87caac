/* What the read queue needs from io_uring or from threads: start a read, and learn that one ended. */
#ifndef IO_QUEUE_BACKEND_H
#define IO_QUEUE_BACKEND_H

#include "io/queue/queue.h"

typedef struct ReadPiece {
    int fd;
    uint8_t *buffer;
    uint64_t offset;
    uint32_t length;
    int result; /* bytes read, or a negative errno */

    struct ReadPiece *next; /* for whoever holds the piece */
    ReadRequest *request;
    File *file;
    uint32_t retries;
} ReadPiece;

typedef struct ReadBackend ReadBackend;

struct ReadBackend {
    const char *name;
    /* At most `depth` pieces are ever started and not yet reaped. */
    void (*start)(ReadBackend *backend, ReadPiece *piece);
    /* Sends off what was started, and returns an ended piece; NULL if there is none and not `wait`. */
    ReadPiece *(*reap)(ReadBackend *backend, bool wait);
    void (*destroy)(ReadBackend *backend);
};

enum { READER_THREADS = 16, READER_STACK_BYTES = 128 << 10 };

Status uring_backend_create(uint32_t depth, ReadBackend **backend);
Status thread_backend_create(uint32_t depth, ReadBackend **backend);

/* Creates a queue over the given back end. It owns the back end from then on, even if it fails. */
Status read_queue_create_over(ReadBackend *backend, ReadQueueOptions options, ReadQueue **out);

#endif
