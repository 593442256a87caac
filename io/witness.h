/* Is told of bytes that a thread has just read, while they are still in its core's cache. */
#ifndef IO_WITNESS_H
#define IO_WITNESS_H

#include <stddef.h>
#include <stdint.h>

typedef struct Witness {
    /* Any number of threads may call it at once, with ranges in any order. */
    void (*saw)(const struct Witness *witness, const uint8_t *bytes, size_t count);
} Witness;

#endif
