/* The small calls of offload.h, and the conversions between its types and the internal ones. */
#include "runtime/api.h"

#include <stdlib.h>
#include <string.h>

#include "cache/prefetch/governor.h"
#include "io/base/machine.h"
#include "io/queue/queue.h"

/* These enums are converted by casts. Comparing their last values catches a member added to only one. */
#define SAME_VALUE(public, internal)                                                                         \
    _Static_assert((int)(public) == (int)(internal), "enums have drifted apart")
SAME_VALUE(OFFLOAD_CANCELLED, STATUS_CANCELLED);
SAME_VALUE(OFFLOAD_STAGE_PREFILL, STAGE_PREFILL);
SAME_VALUE(OFFLOAD_PREFETCH_OFF, PREFETCH_OFF);
SAME_VALUE(OFFLOAD_IO_THREADS, READ_THREADS);

/* No public struct comes near this, so a larger `size` was never set. */
enum { MAX_STRUCT_BYTES = 4096 };

/* Reads the `size` with which every public struct begins. */
static Status read_size(const void *theirs, const char *type, size_t *size) {
    memcpy(size, theirs, sizeof *size);
    if (*size < sizeof *size || *size > MAX_STRUCT_BYTES)
        return FAIL(STATUS_INVALID, "%s.size is %zu; set it to sizeof(%s)", type, *size, type);
    return STATUS_OK;
}

Status struct_import(void *ours, size_t our_size, const void *theirs, const char *type) {
    size_t size;
    memset(ours, 0, our_size);
    if (!theirs)
        return STATUS_OK;
    TRY(read_size(theirs, type, &size));
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i] != 0)
            return FAIL(STATUS_UNSUPPORTED, "%s sets a member that offload " OFFLOAD_VERSION " lacks", type);
    memcpy(ours, theirs, min_u64(size, our_size));
    return STATUS_OK;
}

Status struct_export(void *theirs, const void *ours, size_t our_size, const char *type) {
    size_t size;
    TRY(read_size(theirs, type, &size));
    memset(theirs, 0, size);
    memcpy(theirs, ours, min_u64(size, our_size));
    memcpy(theirs, &size, sizeof size);
    return STATUS_OK;
}

static void forward_progress(void *user, Stage stage, uint64_t done, uint64_t total) {
    const UserObserver *observer = user;
    if (observer->progress)
        observer->progress(observer->user, (offload_stage)stage, done, total);
}

static bool forward_cancel(void *user) {
    const UserObserver *observer = user;
    return observer->cancel && observer->cancel(observer->user);
}

void user_observer_init(UserObserver *observer, offload_progress_fn *progress, offload_cancel_fn *cancel,
                        void *user) {
    *observer =
        (UserObserver){.observer = {.progress = forward_progress, .cancel = forward_cancel, .user = observer},
                       .progress = progress,
                       .cancel = cancel,
                       .user = user};
}

const char *offload_version(void) {
    return OFFLOAD_VERSION;
}

const char *offload_last_error(void) {
    return error_message();
}

void offload_set_note_handler(void (*handler)(void *user, const char *line), void *user) {
    report_set_handler(handler, user);
}

void offload_free(void *memory) {
    free(memory);
}

uint64_t offload_peak_memory_bytes(void) {
    return process_peak_resident_bytes();
}
