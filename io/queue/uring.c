/* The read queue's back end on io_uring. Pieces are collected as they start, and submitted together when the
 * queue next asks for one that has ended. The submitting thread has arithmetic to do, and would be put to
 * sleep if the disk's queue were full. So pieces that might not fit are left to the kernel's worker threads.
 * The others are not, because a worker has to wait for a free core first. */
#include <errno.h>
#include <liburing.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/queue/backend.h"

typedef struct {
    ReadBackend backend;
    struct io_uring ring;
    ReadPiece *unsent, **unsent_end; /* started, and not yet known to the kernel */
    uint32_t sent;                   /* pieces that the kernel has, and that have not been reaped */
    uint64_t disk_requests;          /* that the started pieces may take, on all disks together */
    bool broken;                     /* the kernel has refused a submission for good */
} UringBackend;

static uint64_t requests_of(const ReadPiece *piece) {
    return divide_up(piece->length, max_u64(piece->file->disk.request_bytes, DIRECT_ALIGNMENT));
}

static void uring_start(ReadBackend *backend, ReadPiece *piece) {
    UringBackend *uring = (UringBackend *)backend;
    piece->next = NULL;
    *uring->unsent_end = piece;
    uring->unsent_end = &piece->next;
    uring->disk_requests += requests_of(piece);
    if (uring->broken)
        return;
    /* The ring has an entry for every piece. */
    struct io_uring_sqe *entry = io_uring_get_sqe(&uring->ring);
    io_uring_prep_read(entry, piece->fd, piece->buffer, piece->length, piece->offset);
    io_uring_sqe_set_data(entry, piece);
    /* Half of the disk's queue is left to other programs. A piece that is tried again may have failed for
     * want of a worker. */
    if (uring->disk_requests > piece->file->disk.requests / 2 && piece->retries == 0)
        io_uring_sqe_set_flags(entry, IOSQE_ASYNC);
}

static ReadPiece *take_unsent(UringBackend *uring) {
    ReadPiece *piece = uring->unsent;
    uring->unsent = piece->next;
    if (!uring->unsent)
        uring->unsent_end = &uring->unsent;
    return piece;
}

static void send_pieces(UringBackend *uring) {
    int count = io_uring_submit(&uring->ring);
    uring->broken = count < 0 && count != -EINTR && count != -EAGAIN && count != -EBUSY;
    for (int i = 0; i < count && uring->unsent; i++) {
        take_unsent(uring);
        uring->sent++;
    }
}

/* Reads a piece on the calling thread, so that a ring which stops working slows the program but does not hang
 * it. */
static ReadPiece *read_in_place(ReadPiece *piece) {
    ssize_t count = pread(piece->fd, piece->buffer, piece->length, (off_t)piece->offset);
    piece->result = count < 0 ? -errno : (int)count;
    return piece;
}

/* Returns a piece that the kernel has finished, or NULL if there is none or the wait was interrupted. */
static ReadPiece *take_completed(UringBackend *uring, bool wait) {
    if (uring->sent == 0)
        return NULL;
    struct io_uring_cqe *completion;
    int result =
        wait ? io_uring_wait_cqe(&uring->ring, &completion) : io_uring_peek_cqe(&uring->ring, &completion);
    if (result != 0)
        return NULL;
    ReadPiece *piece = io_uring_cqe_get_data(completion);
    /* The kernel cancels a worker's read if it cannot start the worker, or if the submitting thread ends. */
    piece->result = completion->res == -ECANCELED ? -EAGAIN : completion->res;
    io_uring_cqe_seen(&uring->ring, completion);
    uring->sent--;
    return piece;
}

static ReadPiece *uring_reap(ReadBackend *backend, bool wait) {
    UringBackend *uring = (UringBackend *)backend;
    for (;;) {
        if (uring->unsent && !uring->broken)
            send_pieces(uring);
        ReadPiece *piece =
            uring->unsent && uring->broken ? read_in_place(take_unsent(uring)) : take_completed(uring, wait);
        if (piece)
            uring->disk_requests -= requests_of(piece);
        if (piece || !wait)
            return piece;
        sched_yield();
    }
}

static void uring_destroy(ReadBackend *backend) {
    io_uring_queue_exit(&((UringBackend *)backend)->ring);
    free(backend);
}

/* Tells whether the kernel supports reads on this ring. It also submits an empty operation, since some
 * sandboxes allow a ring to be set up and refuse the calls that use it. */
static bool can_read(struct io_uring *ring) {
    struct io_uring_probe *probe = io_uring_get_probe_ring(ring);
    bool supported = probe && io_uring_opcode_supported(probe, IORING_OP_READ);
    io_uring_free_probe(probe);
    struct io_uring_cqe *completion;
    io_uring_prep_nop(io_uring_get_sqe(ring));
    if (!supported || io_uring_submit(ring) != 1 || io_uring_wait_cqe(ring, &completion) != 0)
        return false;
    io_uring_cqe_seen(ring, completion);
    return true;
}

Status uring_backend_create(uint32_t depth, ReadBackend **backend) {
    UringBackend *uring = calloc(1, sizeof *uring);
    if (!uring)
        return FAIL_NO_MEMORY();
    int result = io_uring_queue_init(depth, &uring->ring, 0);
    if (result < 0) {
        free(uring);
        return FAIL_SYSTEM(-result, "io_uring is unavailable");
    }
    uring->backend =
        (ReadBackend){.name = "uring", .start = uring_start, .reap = uring_reap, .destroy = uring_destroy};
    uring->unsent_end = &uring->unsent;
    if (!can_read(&uring->ring)) {
        uring_destroy(&uring->backend);
        return FAIL(STATUS_UNSUPPORTED,
                    "io_uring is unavailable: this kernel or sandbox does not let it read");
    }
    *backend = &uring->backend;
    return STATUS_OK;
}
