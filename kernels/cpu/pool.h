/* A pool of threads that share out the pieces of one job at a time. Idle threads spin for a while, then
 * sleep. One thread at a time calls a pool. */
#ifndef KERNELS_CPU_POOL_H
#define KERNELS_CPU_POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "io/base/error.h"

typedef struct Pool Pool;

typedef struct {
    /* Called once for each piece, in any order. `thread` is below the pool's count; the caller is 0. */
    void (*run)(const void *context, size_t piece, uint32_t thread);
    const void *context;
    size_t pieces;
    /* Optional. The caller runs it between pieces, about every 50 us. */
    void (*poll)(void *user);
    void *poll_user;
    /* Optional. Pieces of a few microseconds are cheaper to claim up to this many at a time. */
    size_t batch;
    /* Optional. The job is so small that the caller does it sooner alone than it could share it out. */
    bool stays_with_caller;
    /* Optional. Once a poll has set this, the pieces that no thread has claimed are left undone. */
    const bool *abandoned;
} ParallelJob;

/* Returns the most memory that a pool touches, stacks included. */
size_t pool_bytes(uint32_t threads);
/* `threads` includes the caller's. */
Status pool_create(uint32_t threads, Pool **created);
/* Returns once every piece is done. A thread tends to get consecutive pieces. A job with fewer pieces than
 * the pool has threads goes to the first threads alone. */
void pool_run(Pool *pool, const ParallelJob *job);
/* Returns how many jobs the pools of this process have shared out among threads. Each is a fork and a join.
 */
uint64_t pool_forks(void);
/* Accepts NULL. */
void pool_destroy(Pool *pool);

#endif
