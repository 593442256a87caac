/* Stands in for the compiler's header, so that the AVX-512 kernels run on any x86-64: SIMDe, and the few
 * intrinsics that its version 0.7.4 lacks. */
#ifndef TESTS_SIMDE_IMMINTRIN_H
#define TESTS_SIMDE_IMMINTRIN_H

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <math.h>
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#define VECTOR_OF(type, count) type __attribute__((vector_size((count) * sizeof(type))))
#define CONVERT(v, from, to, count) __builtin_convertvector((VECTOR_OF(from, count))(v), VECTOR_OF(to, count))

typedef union {
    __m512 whole;
    __m256 halves[2];
    float lanes[16];
} EmulatedFloats;

static inline __m512 emulated_from_halves(__m256i v) {
    EmulatedFloats out = {.halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(v)),
                                     _mm256_cvtph_ps(_mm256_extracti128_si256(v, 1))}};
    return out.whole;
}

/* SIMDe's own conversion does not round to even. */
static inline __m256i emulated_to_halves(__m512 v) {
    __extension__ VECTOR_OF(_Float16, 16) out;
    for (int i = 0; i < 16; i++)
        out[i] = __extension__(_Float16) v[i];
    return (__m256i)out;
}

static inline __m512i emulated_round(__m512 v) {
    VECTOR_OF(int32_t, 16) out;
    for (int i = 0; i < 16; i++)
        out[i] = fabsf(v[i]) < 0x1p31f ? (int32_t)nearbyintf(v[i]) : INT32_MIN;
    return (__m512i)out;
}

static inline __m512 emulated_permute(__m512 v, int picks) {
    __m512 out;
    for (int i = 0; i < 16; i++)
        out[i] = v[i / 4 * 4 + (picks >> 2 * (i % 4) & 3)];
    return out;
}

static inline float emulated_sum(__m512 v) {
    for (int step = 8; step > 0; step /= 2)
        for (int i = 0; i < step; i++)
            v[i] += v[i + step];
    return v[0];
}

static inline float emulated_largest(__m512 v) {
    for (int i = 1; i < 16; i++)
        v[0] = v[0] > v[i] ? v[0] : v[i];
    return v[0];
}

static inline int32_t emulated_largest_int(__m512i vector) {
    VECTOR_OF(int32_t, 16) v = (VECTOR_OF(int32_t, 16))vector;
    for (int i = 1; i < 16; i++)
        v[0] = v[0] > v[i] ? v[0] : v[i];
    return v[0];
}

/* The hardware rounds once. */
static inline __m512 emulated_fma(__m512 a, __m512 b, __m512 c) {
    for (int i = 0; i < 16; i++)
        c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps emulated_fma
#define _mm512_cvtepi32_ps(v) ((__m512)CONVERT(v, int32_t, float, 16))
#define _mm512_cvtepi8_epi32(v) ((__m512i)CONVERT(v, int8_t, int32_t, 16))
#define _mm512_cvtepu16_epi32(v) ((__m512i)CONVERT(v, uint16_t, int32_t, 16))
#define _mm512_cvtepu8_epi16(v) ((__m512i)CONVERT(v, uint8_t, int16_t, 32))
#define _mm512_cvtph_ps emulated_from_halves
#define _mm512_cvtps_epi32 emulated_round
#define _mm512_maskz_cvtps_ph(all, v, to_nearest) emulated_to_halves(v)
#define _mm512_permute_ps emulated_permute
#define _mm512_reduce_add_ps emulated_sum
#define _mm512_reduce_max_epi32 emulated_largest_int
#define _mm512_reduce_max_ps emulated_largest

#endif
