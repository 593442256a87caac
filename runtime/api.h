/* What the files that implement offload.h share. */
#ifndef RUNTIME_API_H
#define RUNTIME_API_H

#include "io/base/report.h"
#include "runtime/offload.h"

/* Copies a caller's struct, which may be NULL, or older or newer than ours, into one of our size. A
 * newer one that sets a member we lack is refused. */
Status struct_import(void *ours, size_t our_size, const void *theirs, const char *type);
/* Fills as much of a caller's struct as both know, and zeroes the rest. */
Status struct_export(void *theirs, const void *ours, size_t our_size, const char *type);

/* An Observer that calls a user's callbacks. It points to itself, so it must not be moved or copied. */
typedef struct {
    Observer observer;
    offload_progress_fn *progress;
    offload_cancel_fn *cancel;
    void *user;
} UserObserver;

void user_observer_init(UserObserver *observer, offload_progress_fn *progress, offload_cancel_fn *cancel,
                        void *user);

static inline offload_status public_status(Status status) {
    return (offload_status)status;
}

#endif
