/* The thread pool. Each thread starts on its own run of consecutive pieces, so that it streams through
 * memory, and then steals from the other threads' runs. A job waits only for the threads that joined it, so
 * one that is asleep or has lost its core delays nobody. */
#include "kernels/cpu/pool.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "kernels/cpu/spin_limit.h"

#define STACK_BYTES (128 * KIB)
/* After this long, a spinning thread also offers its core to others. */
#define YIELD_SECONDS 25e-6
/* The interval between polls that pool.h promises. */
#define POLL_SECONDS 50e-6

/* Reading the clock costs more than checking a word, so it is done once for this many checks. */
enum { SPINS_PER_CLOCK_READ = 128 };

/* Pool.gate admits workers to the current job. It has two flags, and its lower bits count the workers that
 * have joined and not yet left. */
enum { GATE_OPEN = 1 << 30, GATE_CALLER_ASLEEP = 1 << 29, GATE_WORKERS = GATE_CALLER_ASLEEP - 1 };

typedef struct {
    _Alignas(64) atomic_size_t next; /* the first unclaimed piece of this worker's run */
    size_t end;
    Pool *pool;
    pthread_t thread;
    atomic_bool asleep;
} PoolWorker;

struct Pool {
    /* Workers read `job` and the runs only while inside the gate; the caller writes them only while
     * it is shut and empty. */
    _Alignas(64) atomic_uint gate;
    atomic_uint generation; /* bumped for each job; idle workers watch it */
    atomic_uint runs;       /* the current job has a run for each of this many threads, and needs no others */
    atomic_uint sleepers;
    atomic_bool stopping;
    ParallelJob job;
    _Alignas(64) uint32_t threads;
    uint32_t started;
    _Alignas(64) double next_poll;
    PoolWorker workers[];
};

static _Atomic uint64_t forks;

/* Sleeps while the word has this value, until a wake shares one of the bits. */
static void futex_wait(atomic_uint *word, unsigned value, unsigned bits) {
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value, NULL, NULL, bits);
}

static void futex_wake(atomic_uint *word, unsigned bits) {
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, bits);
}

/* A futex tells 32 kinds of sleeper apart, so the threads from the 32nd on share a bit. */
static unsigned wake_bit(uint32_t thread) {
    return 1u << min_u64(thread, 31);
}

/* Spins until `seconds` after `start`. Returns true as soon as the word differs from `value`. */
static bool spin_while(const atomic_uint *word, unsigned value, double start, double seconds) {
    double waited;
    do {
        for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
            if (atomic_load_explicit(word, memory_order_relaxed) != value)
                return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb");
#endif
        }
        /* With more threads than cores, the thread that we wait for may need this one. Not at once,
         * though: another program would keep the core for a whole time slice. */
        waited = clock_seconds() - start;
        if (waited > YIELD_SECONDS)
            sched_yield();
    } while (waited < seconds);
    return false;
}

static bool is_abandoned(const ParallelJob *job) {
    return job->abandoned && *job->abandoned;
}

static void poll_if_due(Pool *pool, const ParallelJob *job) {
    if (!job->poll)
        return;
    double now = clock_seconds();
    if (now >= pool->next_poll) {
        job->poll(job->poll_user);
        pool->next_poll = now + POLL_SECONDS;
    }
    if (!is_abandoned(job))
        return;
    /* Marking every piece as claimed ends the job as soon as the running pieces finish. */
    for (uint32_t i = 0; i < pool->threads; i++)
        atomic_store_explicit(&pool->workers[i].next, pool->workers[i].end, memory_order_relaxed);
}

static void take_pieces(Pool *pool, uint32_t thread) {
    const ParallelJob job = pool->job;
    uint32_t runs = atomic_load_explicit(&pool->runs, memory_order_relaxed);
    for (uint32_t i = 0; thread < runs && i < runs; i++) {
        PoolWorker *owner = &pool->workers[(thread + i) % runs];
        for (;;) {
            size_t next = atomic_load_explicit(&owner->next, memory_order_relaxed);
            if (next >= owner->end)
                break;
            /* Claims shrink towards the end of a run, so that the threads finish together. */
            size_t count = max_u64(1, min_u64(job.batch, (owner->end - next) / 4));
            size_t first = atomic_fetch_add_explicit(&owner->next, count, memory_order_relaxed);
            for (size_t piece = first; piece < min_u64(first + count, owner->end); piece++)
                job.run(job.context, piece, thread);
            if (thread == 0)
                poll_if_due(pool, &job);
        }
    }
}

static void join_job(Pool *pool, uint32_t thread) {
    unsigned gate = atomic_load(&pool->gate);
    do {
        if (!(gate & GATE_OPEN))
            return;
    } while (!atomic_compare_exchange_weak(&pool->gate, &gate, gate + 1));
    take_pieces(pool, thread);
    /* The last worker to leave wakes the caller, if that has gone to sleep in shut_gate. */
    unsigned before_leaving = atomic_fetch_sub(&pool->gate, 1);
    if (before_leaving == GATE_CALLER_ASLEEP + 1)
        futex_wake(&pool->gate, FUTEX_BITSET_MATCH_ANY);
}

static void *worker_main(void *argument) {
    PoolWorker *worker = argument;
    Pool *pool = worker->pool;
    uint32_t thread = (uint32_t)(worker - pool->workers);
    SpinLimit limit = {0};
    for (;;) {
        unsigned seen = atomic_load(&pool->generation);
        if (atomic_load(&pool->stopping))
            return NULL;
        if (thread < atomic_load_explicit(&pool->runs, memory_order_relaxed))
            join_job(pool, thread);
        double idle_since = clock_seconds();
        if (!spin_while(&pool->generation, seen, idle_since, spin_limit_seconds(limit))) {
            /* Either announce() sees this worker, or the futex sees the new generation. */
            atomic_store(&worker->asleep, true);
            atomic_fetch_add(&pool->sleepers, 1);
            futex_wait(&pool->generation, seen, wake_bit(thread));
            atomic_fetch_sub(&pool->sleepers, 1);
            atomic_store(&worker->asleep, false);
        }
        spin_limit_record_wait(&limit, clock_seconds() - idle_since);
    }
}

/* Tells the first `threads` threads that there is something new. Any others that sleep go on sleeping. */
static void announce(Pool *pool, uint32_t threads) {
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers) == 0)
        return;
    unsigned bits = 0;
    for (uint32_t thread = 1; thread < threads; thread++)
        if (atomic_load(&pool->workers[thread].asleep))
            bits |= wake_bit(thread);
    if (bits != 0)
        futex_wake(&pool->generation, bits);
}

/* Admits no more workers, and waits until those that joined have left. */
static void shut_gate(Pool *pool) {
    atomic_fetch_and(&pool->gate, ~(unsigned)GATE_OPEN);
    for (;;) {
        unsigned gate = atomic_load(&pool->gate);
        if (!(gate & GATE_WORKERS))
            return;
        if (spin_while(&pool->gate, gate, clock_seconds(), SHORT_SPIN_SECONDS))
            continue;
        if (atomic_compare_exchange_strong(&pool->gate, &gate, gate | GATE_CALLER_ASLEEP))
            futex_wait(&pool->gate, gate | GATE_CALLER_ASLEEP, FUTEX_BITSET_MATCH_ANY);
    }
}

void pool_run(Pool *pool, const ParallelJob *job) {
    if (pool->threads == 1 || job->pieces <= 1 || job->stays_with_caller) {
        for (size_t piece = 0; piece < job->pieces && !is_abandoned(job); piece++) {
            if (job->pieces > 1)
                poll_if_due(pool, job);
            job->run(job->context, piece, 0);
        }
        return;
    }
    atomic_fetch_add_explicit(&forks, 1, memory_order_relaxed);
    uint32_t runs = min_u64(pool->threads, job->pieces);
    pool->job = *job;
    atomic_store_explicit(&pool->runs, runs, memory_order_relaxed);
    for (uint32_t i = 0; i < runs; i++) {
        atomic_store_explicit(&pool->workers[i].next, job->pieces * i / runs, memory_order_relaxed);
        pool->workers[i].end = job->pieces * (i + 1) / runs;
    }
    atomic_store_explicit(&pool->gate, GATE_OPEN, memory_order_release);
    announce(pool, runs);
    /* A poll may submit reads, which takes a while. This is the cheapest moment, as the workers are busy. */
    pool->next_poll = 0;
    poll_if_due(pool, job);
    take_pieces(pool, 0);
    shut_gate(pool);
}

uint64_t pool_forks(void) {
    return atomic_load_explicit(&forks, memory_order_relaxed);
}

size_t pool_bytes(uint32_t threads) {
    return sizeof(Pool) + threads * sizeof(PoolWorker) + (threads - 1) * STACK_BYTES;
}

static int start_worker(PoolWorker *worker) {
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error)
        return error;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    error = pthread_create(&worker->thread, &attributes, worker_main, worker);
    pthread_attr_destroy(&attributes);
    /* Thread-local storage is taken from the stack, and a host program may have more than fits. */
    return error == EINVAL ? pthread_create(&worker->thread, NULL, worker_main, worker) : error;
}

Status pool_create(uint32_t threads, Pool **created) {
    size_t bytes = sizeof(Pool) + threads * sizeof(PoolWorker);
    Pool *pool = aligned_alloc(_Alignof(Pool), bytes);
    if (!pool)
        return FAIL_NO_MEMORY();
    memset(pool, 0, bytes);
    pool->threads = threads;

    /* Workers inherit this mask, which leaves the program's signals to its own threads. */
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int error = 0;
    while (!error && pool->started + 1 < threads) {
        PoolWorker *worker = &pool->workers[pool->started + 1];
        worker->pool = pool;
        error = start_worker(worker);
        if (!error)
            pool->started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        pool_destroy(pool);
        return FAIL_SYSTEM(error, "cannot start %u threads (ask for fewer)", threads);
    }
    *created = pool;
    return STATUS_OK;
}

void pool_destroy(Pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    announce(pool, pool->threads);
    for (uint32_t i = 1; i <= pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}
