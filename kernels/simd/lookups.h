/* Looking a strip's values up in a codebook, in two steps. First vectors write its indices and signs out
 * plainly; then each entry is loaded by its index. AVX-512 holds a small codebook in registers instead, and
 * writes out the packed entries themselves. */
#ifndef KERNELS_SIMD_LOOKUPS_H
#define KERNELS_SIMD_LOOKUPS_H

#include "kernels/simd/unpack.h"
#include "kernels/types/codebooks.h"

enum { OCTETS = STRIP_VALUES / 8, SHORTS = VECTOR_BYTES / 2 };

typedef uint16_t Shorts __attribute__((vector_size(VECTOR_BYTES)));

/* It is always a constant. */
typedef struct {
    const void *entries;
    int count, entry_bytes;
    const PackedCodebook *packed; /* or NULL */
} Codebook;

#define CODEBOOK(entries, packed) ((Codebook){entries, COUNT_OF(entries), sizeof *(entries), packed})

typedef struct {
    _Alignas(CACHE_LINE) uint16_t indices[2 * OCTETS];
    /* A byte for each eight values: their signs or, in IQ1_M, what is added to their codes. */
    uint8_t octets[CACHE_LINE];
} Lookups;

#if defined(LEVEL_AVX512)
INLINE Shorts packed_entries(Codebook book, Shorts indices) {
    __m512i found[COUNT_OF(book.packed->entries) / (2 * SHORTS)];
    int count = book.count / (2 * SHORTS);
    UNROLL
    for (int i = 0; i < count; i++) {
        const uint16_t *entries = book.packed->entries + i * 2 * SHORTS;
        found[i] = _mm512_permutex2var_epi16((__m512i)words_load(entries), (__m512i)indices,
                                             (__m512i)words_load(entries + SHORTS));
    }
    UNROLL
    for (int step = 1; step < count; step *= 2) {
        uint32_t later =
            _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16((short)(step * 2 * SHORTS)));
        UNROLL
        for (int i = 0; i < count; i += 2 * step)
            found[i] = _mm512_mask_blend_epi16(later, found[i], found[i + step]);
    }
    return (Shorts)found[0];
}

INLINE Words unpack_entries(Codebook book, const uint16_t *entries) {
    if (book.entry_bytes == 4) {
        Words pairs = bytes_widen(entries);
        return bytes_pick(book.packed->levels, (pairs | pairs << 4) & LOW_NIBBLES);
    }
    /* Every other number stays in the top of its nibble, so the levels are listed for both places. */
    static const uint8_t places[16] = {0, 1, 2, 0, 1, 0, 0, 0, 2};
    Words levels = bytes_pick(book.packed->levels,
                              bytes_pick(places, (Words)lane_numbers() % 4 * 0x04040404 + 0x03020100));
    Shorts fours = (Shorts)bytes_pick(entries, (Words)lane_numbers() * 0x01010101);
    return bytes_shuffle(levels, (Words)(fours >> (Shorts)words_splat(4 << 16)) & 0x0c030c03);
}
#endif

INLINE void set_indices(Codebook book, Lookups *lookups, int first, Shorts indices) {
#if defined(LEVEL_AVX512)
    if (book.packed)
        indices = packed_entries(book, indices);
#endif
    (void)book;
    memcpy(lookups->indices + first, &indices, sizeof indices);
}

/* The entries for the codes from `at` on. */
INLINE Words look_up(Codebook book, const Lookups *lookups, int at) {
    const uint16_t *indices = lookups->indices + at / book.entry_bytes;
#if defined(LEVEL_AVX512)
    if (book.packed)
        return unpack_entries(book, indices);
#endif
    const void *pieces[LANES];
    UNROLL
    for (int i = 0; i < VECTOR_BYTES / book.entry_bytes; i += 2) {
        /* Loads are what limits this, so one serves two indices; the compiler would make it two again. */
        uint32_t pair = load_u32(indices + i);
        __asm__("" : "+r"(pair));
        pieces[i] = (const uint8_t *)book.entries + (size_t)(pair & 0xffff) * book.entry_bytes;
        pieces[i + 1] = (const uint8_t *)book.entries + (size_t)(pair >> 16) * book.entry_bytes;
    }
    return bytes_gather(pieces, book.entry_bytes);
}

#endif
