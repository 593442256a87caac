/* The vectors that the files of simd/ are written in. Those files are compiled once for each CPU level.
 * Arithmetic and bit operations are the compiler's own vector operators; the other primitives are declared
 * here and defined by the level's header in x86/ or arm/.
 *
 * The integer arguments of INLINE functions are constants once loops are unrolled, so tests on them cost
 * nothing, and small arrays of vectors stay in registers. */
#ifndef KERNELS_SIMD_VECTOR_H
#define KERNELS_SIMD_VECTOR_H

#include "io/base/basics.h"
#include "kernels/cpu/table.h"
#include "kernels/types/blocks.h"

#if defined(LEVEL_AVX512)
#define LEVEL_HEADER "kernels/x86/avx512.h"
#define LEVEL_NAME(name) name##_avx512
#define VECTOR_BYTES 64
#elif defined(LEVEL_NEON)
#define LEVEL_HEADER "kernels/arm/neon.h"
#define LEVEL_NAME(name) name##_neon
#define VECTOR_BYTES 16
#else
#define LEVEL_HEADER "kernels/x86/avx2.h"
#define LEVEL_NAME(name) name##_avx2
#define VECTOR_BYTES 32
#endif

/* Sanitizer builds define KEEP_LOOPS, because instrumenting the unrolled code takes minutes. */
#if defined(KEEP_LOOPS)
#define INLINE static inline
#define UNROLL
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

/* Makes the compiler produce a vector here, in a register. Left alone, it reorders long chains of sums
 * until they spill. */
#if defined(__aarch64__)
#define PIN(vector) __asm__ volatile("" : "+w"(vector))
#elif defined(EMULATED_AVX512)
#define PIN(vector) (void)(vector)
#else
#define PIN(vector) __asm__ volatile("" : "+v"(vector))
#endif

/* Two nested loops, fully unrolled, for an array of sums that must stay in registers. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declared here */
#define FOR_BLOCK(row, rows, column, columns)                                                                \
    UNROLL                                                                                                   \
    for (int row = 0; (row) < (rows); (row)++)                                                               \
        UNROLL                                                                                               \
    for (int column = 0; (column) < (columns); (column)++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Returns how many of the `left` remaining rows the next register block takes: `whole`, or from 1 to 4. With
 * eight left, two blocks of four keep the multipliers busier than one of six and one of two. */
static inline size_t block_size(size_t left, size_t whole) {
    return left == whole || left > whole + 2 ? whole : min_u64(left, 4);
}

enum { LANES = VECTOR_BYTES / 4, CACHE_LINE = 64 };

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
/* Raw bits, or 8-bit codes at four to a lane. */
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t Longs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t EightHalves __attribute__((vector_size(16)));

/* Returns 0, 1, 2 and so on. */
INLINE Ints lane_numbers(void);
INLINE Floats floats_splat(float value);
INLINE Words words_splat(uint32_t value);
/* a * b + c, rounded once */
INLINE Floats floats_fma(Floats a, Floats b, Floats c);
/* The maximum and minimum in each lane. A NaN in `b` gives NaN; a NaN in `a` may not. */
INLINE Floats floats_max(Floats a, Floats b);
INLINE Floats floats_min(Floats a, Floats b);
INLINE Ints ints_max(Ints a, Ints b);
/* These three reduce all the lanes to one number. */
INLINE float floats_sum(Floats v);
INLINE int32_t ints_largest(Ints v);
INLINE float floats_largest(Floats v);
/* Lane i takes v[index[i]]. The index must be the same within each run of four lanes, which lets NEON use a
 * broadcast. */
INLINE Floats floats_spread(Floats v, Ints index);
/* Lane i takes v[index[i]], for any indices below LANES. */
INLINE Floats floats_pick(Floats v, Ints index);
INLINE void words_transpose(Words v[LANES]);

INLINE Floats floats_load_f16(const void *from);
INLINE Floats floats_load_bf16(const void *from);
INLINE Floats floats_load_i8(const void *from);
INLINE void floats_store_f16(void *to, Floats v);
/* Converts the two f16 values at `from`, and repeats that pair across the vector. */
INLINE Floats floats_repeat_f16_pair(const void *from);
/* Of the sixteen floats made by taking each f16 value twice, returns the LANES from part * LANES on. */
INLINE Floats floats_double_f16(EightHalves halves, int part);
/* Rounds four vectors to one of signed bytes, ties to even. The values must fit. */
INLINE Words codes_round(const Floats v[4]);

/* Each of the next three functions defines a long sequence of bytes, and returns the VECTOR_BYTES of it that
 * start at `at`. That lets a weight type be written once for every vector width. */

/* The sequence is runs of 32 bytes, `stride` apart; a stride of 0 repeats one run. */
INLINE Words bytes_of_runs(const uint8_t *from, size_t stride, int at);
/* The sequence is runs of 16 bytes, `stride` apart, each taken twice. */
INLINE Words bytes_of_doubled_runs(const uint8_t *from, size_t stride, int at);
/* The sequence has a byte for each bit of 32-bit words that lie `stride` apart: `value` if set, else 0. */
INLINE Words bytes_of_bits(const uint8_t *from, size_t stride, int at, uint8_t value);
/* Negates byte i of `v` where bit at + i of `bits` is set. */
INLINE Words bytes_negate(Words v, const uint8_t *bits, int at);
/* Byte i is sixteen[index byte i], or 0 where that is 0x80. */
INLINE Words bytes_pick(const void *sixteen, Words index);
/* Works like bytes_pick, but each sixteen bytes are picked from the matching sixteen of `v`. */
INLINE Words bytes_shuffle(Words v, Words index);
/* Loads VECTOR_BYTES / 2 bytes, and widens each to 16 bits with zeros. */
INLINE Words bytes_widen(const void *from);
/* Joins VECTOR_BYTES / size pieces of 4 or 8 bytes. */
INLINE Words bytes_gather(const void *const *pieces, int size);

/* Adds the dot product of each lane's four codes to `partial`. Inputs are signed. Weights are unsigned
 * and of `bits` bits, except that 8-bit ones are signed values plus BYTE_CODE_OFFSET. A partial starts
 * at zero and takes at most dot_run(bits) steps; dot_finish then gives its 32-bit sums. Where
 * PARTIALS_ARE_SUMS, it may start anywhere. */
INLINE Ints dot_step(Ints partial, Words weights, Words inputs, int bits);
INLINE int dot_run(int bits);
INLINE Ints dot_finish(Ints partial);

/* The level's header also defines these constants. The first three size blocks of sums to its registers.
 *
 *   CODE_TOKENS        tokens that a quantised GEMM multiplies by two vectors of rows at once
 *   FLOAT_TOKENS       the same for float weights
 *   ATTENTION_VECTORS  vectors that attention multiplies by six rows at once
 *   CODE_GEMM_TOKENS   the fewest tokens for which unpacking quantised rows into a panel pays
 *   BYTE_CODE_OFFSET   128 if dot_step takes 8-bit weights as unsigned, and 0 if as signed
 *   PARTIALS_ARE_SUMS  whether dot_step keeps 32-bit sums, so that dot_finish has nothing to do
 */
#include LEVEL_HEADER

INLINE Words words_load(const void *from) {
    Words v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE Floats floats_load(const void *from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void floats_store(float *to, Floats v) {
    memcpy(to, &v, sizeof v);
}

/* Touches no more than `count` values; lanes past them are zero. */
INLINE Floats floats_load_some(const float *from, size_t count) {
    if (__builtin_expect(count >= LANES, 1))
        return floats_load(from);
    float padded[LANES] = {0};
    memcpy(padded, from, count * sizeof *from);
    return floats_load(padded);
}

INLINE void floats_store_some(float *to, Floats v, size_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        floats_store(to, v);
        return;
    }
    float whole[LANES];
    floats_store(whole, v);
    memcpy(to, whole, count * sizeof *to);
}

INLINE Floats floats_from_ints(Ints v) {
    return __builtin_convertvector(v, Floats);
}

/* `mask` is the result of a comparison. */
INLINE Floats floats_select(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

/* Returns e^x as 2^n * e^r, where n is the integer nearest to x / ln 2 and e^r is a Taylor series. The result
 * is exactly 0 from -88 down, infinite from 88.4 up, and NaN for NaN. */
INLINE Floats floats_exp(Floats x) {
    /* Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits. */
    const Floats rounder = floats_splat(0x1.8p23f + 127);
    x = floats_min(floats_splat(89), floats_max(floats_splat(-88), x));
    Floats shifted = floats_fma(x, floats_splat(1.44269504f), rounder);
    Floats n = shifted - rounder;
    Floats r = floats_fma(n, floats_splat(-0x1.62e4p-1f), x); /* ln 2, in two parts */
    r = floats_fma(n, floats_splat(-0x1.7f7d1cp-20f), r);
    static const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats sum = floats_splat(1.f / 720);
    UNROLL
    for (size_t i = 0; i < COUNT_OF(taylor); i++)
        sum = floats_fma(sum, r, floats_splat(taylor[i]));
    return sum * (Floats)((Words)shifted << 23);
}

/* A prefetch never faults, so its address may lie past the end of an object, where pointers may not. */
INLINE void prefetch_near(const void *base, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset)); /* NOLINT(performance-no-int-to-ptr) */
}

/* Works like prefetch_near, but leaves the first-level cache alone. */
INLINE void prefetch_far(const void *base, size_t offset) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, 2);
}

/* A loop that streams from RAM prefetches this many bytes ahead. Too few leave it waiting for RAM; too many
 * push lines out of the first-level cache before they are used. */
enum { STREAM_AHEAD = 8192 };

/* Prefetches a range a little at a time, so that RAM works while we compute. A kernel estimates how often it
 * will call prefetcher_tick, and the range is spread evenly over those calls. */
typedef struct {
    const uint8_t *data;
    size_t done, bytes, bytes_per_tick;
} Prefetcher;

INLINE Prefetcher prefetcher_start(const void *data, size_t bytes, size_t ticks) {
    return (Prefetcher){.data = data, .bytes = bytes, .bytes_per_tick = divide_up(bytes, max_u64(ticks, 1))};
}

INLINE void prefetcher_tick(Prefetcher *ahead) {
    size_t end = min_u64(ahead->done + ahead->bytes_per_tick, ahead->bytes);
    for (; ahead->done < end; ahead->done += CACHE_LINE)
        prefetch_far(ahead->data, ahead->done);
}

void LEVEL_NAME(fill_attention)(Kernels *kernels);
void LEVEL_NAME(fill_block_products)(Kernels *kernels);
void LEVEL_NAME(fill_codebook_products)(Kernels *kernels);
void LEVEL_NAME(fill_float_products)(Kernels *kernels);
void LEVEL_NAME(fill_nvfp4_products)(Kernels *kernels);
void LEVEL_NAME(fill_planar_products)(Kernels *kernels);
void LEVEL_NAME(fill_quantised_products)(Kernels *kernels);
void LEVEL_NAME(fill_recurrent)(Kernels *kernels);
void LEVEL_NAME(fill_rows)(Kernels *kernels);

#endif
