/* kernels/simd/vector.h for AVX-512 with VNNI. */
#ifndef KERNELS_X86_AVX512_H
#define KERNELS_X86_AVX512_H

#include <immintrin.h>

enum { CODE_TOKENS = 6, CODE_GEMM_TOKENS = 3, FLOAT_TOKENS = 8, ATTENTION_VECTORS = 4 };
enum { BYTE_CODE_OFFSET = 128, PARTIALS_ARE_SUMS = 1 };

INLINE Ints lane_numbers(void) {
    return (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

INLINE Floats floats_splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE Words words_splat(uint32_t value) {
    return (Words)_mm512_set1_epi32((int)value);
}

INLINE Floats floats_fma(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Floats floats_max(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}

INLINE Floats floats_min(Floats a, Floats b) {
    return _mm512_min_ps(a, b);
}

INLINE Ints ints_max(Ints a, Ints b) {
    return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE float floats_sum(Floats v) {
    return _mm512_reduce_add_ps(v);
}

INLINE int32_t ints_largest(Ints v) {
    return _mm512_reduce_max_epi32((__m512i)v);
}

INLINE float floats_largest(Floats v) {
    return _mm512_reduce_max_ps(v);
}

INLINE Floats floats_spread(Floats v, Ints index) {
    return _mm512_permutexvar_ps((__m512i)index, v);
}

INLINE Floats floats_pick(Floats v, Ints index) {
    return floats_spread(v, index);
}

INLINE void words_transpose(Words v[LANES]) {
    __m512i quads[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 4) {
        __m512i a = _mm512_unpacklo_epi32((__m512i)v[i], (__m512i)v[i + 1]);
        __m512i b = _mm512_unpackhi_epi32((__m512i)v[i], (__m512i)v[i + 1]);
        __m512i c = _mm512_unpacklo_epi32((__m512i)v[i + 2], (__m512i)v[i + 3]);
        __m512i d = _mm512_unpackhi_epi32((__m512i)v[i + 2], (__m512i)v[i + 3]);
        quads[i] = _mm512_unpacklo_epi64(a, c);
        quads[i + 1] = _mm512_unpackhi_epi64(a, c);
        quads[i + 2] = _mm512_unpacklo_epi64(b, d);
        quads[i + 3] = _mm512_unpackhi_epi64(b, d);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        __m512i a = _mm512_shuffle_i32x4(quads[i], quads[i + 4], 0x88);
        __m512i b = _mm512_shuffle_i32x4(quads[i], quads[i + 4], 0xdd);
        __m512i c = _mm512_shuffle_i32x4(quads[i + 8], quads[i + 12], 0x88);
        __m512i d = _mm512_shuffle_i32x4(quads[i + 8], quads[i + 12], 0xdd);
        v[i] = (Words)_mm512_shuffle_i32x4(a, c, 0x88);
        v[i + 4] = (Words)_mm512_shuffle_i32x4(b, d, 0x88);
        v[i + 8] = (Words)_mm512_shuffle_i32x4(a, c, 0xdd);
        v[i + 12] = (Words)_mm512_shuffle_i32x4(b, d, 0xdd);
    }
}

INLINE Floats floats_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE Floats floats_load_bf16(const void *from) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE Floats floats_load_i8(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}

INLINE void floats_store_f16(void *to, Floats v) {
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats floats_repeat_f16_pair(const void *from) {
    return _mm512_cvtph_ps(_mm256_set1_epi32((int)load_u32(from)));
}

INLINE Floats floats_double_f16(EightHalves halves, int part) {
    (void)part;
    return _mm512_permutexvar_ps(_mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7),
                                 _mm512_castps256_ps512(_mm256_cvtph_ps((__m128i)halves)));
}

INLINE Words codes_round(const Floats v[4]) {
    __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(v[0]), _mm512_cvtps_epi32(v[1]));
    __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(v[2]), _mm512_cvtps_epi32(v[3]));
    __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (Words)_mm512_permutexvar_epi32(order, _mm512_packs_epi16(low, high));
}

INLINE Words bytes_of_runs(const uint8_t *from, size_t stride, int at) {
    from += at / 32 * stride;
    __m256i first = _mm256_loadu_si256((const void *)from);
    if (stride == 0)
        return (Words)_mm512_broadcast_i64x4(first);
    return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(first),
                                     _mm256_loadu_si256((const void *)(from + stride)), 1);
}

INLINE Words bytes_of_doubled_runs(const uint8_t *from, size_t stride, int at) {
    from += at / 32 * stride;
    return (Words)_mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)from)),
                                              0xff00, _mm_loadu_si128((const void *)(from + stride)));
}

INLINE Words bytes_of_bits(const uint8_t *from, size_t stride, int at, uint8_t value) {
    from += at / 32 * stride;
    return (Words)_mm512_maskz_mov_epi8(load_u32(from) | (uint64_t)load_u32(from + stride) << 32,
                                        _mm512_set1_epi8((char)value));
}

INLINE Words bytes_negate(Words v, const uint8_t *bits, int at) {
    uint64_t mask = load_u64(bits + at / 8);
    return (Words)_mm512_mask_sub_epi8((__m512i)v, mask, _mm512_setzero_si512(), (__m512i)v);
}

INLINE Words bytes_pick(const void *sixteen, Words index) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(sixteen)), (__m512i)index);
}

INLINE Words bytes_shuffle(Words v, Words index) {
    return (Words)_mm512_shuffle_epi8((__m512i)v, (__m512i)index);
}

INLINE Words bytes_widen(const void *from) {
    return (Words)_mm512_cvtepu8_epi16(_mm256_loadu_si256(from));
}

/* Repeats four pieces across the vector. */
INLINE __m512i gather_four(const void *const *pieces, int size) {
    __m512i v = size == 8 ? _mm512_set1_epi64((long long)load_u64(pieces[0]))
                          : _mm512_set1_epi32((int)load_u32(pieces[0]));
    UNROLL
    for (int i = 1; i < 4; i++)
        v = size == 8 ? _mm512_mask_set1_epi64(v, 0x11 << i, (long long)load_u64(pieces[i]))
                      : _mm512_mask_set1_epi32(v, 0x1111 << i, (int)load_u32(pieces[i]));
    return v;
}

INLINE __m512i gather_256(const void *const *pieces, int size) {
    __m512i first = gather_four(pieces, size);
    return size == 8 ? first : _mm512_mask_blend_epi32(0xf0f0, first, gather_four(pieces + 4, size));
}

INLINE Words bytes_gather(const void *const *pieces, int size) {
    return (Words)_mm512_mask_blend_epi32(0xff00, gather_256(pieces, size),
                                          gather_256(pieces + 32 / size, size));
}

INLINE Ints dot_step(Ints partial, Words weights, Words inputs, int bits) {
    (void)bits;
    return (Ints)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)weights, (__m512i)inputs);
}

INLINE int dot_run(int bits) {
    (void)bits;
    return 8;
}

INLINE Ints dot_finish(Ints partial) {
    return partial;
}

#endif
