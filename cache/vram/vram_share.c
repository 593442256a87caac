#include "cache/vram/vram_share.h"

#include <math.h>

/* Most of one token's time goes on reading the weights, which further tokens share. */
#define FURTHER_TOKEN_WORK 0.25
/* The weight of the newest measurement in the running mean of the CPU's rate. */
#define NEW_RATE_WEIGHT 0.1
/* An idle CPU seems a little faster each round, so that one slow measurement cannot exclude it for good. */
#define IDLE_FADE 0.995

double share_work(uint64_t bytes, uint32_t tokens) {
    return (double)bytes * (1 + FURTHER_TOKEN_WORK * (tokens - 1));
}

bool share_assign(WorkShare *share, uint64_t bytes, uint32_t tokens) {
    double work = share->cpu_work + share_work(bytes, tokens);
    double link_seconds = (double)(share->link_bytes + bytes) * share->link_seconds_per_byte;
    bool to_link = link_seconds > 0 && link_seconds < work * share->cpu_seconds_per_work;
    if (to_link)
        share->link_bytes += bytes;
    else
        share->cpu_work = work;
    return to_link;
}

double share_gain_of_link(WorkShare share, uint64_t bytes, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        share_assign(&share, bytes, 1);
    double shared = fmax(share.cpu_work * share.cpu_seconds_per_work,
                         (double)share.link_bytes * share.link_seconds_per_byte);
    return count * share_work(bytes, 1) * share.cpu_seconds_per_work - shared;
}

double share_cpu_rate(const WorkShare *share, double seconds) {
    double old = share->cpu_seconds_per_work;
    if (share->cpu_work == 0)
        return old * IDLE_FADE;
    return old + (seconds / share->cpu_work - old) * (old > 0 ? NEW_RATE_WEIGHT : 1);
}
