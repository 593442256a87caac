/* bytes_gather for half or all of a vector. Broadcast loads and blends are quick on every x86, which
 * the gather instructions are not. */
#ifndef KERNELS_X86_GATHER_H
#define KERNELS_X86_GATHER_H

#include <immintrin.h>

/* The two pieces, again and again; or the one, if it has 8 bytes. */
INLINE __m256i gather_64(const void *const *pieces, int size) {
    if (size == 8)
        return _mm256_broadcastq_epi64(_mm_loadl_epi64(pieces[0]));
    return _mm256_blend_epi32(_mm256_set1_epi32((int)load_u32(pieces[0])),
                              _mm256_set1_epi32((int)load_u32(pieces[1])), 0xaa);
}

INLINE __m256i gather_256(const void *const *pieces, int size) {
    int step = 8 / size;
    __m256i low = _mm256_blend_epi32(gather_64(pieces, size), gather_64(pieces + step, size), 0xcc);
    __m256i high =
        _mm256_blend_epi32(gather_64(pieces + 2 * step, size), gather_64(pieces + 3 * step, size), 0xcc);
    return _mm256_blend_epi32(low, high, 0xf0);
}

#endif
