#include "cache/prefetch/governor.h"

#include <math.h>

#include "io/base/basics.h"

/* With each token, the running sums and the profits keep this share of their value. A higher share is
 * steadier, and follows a change more slowly. */
#define TOKEN_FADE 0.8
#define PROFIT_FADE 0.9
/* An early byte saves less than its reading time, since some reads would have hidden behind the hits. */
#define USEFUL_GAIN 0.6
/* A wrong byte costs a part of its reading time: memory bandwidth on an idle disk, and on a busy one also
 * the demands that it delays. */
#define IDLE_WASTE_COST 0.4
#define BUSY_WASTE_COST 0.75
/* Of the time until a layer routes, the rest goes to the disk's latency and to the last piece. */
#define DELIVERY_SHARE 0.7
/* Looking further pays only while right guesses come too late on a disk that is often idle. */
#define FURTHER_IDLE_SHARE 0.25
#define FURTHER_LATE_SHARE 0.1

/* A distance is tried for TRIAL_TOKENS before it is judged. One that loses time is turned off for a rest,
 * counted in tokens. */
enum { TRIAL_TOKENS = 2, FIRST_REST = 16, LONGEST_REST = 128 };

void governor_init(Governor *governor, PrefetchMode mode) {
    *governor = (Governor){.mode = mode};
}

static double busy_share(const Governor *governor) {
    return governor->seconds > 0 ? governor->disk_busy_seconds / governor->seconds : 1;
}

static double seconds_per_byte(const Governor *governor) {
    return governor->disk_busy_seconds / (governor->bytes_read + 1);
}

static double waste_cost(const Governor *governor) {
    return IDLE_WASTE_COST + (BUSY_WASTE_COST - IDLE_WASTE_COST) * busy_share(governor);
}

bool governor_looks_ahead(const Governor *governor, uint32_t distance) {
    if (governor->mode != PREFETCH_AUTO)
        return governor->mode == PREFETCH_ON && distance == 1;
    if (governor->distances[distance - 1].tokens_to_rest > 0)
        return false;
    double late_seconds = governor->late_bytes * seconds_per_byte(governor);
    return distance == 1 ||
           (governor_looks_ahead(governor, distance - 1) && busy_share(governor) < 1 - FURTHER_IDLE_SHARE &&
            late_seconds > FURTHER_LATE_SHARE * governor->seconds);
}

bool governor_reads_guess(const Governor *governor, float confidence) {
    return confidence * USEFUL_GAIN >= (1 - confidence) * waste_cost(governor);
}

double governor_bytes_in_time(const Governor *governor, double worked_seconds) {
    if (seconds_per_byte(governor) <= 0)
        return 0;
    double seconds_left = governor->working_seconds / governor->layers - worked_seconds;
    return DELIVERY_SHARE * fmax(seconds_left, 0) / seconds_per_byte(governor);
}

/* Updates a distance's profit. If it is losing time it rests, for twice as long each time that a new trial
 * loses too. */
static void update_profit(const Governor *governor, LookAhead *look, const LookAheadCost *cost) {
    double bytes =
        USEFUL_GAIN * (double)cost->useful_bytes - waste_cost(governor) * (double)cost->wasted_bytes;
    look->profit = look->profit * PROFIT_FADE + bytes * seconds_per_byte(governor) -
                   cost->guesses * cost->quickest_guess;
    look->tokens_tried++;
    if (look->tokens_tried < TRIAL_TOKENS)
        return;
    if (look->profit >= 0) {
        look->last_rest /= 2;
        return;
    }
    look->last_rest = (uint32_t)min_u64(max_u64(2 * look->last_rest, FIRST_REST), LONGEST_REST);
    look->tokens_to_rest = look->last_rest;
    look->tokens_tried = 0;
    look->profit = 0;
}

void governor_record_token(Governor *governor, const TokenCost *cost) {
    governor->seconds = governor->seconds * TOKEN_FADE + cost->seconds;
    governor->layers = governor->layers * TOKEN_FADE + cost->layers;
    governor->working_seconds =
        governor->working_seconds * TOKEN_FADE + cost->seconds - cost->waiting_seconds;
    governor->disk_busy_seconds = governor->disk_busy_seconds * TOKEN_FADE + cost->disk_busy_seconds;
    governor->bytes_read = governor->bytes_read * TOKEN_FADE + (double)cost->bytes_read;
    governor->late_bytes = governor->late_bytes * TOKEN_FADE + (double)cost->late_bytes;
    for (uint32_t i = 0; i < MAX_LOOK_AHEAD; i++) {
        LookAhead *look = &governor->distances[i];
        if (look->tokens_to_rest > 0)
            look->tokens_to_rest--;
        else if (cost->look_ahead[i].guesses > 0)
            update_profit(governor, look, &cost->look_ahead[i]);
    }
}
