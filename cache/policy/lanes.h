/* Arithmetic on eight floats at a time, for the reuse predictor. The functions are rough, but smooth and
 * monotonic, which is all that a learner needs. They use only operations that round alike on every
 * machine. */
#ifndef CACHE_POLICY_LANES_H
#define CACHE_POLICY_LANES_H

#include <stddef.h>
#include <stdint.h>

#include "io/base/basics.h"

enum { LANES = 8 };

typedef float Lanes __attribute__((vector_size(32), aligned(32)));
typedef int32_t LaneBits __attribute__((vector_size(32), aligned(32)));

/* WIDE compiles a function for AVX2 as well. The dynamic loader chooses the version, and does so before
 * ThreadSanitizer has started, so such builds go without. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

/* Takes on the instruction set of its caller, and never passes a vector in a call. */
#define INLINED static inline __attribute__((always_inline))

/* Put this before a short loop over an array that should live in registers. */
#define UNROLLED _Pragma("GCC unroll 16")

INLINED Lanes lanes_of(float value) {
    return (Lanes){value, value, value, value, value, value, value, value};
}

/* Returns `value` where `test` is not negative, and 0 elsewhere. */
INLINED Lanes lanes_gate(Lanes value, Lanes test) {
    return (Lanes)((LaneBits)value & ~((LaneBits)test >> 31));
}

INLINED Lanes lanes_max(Lanes a, Lanes b) {
    LaneBits less = (LaneBits)(a - b) >> 31;
    return (Lanes)(((LaneBits)a & ~less) | ((LaneBits)b & less));
}

/* A float's bits, read as an integer, are close to its logarithm. */
#define ONE_BITS 0x3f800000
#define BITS_PER_OCTAVE 8388608.0f

INLINED Lanes lanes_log2(Lanes positive) {
    return __builtin_convertvector((LaneBits)positive - ONE_BITS, Lanes) * (1 / BITS_PER_OCTAVE);
}

INLINED Lanes lanes_exp2(Lanes power) {
    power = -lanes_max(-lanes_max(power, lanes_of(-30)), lanes_of(-30));
    return (Lanes)(__builtin_convertvector(power * BITS_PER_OCTAVE, LaneBits) + ONE_BITS);
}

INLINED Lanes lanes_root(Lanes positive) {
    return (Lanes)(((LaneBits)positive >> 1) + ONE_BITS / 2);
}

/* Turns the base-2 logarithm of the odds into a probability. */
INLINED Lanes lanes_chance(Lanes log_odds) {
    return 1 / (1 + lanes_exp2(-log_odds));
}

INLINED float lanes_sum(Lanes v) {
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

/* The model's weights flush the CPU's caches between two visits to a layer, so the predictor's data is
 * always cold. */
INLINED void prefetch_bytes(const void *start, size_t size) {
    for (size_t offset = 0; offset < size; offset += 64)
        __builtin_prefetch((const char *)start + offset);
}

enum { BUMP_ALIGNMENT = 64 };

/* Hands out consecutive parts of one allocation. With a NULL base it only adds up their sizes. */
typedef struct {
    char *base;
    size_t used;
} BumpAllocator;

static inline void *bump_allocate(BumpAllocator *allocator, size_t count, size_t size) {
    size_t start = allocator->used;
    allocator->used += round_up(count * size, BUMP_ALIGNMENT);
    return allocator->base ? allocator->base + start : NULL;
}

#endif
