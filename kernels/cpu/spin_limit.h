/* Decides how long an idle worker spins before it sleeps. Spinning saves the system calls and the delay of
 * waking it, but wastes a core if the wait goes on. So a worker spins through waits for the disk only while
 * most of them have been short. */
#ifndef KERNELS_CPU_SPIN_LIMIT_H
#define KERNELS_CPU_SPIN_LIMIT_H

/* This bridges the gaps between a token's operations. */
#define SHORT_SPIN_SECONDS 200e-6
/* This covers a layer's misses on an NVMe disk: three experts of 3 MB take 3 ms at 3 GB/s. */
#define LONG_SPIN_SECONDS 4e-3

/* From 0 to this, so that one unusual wait changes nothing and two in a row do. */
enum { MAX_SPIN_SCORE = 3 };

typedef struct {
    int score; /* rises with each wait that only a long spin covers, and falls with each longer one */
} SpinLimit;

static inline double spin_limit_seconds(SpinLimit limit) {
    return limit.score > MAX_SPIN_SCORE / 2 ? LONG_SPIN_SECONDS : SHORT_SPIN_SECONDS;
}

static inline void spin_limit_record_wait(SpinLimit *limit, double seconds) {
    if (seconds > LONG_SPIN_SECONDS && limit->score > 0)
        limit->score--;
    if (seconds > SHORT_SPIN_SECONDS && seconds <= LONG_SPIN_SECONDS && limit->score < MAX_SPIN_SCORE)
        limit->score++;
}

#endif
