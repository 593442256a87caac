/* Products for the types that look their values up in a codebook. */
#include "kernels/simd/fields.h"
#include "kernels/simd/lookups.h"
#include "kernels/simd/panel.h"

/* The columns are those of QUANTISED_TYPES in unpack.h. Here each type also has a `prepare_NAME`, which turns
 * a strip into Lookups, and `codes_NAME` reads those and not the strip. */
#define CODEBOOK_TYPES(X)                                                                                    \
    X(TYPE_IQ3_S, iq3_s, sizeof(BlockIQ3_S), 5, SHAPE_WIDE)                                                  \
    X(TYPE_IQ3_XXS, iq3_xxs, sizeof(BlockIQ3_XXS), 7, SHAPE_WIDE)                                            \
    X(TYPE_IQ2_S, iq2_s, sizeof(BlockIQ2_S), 7, SHAPE_SIXTEENS)                                              \
    X(TYPE_IQ2_XS, iq2_xs, sizeof(BlockIQ2_XS), 7, SHAPE_SIXTEENS)                                           \
    X(TYPE_IQ2_XXS, iq2_xxs, sizeof(BlockIQ2_XXS), 7, SHAPE_WIDE)                                            \
    X(TYPE_IQ1_M, iq1_m, sizeof(BlockIQ1_M), 6, SHAPE_SIXTEENS)                                              \
    X(TYPE_IQ1_S, iq1_s, sizeof(BlockIQ1_S), 4, SHAPE_WIDE)

#define CODEBOOK_IQ3_S CODEBOOK(codebook_iq3_s, &packed_iq3_s)
#define CODEBOOK_IQ3_XXS CODEBOOK(codebook_iq3_xxs, &packed_iq3_xxs)
#define CODEBOOK_IQ2_S CODEBOOK(codebook_iq2_s, NULL)
#define CODEBOOK_IQ2_XS CODEBOOK(codebook_iq2_xs, NULL)
#define CODEBOOK_IQ2_XXS CODEBOOK(codebook_iq2_xxs, &packed_iq2_xxs)
#define CODEBOOK_IQ1 CODEBOOK(codebook_iq1, NULL)

typedef uint8_t HalfBytes __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint32_t HalfWords __attribute__((vector_size(VECTOR_BYTES / 2)));

typedef void Prepare(Lookups *lookups, const uint8_t *strip);

/* A 32-bit lane holds two 16-bit elements. Returns the number of each lane's lower one, counting from
 * `first`. */
INLINE Words even_numbers(int first) {
    return (Words)lane_numbers() * 2 + (uint32_t)first;
}

INLINE Shorts shorts_join(Words even, Words odd) {
    return (Shorts)(even | odd << 16);
}

/* For each index from `first` on, takes its field of `bits` bits from `sixteen` and moves it up to bit 8. The
 * caller must mask off the other bits. */
INLINE Shorts high_fields(const uint8_t *sixteen, uint32_t bits, int first) {
    Words even = even_numbers(first) * bits;
    Words odd = even + bits;
    Shorts bytes = (Shorts)bytes_pick(sixteen, (Words)(shorts_join(even / 8, odd / 8) | 0x8000));
    /* AVX2 cannot shift 16-bit elements by different amounts, so this multiplies. */
    return bytes * shorts_join(256 >> even % 8, 256 >> odd % 8);
}

INLINE void set_low_bytes(Lookups *lookups, int first, Shorts octets) {
    HalfBytes bytes = __builtin_convertvector(octets, HalfBytes);
    memcpy(lookups->octets + first, &bytes, sizeof bytes);
}

/* Prepares a block that stores the low byte of each index, its high bits elsewhere, and a byte of signs for
 * each eight values. */
INLINE void prepare_split(Codebook codebook, Lookups *lookups, const uint8_t *low, const uint8_t *high,
                          const uint8_t *signs) {
    uint32_t high_bits = codebook.count == 512 ? 1 : 2;
    UNROLL
    for (int i = 0; i < STRIP_VALUES / codebook.entry_bytes; i += SHORTS)
        set_indices(codebook, lookups, i,
                    (Shorts)bytes_widen(low + i) |
                        (high_fields(high, high_bits, i) & (uint16_t)(codebook.count - 256)));
    memcpy(lookups->octets, signs, OCTETS);
}

/* Adds to each byte of seven sign bits the eighth, which makes the number of set bits even. */
INLINE Words eight_signs(Words seven) {
    static const uint8_t parities[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return seven | bytes_pick(parities, (seven ^ seven >> 4) & LOW_NIBBLES);
}

/* Spreads each lane's four fields of seven sign bits into four bytes of eight. */
INLINE Words signs_of_words(Words words) {
    Words pairs = (words & 0x3fff) | (words << 2 & 0x3fff0000);
    return eight_signs(pairs + (pairs & 0x3f803f80));
}

/* Returns the codebook's magnitudes with their signs, plus `offset` to make them unsigned for dot_step. */
INLINE Words signed_codes(Codebook codebook, const uint8_t *prepared, int at, uint8_t offset) {
    const Lookups *lookups = (const Lookups *)prepared;
    return (Words)((Bytes)bytes_negate(look_up(codebook, lookups, at), lookups->octets, at) + offset);
}

/* Returns the block's scale times 2s + 1, for each group scale s. */
INLINE Floats odd_scales(const uint8_t *strip, Words group_scales) {
    return floats_from_words(2 * group_scales + 1) * splat_half(load_u16(strip));
}

/* Returns the factors of a block that ends with a four-bit scale for each 16 values. */
INLINE Floats iq2_factors(const uint8_t *strip, size_t block_bytes, int part) {
    Words g = factor_numbers(part);
    return odd_scales(strip, lanes_pick(strip + block_bytes - 16, 8 + g / 2) >> g % 2 * 4 & 15) / 8;
}

INLINE void prepare_iq3_s(Lookups *lookups, const uint8_t *strip) {
    const BlockIQ3_S *block = (const BlockIQ3_S *)strip;
    prepare_split(CODEBOOK_IQ3_S, lookups, block->indices, strip + offsetof(BlockIQ3_S, index_bits),
                  block->signs);
}

INLINE Words codes_iq3_s(const uint8_t *prepared, int at) {
    return signed_codes(CODEBOOK_IQ3_S, prepared, at, 16);
}

INLINE Floats factors_iq3_s(const uint8_t *strip, int part) {
    Words nibbles = words_splat(load_u32(strip + offsetof(BlockIQ3_S, group_nibbles)));
    return with_offset(odd_scales(strip, nibbles >> factor_numbers(part) / 2 * 4 & 15), 1, 16);
}

INLINE void prepare_iq3_xxs(Lookups *lookups, const uint8_t *strip) {
    UNROLL
    for (int i = 0; i < 2 * OCTETS; i += SHORTS)
        set_indices(CODEBOOK_IQ3_XXS, lookups, i,
                    (Shorts)bytes_widen(strip + offsetof(BlockIQ3_XXS, indices) + i));
    UNROLL
    for (int i = 0; i < OCTETS; i += VECTOR_BYTES) {
        Words signs = signs_of_words(bytes_of_runs(strip + offsetof(BlockIQ3_XXS, words), 0, i));
        memcpy(lookups->octets + i, &signs, sizeof signs);
    }
}

INLINE Words codes_iq3_xxs(const uint8_t *prepared, int at) {
    return signed_codes(CODEBOOK_IQ3_XXS, prepared, at, 64);
}

INLINE Floats factors_iq3_xxs(const uint8_t *strip, int part) {
    Words words = bytes_of_runs(strip + offsetof(BlockIQ3_XXS, words), 0, part / 2 * VECTOR_BYTES);
    words = (Words)floats_pick((Floats)words, (Ints)(factor_numbers(part) / 2 % LANES));
    return with_offset(odd_scales(strip, words >> 28), 0.25f, 64);
}

INLINE void prepare_iq2_s(Lookups *lookups, const uint8_t *strip) {
    const BlockIQ2_S *block = (const BlockIQ2_S *)strip;
    prepare_split(CODEBOOK_IQ2_S, lookups, block->indices, strip + offsetof(BlockIQ2_S, index_pairs),
                  block->signs);
}

INLINE Words codes_iq2_s(const uint8_t *prepared, int at) {
    return signed_codes(CODEBOOK_IQ2_S, prepared, at, 64);
}

INLINE Floats factors_iq2_s(const uint8_t *strip, int part) {
    return iq2_factors(strip, sizeof(BlockIQ2_S), part);
}

INLINE void prepare_iq2_xs(Lookups *lookups, const uint8_t *strip) {
    UNROLL
    for (int i = 0; i < OCTETS; i += SHORTS) {
        Shorts entries = (Shorts)words_load(strip + offsetof(BlockIQ2_XS, entries) + 2 * i);
        set_indices(CODEBOOK_IQ2_XS, lookups, i, entries & 511);
        set_low_bytes(lookups, i, (Shorts)eight_signs((Words)(entries >> 9)));
    }
}

INLINE Words codes_iq2_xs(const uint8_t *prepared, int at) {
    return signed_codes(CODEBOOK_IQ2_XS, prepared, at, 64);
}

INLINE Floats factors_iq2_xs(const uint8_t *strip, int part) {
    return iq2_factors(strip, sizeof(BlockIQ2_XS), part);
}

INLINE void prepare_iq2_xxs(Lookups *lookups, const uint8_t *strip) {
    UNROLL
    for (int i = 0; i < OCTETS; i += SHORTS) {
        const uint8_t *groups = strip + offsetof(BlockIQ2_XXS, groups) + 2 * i;
        Words words = words_load(groups);
        Words n = (Words)lane_numbers();
        /* Each index byte of a group moves to the low byte of a lane of its own. */
        set_indices(CODEBOOK_IQ2_XXS, lookups, i,
                    (Shorts)bytes_shuffle(words, n / 2 % 2 * 0x080008 + n % 2 * 0x020002 + 0x80018000));
        HalfWords signs = __builtin_convertvector((Longs)signs_of_words(words) >> 32, HalfWords);
        memcpy(lookups->octets + i, &signs, sizeof signs);
    }
}

INLINE Words codes_iq2_xxs(const uint8_t *prepared, int at) {
    return signed_codes(CODEBOOK_IQ2_XXS, prepared, at, 64);
}

INLINE Floats factors_iq2_xxs(const uint8_t *strip, int part) {
    Words groups = words_load(strip + offsetof(BlockIQ2_XXS, groups) + part * VECTOR_BYTES);
    Words words = (Words)floats_pick((Floats)groups, lane_numbers() | 1);
    return with_offset(odd_scales(strip, words >> 28), 0.125f, 64);
}

/* The codes are in eighths, plus 32. An entry's byte is its value plus 1, so 8 times that byte needs 24 more,
 * and then 1 more or less for the shift: 25 or 23. */
INLINE void prepare_iq1_m(Lookups *lookups, const uint8_t *strip) {
    UNROLL
    for (int i = 0; i < OCTETS; i += SHORTS) {
        Shorts nibbles = high_fields(strip + offsetof(BlockIQ1_M, index_nibbles), 4, i);
        set_indices(CODEBOOK_IQ1, lookups, i, (Shorts)bytes_widen(strip + i) | (nibbles & 0x700));
        set_low_bytes(lookups, i, 25 - (nibbles >> 10 & 2));
    }
}

INLINE Words codes_iq1_m(const uint8_t *prepared, int at) {
    const Lookups *lookups = (const Lookups *)prepared;
    Words addends = bytes_pick(lookups->octets + at / 128 * 16, run_numbers(at, 8) % 16 * EACH_BYTE);
    return (look_up(CODEBOOK_IQ1, lookups, at) << 3) + addends;
}

INLINE Floats factors_iq1_m(const uint8_t *strip, int part) {
    Words g = factor_numbers(part);
    Words words = bytes_pick(strip + sizeof(BlockIQ1_M) - 16, g / 4 * 0x0202 + 0x80800908);
    return floats_from_words(2 * (words >> g % 4 * 3 & 7) + 1) *
           (splat_half(iq1_m_scale((const BlockIQ1_M *)strip)) / 8);
}

INLINE void prepare_iq1_s(Lookups *lookups, const uint8_t *strip) {
    UNROLL
    for (int i = 0; i < OCTETS; i += SHORTS) {
        Words even = even_numbers(i);
        Shorts words =
            (Shorts)bytes_pick(strip + offsetof(BlockIQ1_S, words), even / 4 * 0x02020202 + 0x01000100);
        Shorts tops = words * shorts_join(0x2000 >> even % 4 * 3, 0x400 >> even % 4 * 3);
        set_indices(CODEBOOK_IQ1, lookups, i,
                    (Shorts)bytes_widen(strip + offsetof(BlockIQ1_S, indices) + i) | (tops >> 5 & 0x700));
    }
}

INLINE Words codes_iq1_s(const uint8_t *prepared, int at) {
    return look_up(CODEBOOK_IQ1, (const Lookups *)prepared, at);
}

INLINE Floats factors_iq1_s(const uint8_t *strip, int part) {
    Words number = factor_numbers(part);
    Words tops = lanes_pick(strip + offsetof(BlockIQ1_S, words), number | 1);
    /* The min is 7/8 of the scale, or 9/8 where the values move down. */
    Words eighths = 8 + (((tops >> 6 & 2) - 1) & -(number & 1));
    return odd_scales(strip, tops >> 4 & 7) * (floats_from_words(eighths) / 8);
}

INLINE void read_prepared(Prepare *prepare, Format format, const Matrix *matrix, size_t row,
                          StripConsumer *consumer) {
    const uint8_t *weights = matrix_row(matrix, row);
    size_t strips = matrix->columns / STRIP_VALUES;
    /* Each strip is prepared one iteration early, since a load from the middle of a wide store waits for
     * it. */
    Lookups lookups[2];
    prepare(lookups, weights);
    for (size_t s = 0; s < strips; s++, weights += format.strip_bytes) {
        if (s + 1 < strips)
            prepare(&lookups[(s + 1) % 2], weights + format.strip_bytes);
        UNROLL
        for (size_t line = 0; line < format.strip_bytes; line += CACHE_LINE)
            prefetch_near(weights, STREAM_AHEAD + line);
        consume_block(format, consumer, weights, (const uint8_t *)&lookups[s % 2]);
    }
}

INLINE void pack(Prepare *prepare, Format format, PanelStrip *panel, int v,
                 const uint8_t *const rows[LANES]) {
    Lookups lookups[LANES];
    const uint8_t *prepared[LANES];
    for (int r = 0; r < LANES; r++) {
        prepare(&lookups[r], rows[r]);
        prepared[r] = (const uint8_t *)&lookups[r];
    }
    pack_with_codes(format, panel, v, rows, prepared);
}

#define DEFINE_KERNELS(type, name, ...)                                                                      \
    INLINE void read_##name(Format format, const Matrix *matrix, size_t row, const void *context,            \
                            StripConsumer *consumer) {                                                       \
        (void)context;                                                                                       \
        read_prepared(prepare_##name, format, matrix, row, consumer);                                        \
    }                                                                                                        \
    INLINE void stream_prepared_##name(Format format, const Tile *tile) {                                    \
        stream_rows(format, read_##name, NULL, tile);                                                        \
    }                                                                                                        \
    INLINE void pack_prepared_##name(Format format, PanelStrip *panel, int v,                                \
                                     const uint8_t *const rows[LANES]) {                                     \
        pack(prepare_##name, format, panel, v, rows);                                                        \
    }                                                                                                        \
    DEFINE_PRODUCTS(stream_prepared_##name, pack_prepared_##name, type, name, __VA_ARGS__)
CODEBOOK_TYPES(DEFINE_KERNELS)

void LEVEL_NAME(fill_codebook_products)(Kernels *kernels) {
    CODEBOOK_TYPES(SET_PRODUCTS)
    /* Looking codes up costs more than transposing them, so it is never done twice. */
    for (WeightType type = TYPE_IQ3_S; type <= TYPE_IQ1_S; type++)
        kernels->products[type].gemm_tokens = 2;
}
