/* Arithmetic on sizes, random numbers and the clock. */
#ifndef IO_BASE_BASICS_H
#define IO_BASE_BASICS_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* Returns the difference, or zero where it would be negative. */
static inline uint64_t subtract(uint64_t from, uint64_t amount) {
    return from > amount ? from - amount : 0;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t divide_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step;
}

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return divide_up(value, step) * step;
}

/* Returns a number below `bound` from a linear congruential generator, with the constants of Knuth's MMIX.
 * It is good enough to scatter test reads, and too weak for sampling tokens. */
static inline uint32_t random_below(uint64_t *state, uint32_t bound) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((*state >> 32) * bound >> 32);
}

static inline double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#endif
