/* Looks up a strip's values in a codebook, in two steps. First, vector code extracts the strip's indices and
 * signs into a Lookups. Then each entry is loaded by its index.
 *
 * AVX-512 instead holds a small codebook in registers. Its first step stores the packed entries in place of
 * the indices, and its second only expands them. */
#ifndef KERNELS_SIMD_LOOKUPS_H
#define KERNELS_SIMD_LOOKUPS_H

#include "kernels/simd/unpack.h"
#include "kernels/types/codebooks.h"

enum { OCTETS = STRIP_VALUES / 8, SHORTS = VECTOR_BYTES / 2 };

typedef uint16_t Shorts __attribute__((vector_size(VECTOR_BYTES)));

/* A Codebook is always a compile-time constant, so tests on its members cost nothing. */
typedef struct {
    const void *entries;
    int count, entry_bytes;
    const PackedCodebook *packed; /* or NULL */
} Codebook;

#define CODEBOOK(table, packed_table)                                                                        \
    ((Codebook){.entries = (table),                                                                          \
                .count = COUNT_OF(table),                                                                    \
                .entry_bytes = sizeof *(table),                                                              \
                .packed = (packed_table)})

typedef struct {
    _Alignas(CACHE_LINE) uint16_t indices[2 * OCTETS];
    /* A byte for each eight values: their signs or, in IQ1_M, what is added to their codes. */
    uint8_t octets[CACHE_LINE];
} Lookups;

#if defined(LEVEL_AVX512)
/* Returns each index's packed entry. One permute covers 64 entries, and the indices' higher bits then choose
 * among the permutes' results. */
INLINE Shorts packed_entries(Codebook codebook, Shorts indices) {
    __m512i found[COUNT_OF(codebook.packed->entries) / (2 * SHORTS)];
    int count = codebook.count / (2 * SHORTS);
    UNROLL
    for (int i = 0; i < count; i++) {
        const uint16_t *entries = codebook.packed->entries + i * 2 * SHORTS;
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

/* Expands packed entries into a byte for each value. */
INLINE Words unpack_entries(Codebook codebook, const uint16_t *entries) {
    if (codebook.entry_bytes == 4) {
        Words pairs = bytes_widen(entries);
        return bytes_pick(codebook.packed->levels, (pairs | pairs << 4) & LOW_NIBBLES);
    }
    /* Every other number stays in the top of its nibble, so the levels are listed for both places. */
    static const uint8_t places[16] = {0, 1, 2, 0, 1, 0, 0, 0, 2};
    Words levels = bytes_pick(codebook.packed->levels,
                              bytes_pick(places, (Words)lane_numbers() % 4 * 0x04040404 + 0x03020100));
    Shorts fours = (Shorts)bytes_pick(entries, (Words)lane_numbers() * 0x01010101);
    return bytes_shuffle(levels, (Words)(fours >> (Shorts)words_splat(4 << 16)) & 0x0c030c03);
}
#endif

INLINE void set_indices(Codebook codebook, Lookups *lookups, int first, Shorts indices) {
#if defined(LEVEL_AVX512)
    if (codebook.packed)
        indices = packed_entries(codebook, indices);
#endif
    (void)codebook;
    memcpy(lookups->indices + first, &indices, sizeof indices);
}

/* Returns the codebook's bytes for the strip's values from `at` on, without their signs. */
INLINE Words look_up(Codebook codebook, const Lookups *lookups, int at) {
    const uint16_t *indices = lookups->indices + at / codebook.entry_bytes;
#if defined(LEVEL_AVX512)
    if (codebook.packed)
        return unpack_entries(codebook, indices);
#endif
    const void *pieces[LANES];
    UNROLL
    for (int i = 0; i < VECTOR_BYTES / codebook.entry_bytes; i += 2) {
        /* Loads limit the speed here, so one load fetches two indices. The empty asm stops the compiler from
         * splitting it again. */
        uint32_t pair = load_u32(indices + i);
        __asm__("" : "+r"(pair));
        pieces[i] = (const uint8_t *)codebook.entries + (size_t)(pair & 0xffff) * codebook.entry_bytes;
        pieces[i + 1] = (const uint8_t *)codebook.entries + (size_t)(pair >> 16) * codebook.entry_bytes;
    }
    return bytes_gather(pieces, codebook.entry_bytes);
}

#endif
