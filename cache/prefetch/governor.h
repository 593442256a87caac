/* The prefetch governor: decides how far to look ahead, which guesses to read and how much at a time, from
 * what guessing has earned and from what the disk was doing. It only advises, and reads no clock. */
#ifndef CACHE_PREFETCH_GOVERNOR_H
#define CACHE_PREFETCH_GOVERNOR_H

#include <stdbool.h>
#include <stdint.h>

/* The values are those of offload_prefetch. */
typedef enum { PREFETCH_AUTO, PREFETCH_ON, PREFETCH_OFF } PrefetchMode;

/* Distances are counted in layers, from 1. */
enum { MAX_LOOK_AHEAD = 2 };

/* What one distance did during one token. */
typedef struct {
    uint32_t guesses;
    /* The seconds that the quickest guess took. It stands for all of them, since slower ones also submitted
     * reads or were preempted. */
    double quickest_guess;
    uint64_t useful_bytes, wasted_bytes; /* read before the layer routed */
} LookAheadCost;

typedef struct {
    double seconds, waiting_seconds, disk_busy_seconds;
    uint32_t layers;
    uint64_t bytes_read;
    uint64_t late_bytes; /* of right guesses from distance 1, that had not landed when their layer routed */
    LookAheadCost look_ahead[MAX_LOOK_AHEAD];
} TokenCost;

typedef struct {
    double profit; /* seconds a token, fading */
    uint32_t tokens_tried, tokens_to_rest, last_rest;
} LookAhead;

typedef struct {
    PrefetchMode mode;
    LookAhead distances[MAX_LOOK_AHEAD];
    double layers, seconds, working_seconds, disk_busy_seconds, bytes_read, late_bytes; /* fading sums */
} Governor;

void governor_init(Governor *governor, PrefetchMode mode);

/* Whether to apply the router that is `distance` layers ahead. */
bool governor_looks_ahead(const Governor *governor, uint32_t distance);
/* Whether to read a guess that has this chance of coming true. */
bool governor_reads_guess(const Governor *governor, float confidence);
/* Returns the bytes that the disk can deliver before the next layer routes, when the current one has
 * computed for `worked_seconds`. */
double governor_bytes_in_time(const Governor *governor, double worked_seconds);

void governor_record_token(Governor *governor, const TokenCost *cost);

#endif
