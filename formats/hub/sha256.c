#include "formats/hub/sha256.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#include "io/base/basics.h"

static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t value, int bits) {
    return value >> bits | value << (32 - bits);
}

static void expand_block(const uint8_t *block, uint32_t words[64]) {
    for (int i = 0; i < 16; i++, block += 4)
        words[i] = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 | (uint32_t)block[2] << 8 | block[3];
    for (int i = 16; i < 64; i++) {
        uint32_t far = words[i - 15], near = words[i - 2];
        words[i] = words[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + words[i - 7] +
                   (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
}

static void compress_portable(uint32_t state[8], const uint8_t *blocks, size_t count) {
    for (; count > 0; count--, blocks += SHA256_BLOCK_BYTES) {
        uint32_t words[64];
        expand_block(blocks, words);
        uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
        uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
        for (int i = 0; i < 64; i++) {
            uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) +
                             round_constants[i] + words[i];
            uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
            h = g, g = f, f = e, e = d + first;
            d = c, c = b, b = a, a = first + second;
        }
        state[0] += a, state[1] += b, state[2] += c, state[3] += d;
        state[4] += e, state[5] += f, state[6] += g, state[7] += h;
    }
}

#ifdef __x86_64__
static bool has_sha_instructions(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA);
}

__attribute__((target("sha,ssse3"))) static void compress_x86(uint32_t state[8], const uint8_t *blocks,
                                                              size_t count) {
    const __m128i big_endian = _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
    __m128i abef = _mm_set_epi32((int)state[0], (int)state[1], (int)state[4], (int)state[5]);
    __m128i cdgh = _mm_set_epi32((int)state[2], (int)state[3], (int)state[6], (int)state[7]);
    for (; count > 0; count--, blocks += SHA256_BLOCK_BYTES) {
        __m128i old_abef = abef, old_cdgh = cdgh, words[16]; /* four to a vector */
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) {
            if (i < 4) {
                words[i] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)blocks + i), big_endian);
            } else {
                __m128i partial = _mm_add_epi32(_mm_sha256msg1_epu32(words[i - 4], words[i - 3]),
                                                _mm_alignr_epi8(words[i - 1], words[i - 2], 4));
                words[i] = _mm_sha256msg2_epu32(partial, words[i - 1]);
            }
            /* Two rounds turn ABEF into the next CDGH, so the two vectors swap roles and swap back. */
            __m128i keyed = _mm_add_epi32(words[i], _mm_loadu_si128((const __m128i *)round_constants + i));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, keyed);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(keyed, 8));
        }
        abef = _mm_add_epi32(abef, old_abef);
        cdgh = _mm_add_epi32(cdgh, old_cdgh);
    }
    _mm_storeu_si128((__m128i *)state, _mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh, abef), 0x1b));
    _mm_storeu_si128((__m128i *)state + 1, _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh, abef), 0x1b));
}
#endif

void sha256_start_portable(Sha256 *hash) {
    *hash = (Sha256){
        .compress = compress_portable,
        .state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab,
                  0x5be0cd19},
    };
}

void sha256_start(Sha256 *hash) {
    sha256_start_portable(hash);
#ifdef __x86_64__
    if (has_sha_instructions())
        hash->compress = compress_x86;
#endif
}

void sha256_add(Sha256 *hash, const void *data, size_t size) {
    for (const uint8_t *bytes = data; size > 0;) {
        size_t held = hash->length % SHA256_BLOCK_BYTES, taken;
        if (held == 0 && size >= SHA256_BLOCK_BYTES) {
            taken = size - size % SHA256_BLOCK_BYTES;
            hash->compress(hash->state, bytes, taken / SHA256_BLOCK_BYTES);
        } else {
            taken = min_u64(size, SHA256_BLOCK_BYTES - held);
            memcpy(hash->pending + held, bytes, taken);
            if (held + taken == SHA256_BLOCK_BYTES)
                hash->compress(hash->state, hash->pending, 1);
        }
        hash->length += taken;
        bytes += taken;
        size -= taken;
    }
}

void sha256_finish(Sha256 *hash, char hex[SHA256_HEX_DIGITS + 1]) {
    uint8_t padding[SHA256_BLOCK_BYTES + 8] = {0x80};
    size_t size = round_up(hash->length + 9, SHA256_BLOCK_BYTES) - hash->length;
    for (size_t i = 0; i < 8; i++)
        padding[size - 1 - i] = (uint8_t)(hash->length * 8 >> 8 * i);
    sha256_add(hash, padding, size);
    for (size_t i = 0; i < 8; i++)
        snprintf(hex + 8 * i, 9, "%08" PRIx32, hash->state[i]);
}
