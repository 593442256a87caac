/* The prefetch governor: decides how far to look ahead and which guesses to read, from how often each
 * kind of guess has come true and from what the disk was doing. It only advises, and reads no clock. */
#ifndef CACHE_PREFETCH_H
#define CACHE_PREFETCH_H

#include <stdbool.h>
#include <stdint.h>

/* The values are those of offload_prefetch. */
typedef enum { PREFETCH_AUTO, PREFETCH_ON, PREFETCH_OFF } PrefetchMode;

/* A guess is known by its distance in layers, from 1, and its rank at the early router, from 0. */
enum { MAX_LOOK_AHEAD = 2, MAX_GUESSES = 32 };

typedef struct {
    float right, made; /* fading counts */
} GuessRecord;

/* What one distance did during one token. */
typedef struct {
    double guessing_seconds;
    uint64_t useful_bytes, wasted_bytes; /* read before the layer routed */
} LookAheadCost;

typedef struct {
    double seconds, disk_busy_seconds;
    uint64_t bytes_read;
    uint64_t late_bytes; /* of right guesses from distance 1, that had not landed when their layer routed */
    LookAheadCost look_ahead[MAX_LOOK_AHEAD];
} TokenCost;

typedef struct {
    GuessRecord records[2][MAX_GUESSES]; /* of absent experts, then of resident ones */
    double profit;                       /* seconds a token, fading */
    double last_guessing_seconds;
    uint32_t tokens_tried, tokens_to_rest, last_rest;
} LookAhead;

typedef struct {
    PrefetchMode mode;
    uint32_t top_k;
    LookAhead distances[MAX_LOOK_AHEAD];
    double seconds, disk_busy_seconds, bytes_read, late_bytes; /* fading sums */
} Governor;

void governor_init(Governor *governor, PrefetchMode mode, uint32_t top_k);

/* Whether to apply the router that is `distance` layers ahead. */
bool governor_looks_ahead(const Governor *governor, uint32_t distance);
/* The chance that such a guess comes true. */
float governor_precision(const Governor *governor, uint32_t distance, uint32_t rank, bool resident);
bool governor_reads_guess(const Governor *governor, uint32_t distance, uint32_t rank);

void governor_record_guess(Governor *governor, uint32_t distance, uint32_t rank, bool resident, bool right);
void governor_record_token(Governor *governor, const TokenCost *cost);

#endif
