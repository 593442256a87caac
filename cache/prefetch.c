#include "cache/prefetch.h"

#include "io/basics.h"

#define RECORD_FADE 0.995f
#define TOKEN_FADE 0.8
/* An early byte saves less than its reading time, since some reads would have hidden behind the hits. */
#define USEFUL_GAIN 0.6
/* A wrong byte costs less than its reading time, since the disk would have idled. */
#define WASTE_COST 0.3
/* Above the precision at which those two balance: a wrong guess also evicts. */
#define LEAST_PRECISION 0.45f
/* Looking further pays only while the disk is idle for much of a token that still waits for it. */
#define FURTHER_IDLE_SHARE 0.25
#define FURTHER_WAIT_SHARE 0.04

enum { TRIAL_TOKENS = 2, FIRST_REST = 16, LONGEST_REST = 128 };

void governor_init(Governor *governor, PrefetchMode mode, uint32_t top_k) {
    *governor = (Governor){.mode = mode, .top_k = top_k};
}

bool governor_looks_ahead(const Governor *governor, uint32_t distance) {
    if (governor->mode != PREFETCH_AUTO)
        return governor->mode == PREFETCH_ON && distance == 1;
    if (governor->distances[distance - 1].tokens_to_rest > 0)
        return false;
    return distance == 1 || (governor_looks_ahead(governor, distance - 1) &&
                             governor->waiting_seconds > FURTHER_WAIT_SHARE * governor->seconds &&
                             governor->disk_busy_seconds < (1 - FURTHER_IDLE_SHARE) * governor->seconds);
}

float governor_precision(const Governor *governor, uint32_t distance, uint32_t rank, bool resident) {
    const GuessRecord *record = &governor->distances[distance - 1].records[resident][rank];
    float prior = rank < governor->top_k ? 0.6f : 0.1f;
    return (record->right + 2 * prior) / (record->made + 2);
}

bool governor_reads_guess(const Governor *governor, uint32_t distance, uint32_t rank) {
    if (governor->mode == PREFETCH_ON)
        return rank < governor->top_k;
    return governor_precision(governor, distance, rank, false) >= LEAST_PRECISION;
}

void governor_record_guess(Governor *governor, uint32_t distance, uint32_t rank, bool resident, bool right) {
    GuessRecord *record = &governor->distances[distance - 1].records[resident][rank];
    record->right = record->right * RECORD_FADE + (float)right;
    record->made = record->made * RECORD_FADE + 1;
}

/* A distance that loses time rests, for longer each time that a new trial loses too. */
static void settle_account(LookAhead *look, const LookAheadCost *cost, double seconds_per_byte) {
    double bytes = USEFUL_GAIN * (double)cost->useful_bytes - WASTE_COST * (double)cost->wasted_bytes;
    look->profit = look->profit * TOKEN_FADE + bytes * seconds_per_byte - cost->guessing_seconds;
    if (++look->tokens_tried < TRIAL_TOKENS)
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
    governor->waiting_seconds = governor->waiting_seconds * TOKEN_FADE + cost->waiting_seconds;
    governor->disk_busy_seconds = governor->disk_busy_seconds * TOKEN_FADE + cost->disk_busy_seconds;
    governor->bytes_read = governor->bytes_read * TOKEN_FADE + (double)cost->bytes_read;
    double seconds_per_byte = governor->disk_busy_seconds / (governor->bytes_read + 1);
    for (uint32_t i = 0; i < MAX_LOOK_AHEAD; i++) {
        LookAhead *look = &governor->distances[i];
        if (look->tokens_to_rest > 0)
            look->tokens_to_rest--;
        else if (cost->look_ahead[i].guessing_seconds > 0)
            settle_account(look, &cost->look_ahead[i], seconds_per_byte);
    }
}
