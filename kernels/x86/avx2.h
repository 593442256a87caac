/* kernels/simd/vector.h for AVX2 with FMA and F16C. */
#ifndef KERNELS_X86_AVX2_H
#define KERNELS_X86_AVX2_H

#include <immintrin.h>

enum { CODE_TOKENS = 4, CODE_GEMM_TOKENS = 2, FLOAT_TOKENS = 6, ATTENTION_VECTORS = 2 };
enum { BYTE_CODE_OFFSET = 0, PARTIALS_ARE_SUMS = 0 };

INLINE Ints lane_numbers(void) {
    return (Ints){0, 1, 2, 3, 4, 5, 6, 7};
}

INLINE Floats floats_splat(float value) {
    return _mm256_set1_ps(value);
}

INLINE Words words_splat(uint32_t value) {
    return (Words)_mm256_set1_epi32((int)value);
}

INLINE Floats floats_fma(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats floats_max(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}

INLINE Floats floats_min(Floats a, Floats b) {
    return _mm256_min_ps(a, b);
}

INLINE Ints ints_max(Ints a, Ints b) {
    return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE float floats_sum(Floats v) {
    v += _mm256_permute2f128_ps(v, v, 1);
    v += _mm256_permute_ps(v, 0x4e);
    return v[0] + v[1];
}

INLINE int32_t ints_largest(Ints v) {
    v = ints_max(v, (Ints)_mm256_permute2x128_si256((__m256i)v, (__m256i)v, 1));
    v = ints_max(v, (Ints)_mm256_shuffle_epi32((__m256i)v, 0x4e));
    return ints_max(v, (Ints)_mm256_shuffle_epi32((__m256i)v, 0xb1))[0];
}

INLINE float floats_largest(Floats v) {
    v = floats_max(v, _mm256_permute2f128_ps(v, v, 1));
    v = floats_max(v, _mm256_permute_ps(v, 0x4e));
    return floats_max(v, _mm256_permute_ps(v, 0xb1))[0];
}

INLINE Floats floats_spread(Floats v, Ints index) {
    return _mm256_permutevar8x32_ps(v, (__m256i)index);
}

INLINE Floats floats_pick(Floats v, Ints index) {
    return floats_spread(v, index);
}

INLINE void words_transpose(Words v[LANES]) {
    __m256i quads[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 4) {
        __m256i a = _mm256_unpacklo_epi32((__m256i)v[i], (__m256i)v[i + 1]);
        __m256i b = _mm256_unpackhi_epi32((__m256i)v[i], (__m256i)v[i + 1]);
        __m256i c = _mm256_unpacklo_epi32((__m256i)v[i + 2], (__m256i)v[i + 3]);
        __m256i d = _mm256_unpackhi_epi32((__m256i)v[i + 2], (__m256i)v[i + 3]);
        quads[i] = _mm256_unpacklo_epi64(a, c);
        quads[i + 1] = _mm256_unpackhi_epi64(a, c);
        quads[i + 2] = _mm256_unpacklo_epi64(b, d);
        quads[i + 3] = _mm256_unpackhi_epi64(b, d);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        v[i] = (Words)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
        v[i + 4] = (Words)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
    }
}

INLINE Floats floats_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE Floats floats_load_bf16(const void *from) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE Floats floats_load_i8(const void *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}

INLINE void floats_store_f16(void *to, Floats v) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats floats_repeat_f16_pair(const void *from) {
    return _mm256_cvtph_ps(_mm_set1_epi32((int)load_u32(from)));
}

INLINE Floats floats_double_f16(EightHalves halves, int part) {
    __m128i v = (__m128i)halves;
    return _mm256_cvtph_ps(part ? _mm_unpackhi_epi16(v, v) : _mm_unpacklo_epi16(v, v));
}

INLINE Words codes_round(const Floats v[4]) {
    __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
    __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(v[2]), _mm256_cvtps_epi32(v[3]));
    return (Words)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high),
                                              _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE Words bytes_of_runs(const uint8_t *from, size_t stride, int at) {
    return (Words)_mm256_loadu_si256((const void *)(from + at / 32 * stride));
}

INLINE Words bytes_of_doubled_runs(const uint8_t *from, size_t stride, int at) {
    return (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(from + at / 32 * stride)));
}

/* Byte i of the result keeps only bit i of the word, which stays at position i % 8. */
INLINE __m256i own_bits(uint32_t word) {
    const Words source = {0, 0, 0x01010101, 0x01010101, 0x02020202, 0x02020202, 0x03030303, 0x03030303};
    return _mm256_shuffle_epi8((__m256i)words_splat(word), (__m256i)source) &
           _mm256_set1_epi64x((long long)0x8040201008040201);
}

INLINE Words bytes_of_bits(const uint8_t *from, size_t stride, int at, uint8_t value) {
    __m256i bits = own_bits(load_u32(from + at / 32 * stride));
    return (Words)(_mm256_cmpeq_epi8(bits, _mm256_set1_epi64x((long long)0x8040201008040201)) &
                   _mm256_set1_epi8((char)value));
}

INLINE Words bytes_negate(Words v, const uint8_t *bits, int at) {
    /* The sum is negative where the bit is set, and never zero. */
    __m256i signs = _mm256_add_epi8(own_bits(load_u32(bits + at / 8)), _mm256_set1_epi8(0x7f));
    return (Words)_mm256_sign_epi8((__m256i)v, signs);
}

INLINE Words bytes_pick(const void *sixteen, Words index) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(sixteen)), (__m256i)index);
}

INLINE Words bytes_shuffle(Words v, Words index) {
    return (Words)_mm256_shuffle_epi8((__m256i)v, (__m256i)index);
}

INLINE Words bytes_widen(const void *from) {
    return (Words)_mm256_cvtepu8_epi16(_mm_loadu_si128(from));
}

/* Repeats 64 bits across the vector: one piece of 8 bytes, or two of 4. */
INLINE __m256i gather_64(const void *const *pieces, int size) {
    if (size == 8)
        return _mm256_broadcastq_epi64(_mm_loadl_epi64(pieces[0]));
    return _mm256_blend_epi32(_mm256_set1_epi32((int)load_u32(pieces[0])),
                              _mm256_set1_epi32((int)load_u32(pieces[1])), 0xaa);
}

/* Broadcast loads and blends are quick on every x86, which the gather instructions are not. */
INLINE Words bytes_gather(const void *const *pieces, int size) {
    int step = 8 / size;
    __m256i low = _mm256_blend_epi32(gather_64(pieces, size), gather_64(pieces + step, size), 0xcc);
    __m256i high =
        _mm256_blend_epi32(gather_64(pieces + 2 * step, size), gather_64(pieces + 3 * step, size), 0xcc);
    return (Words)_mm256_blend_epi32(low, high, 0xf0);
}

/* A partial is 16-bit sums. The multiply wants one side unsigned, so 8-bit weights hand their signs to
 * the inputs, which are never -128. */
INLINE Ints dot_step(Ints partial, Words weights, Words inputs, int bits) {
    __m256i w = (__m256i)weights;
    __m256i x = (__m256i)inputs;
    if (bits == 8)
        return (Ints)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    return (Ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16(w, x));
}

/* A partial must not overflow: steps * 2 * 127 * the largest weight stays below 2^15. */
INLINE int dot_run(int bits) {
    if (bits <= 4)
        return 8;
    return bits >= 7 ? 1 : 128 >> bits;
}

INLINE Ints dot_finish(Ints partial) {
    return (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
}

#endif
