/* Products for the other GGUF types. Each is unpacked as unpack.h describes. */
#include "kernels/simd/nibble_levels.h"
#include "kernels/simd/panel.h"

#define BLOCK_TYPES(X)                                                                                       \
    X(TYPE_Q4_1, q4_1, 8 * sizeof(BlockQ4_1), 4, SHAPE_NARROW)                                               \
    X(TYPE_Q5_1, q5_1, 8 * sizeof(BlockQ5_1), 5, SHAPE_NARROW)                                               \
    X(TYPE_MXFP4, mxfp4, 8 * sizeof(BlockMXFP4), 5, SHAPE_NARROW)                                            \
    X(TYPE_IQ4_NL, iq4_nl, 8 * sizeof(BlockIQ4_NL), 8, SHAPE_NARROW)                                         \
    X(TYPE_IQ4_XS, iq4_xs, sizeof(BlockIQ4_XS), 8, SHAPE_WIDE)                                               \
    X(TYPE_Q2_K, q2_k, sizeof(BlockQ2_K), 4, SHAPE_SIXTEENS_WITH_MINS)                                       \
    X(TYPE_Q3_K, q3_k, sizeof(BlockQ3_K), 6, SHAPE_SIXTEENS)                                                 \
    X(TYPE_IQ3_S, iq3_s, sizeof(BlockIQ3_S), 5, SHAPE_WIDE)                                                  \
    X(TYPE_IQ3_XXS, iq3_xxs, sizeof(BlockIQ3_XXS), 7, SHAPE_WIDE)                                            \
    X(TYPE_IQ2_S, iq2_s, sizeof(BlockIQ2_S), 7, SHAPE_SIXTEENS)                                              \
    X(TYPE_IQ2_XS, iq2_xs, sizeof(BlockIQ2_XS), 7, SHAPE_SIXTEENS)                                           \
    X(TYPE_IQ2_XXS, iq2_xxs, sizeof(BlockIQ2_XXS), 7, SHAPE_WIDE)                                            \
    X(TYPE_IQ1_M, iq1_m, sizeof(BlockIQ1_M), 6, SHAPE_SIXTEENS)                                              \
    X(TYPE_IQ1_S, iq1_s, sizeof(BlockIQ1_S), 4, SHAPE_WIDE)

#define EACH_BYTE 0x01010101u

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));

INLINE Words factor_numbers(int part) {
    return (Words)lane_numbers() + (uint32_t)(part * LANES);
}

INLINE Floats floats_from_words(Words v) {
    return floats_from_ints((Ints)v);
}

INLINE Floats splat_half(uint16_t half) {
    return floats_repeat_f16_pair(&(uint32_t){half * 0x10001u});
}

/* A lane takes one byte. */
INLINE Words lanes_pick(const uint8_t *sixteen, Words index) {
    return bytes_pick(sixteen, index | 0x80808000);
}

/* Makes (scale, min) of (scale, scale), where the codes exceed their values by `offset`. */
INLINE Floats with_offset(Floats scales, float gain, int offset) {
    return scales * (floats_from_ints(1 + (lane_numbers() & 1) * (offset - 1)) * gain);
}

/* A word from each of the strip's eight groups, or from as many as fit, starting at `first`. */
INLINE Words group_words(const uint8_t *words, size_t stride, int first) {
    const void *pieces[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        pieces[i] = words + (first + i) % 8 * stride;
    return bytes_gather(pieces, 4);
}

/* For each factor, the word of its group. */
INLINE Words factor_words(const uint8_t *words, size_t stride, int part) {
    return (Words)floats_pick((Floats)group_words(words, stride, part / 2 * LANES),
                              (Ints)(factor_numbers(part) / 2 % LANES));
}

/* For blocks that start with a scale and a bias. */
INLINE Floats biased_factors(const uint8_t *strip, size_t block_bytes, int part) {
    Words halves = group_words(strip, block_bytes, part / 2 * LANES);
    return with_offset(floats_load_f16((const uint16_t *)&halves + part % 2 * LANES), 1, -1);
}

INLINE Words codes_q4_1(const uint8_t *strip, int at) {
    return block_nibbles(strip + offsetof(BlockQ4_1, nibbles), sizeof(BlockQ4_1), at);
}

INLINE Floats factors_q4_1(const uint8_t *strip, int part) {
    return biased_factors(strip, sizeof(BlockQ4_1), part);
}

INLINE Words codes_q5_1(const uint8_t *strip, int at) {
    return block_nibbles(strip + offsetof(BlockQ5_1, nibbles), sizeof(BlockQ5_1), at) |
           bytes_of_bits(strip + offsetof(BlockQ5_1, high_bits), sizeof(BlockQ5_1), at, 16);
}

INLINE Floats factors_q5_1(const uint8_t *strip, int part) {
    return biased_factors(strip, sizeof(BlockQ5_1), part);
}

INLINE Words codes_mxfp4(const uint8_t *strip, int at) {
    return codes_from_fp4(block_nibbles(strip + offsetof(BlockMXFP4, nibbles), sizeof(BlockMXFP4), at));
}

INLINE Floats factors_mxfp4(const uint8_t *strip, int part) {
    return with_offset((Floats)(factor_words(strip, sizeof(BlockMXFP4), part) << 24 >> 1), 0.5f,
                       FP4_CODE_OFFSET);
}

INLINE Words codes_iq4_nl(const uint8_t *strip, int at) {
    return codes_from_iq4(codes_q4_0(strip, at));
}

INLINE Floats factors_iq4_nl(const uint8_t *strip, int part) {
    return block_factors(strip, sizeof(BlockIQ4_NL), part, BYTE_CODE_OFFSET);
}

INLINE Words codes_iq4_xs(const uint8_t *strip, int at) {
    return codes_from_iq4(block_nibbles(strip + offsetof(BlockIQ4_XS, nibbles), 16, at));
}

INLINE Floats factors_iq4_xs(const uint8_t *strip, int part) {
    Words g = factor_numbers(part) / 2;
    Words low = words_splat(load_u32(strip + offsetof(BlockIQ4_XS, group_nibbles))) >> g * 4 & 15;
    Words high = words_splat(load_u32(strip)) >> (12 + g * 2) & 0x30;
    return with_offset(floats_from_words((low | high) - 32) * splat_half(load_u16(strip)), 1,
                       BYTE_CODE_OFFSET);
}

/* Moves bit `from` of each byte to bit `to`, and keeps `mask` of each byte. */
INLINE Words move_bits(Words bytes, Words from, uint32_t to, uint32_t mask) {
    return high_code_bits(bytes, from + 4 - to, mask * EACH_BYTE);
}

INLINE Words codes_q2_k(const uint8_t *strip, int at) {
    Words pairs = bytes_of_runs(strip + offsetof(BlockQ2_K, pairs) + at / 128 * 32, 0, at);
    return move_bits(pairs, run_numbers(at, 32) % 4 * 2, 0, 3);
}

INLINE Floats factors_q2_k(const uint8_t *strip, int part) {
    int mins = part >= FACTORS / LANES;
    Words groups = lanes_pick(strip, factor_numbers(part) % FACTORS);
    Floats scales = floats_repeat_f16_pair(strip + offsetof(BlockQ2_K, scale));
    return floats_from_words(mins ? groups >> 4 : groups & 15) *
           floats_spread(scales, (Ints)words_splat(mins));
}

/* Eight times the codes are centred as Q6_K's are. */
INLINE Words codes_q3_k(const uint8_t *strip, int at) {
    Words pairs = bytes_of_runs(strip + offsetof(BlockQ3_K, pairs) + at / 128 * 32, 0, at),
          run = run_numbers(at, 32);
    return move_bits(pairs, run % 4 * 2, 3, 0x18) | move_bits(bytes_of_runs(strip, 0, at), run, 5, 0x20);
}

INLINE Floats factors_q3_k(const uint8_t *strip, int part) {
    enum { LAST = sizeof(BlockQ3_K) - 16 };
    Words g = factor_numbers(part);
    Words low = lanes_pick(strip + LAST, offsetof(BlockQ3_K, group_nibbles) - LAST + g % 8) >> g / 8 * 4 & 15;
    Words high = lanes_pick(strip + LAST, offsetof(BlockQ3_K, group_pairs) - LAST + g % 4) >> g / 4 * 2 & 3;
    return floats_from_words((low | high << 4) - 32) *
           (splat_half(load_u16(strip + offsetof(BlockQ3_K, scale))) / 8);
}

/* The entries for the codes from `at` on. `index` gives the block's i-th. */
INLINE Words look_up(const void *codebook, int size, uint32_t (*index)(const void *block, int i),
                     const uint8_t *strip, int at) {
    const void *pieces[LANES];
    UNROLL
    for (int i = 0; i < VECTOR_BYTES / size; i++)
        pieces[i] = (const uint8_t *)codebook + (size_t)index(strip, at / size + i) * size;
    return bytes_gather(pieces, size);
}

/* `negative` is 0xff or 0 in each byte. */
INLINE Words signed_codes(Words magnitudes, Words negative, uint8_t offset) {
    return (Words)((Bytes)(magnitudes ^ negative) + (offset - (Bytes)negative));
}

/* Completes each byte of seven signs. Callers do so for a whole vector of the block, which the compiler then
 * shares between all the codes that need it. */
INLINE Words eight_signs(Words seven) {
    static const uint8_t parities[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return seven | bytes_pick(parities, (seven ^ seven >> 4) & LOW_NIBBLES);
}

/* Each lane's signs are byte `index` of the 16 in `signs` that hold byte `first`. */
INLINE Words negatives(Words signs, uint32_t first, Words index) {
    Words spread =
        bytes_pick((const uint8_t *)&signs + first % VECTOR_BYTES / 16 * 16, index % 16 * EACH_BYTE);
    Words bits = words_splat(0x08040201) << (Words)(lane_numbers() & 1) * 4;
    return (Words)((Bytes)(spread & bits) == (Bytes)bits);
}

/* Group g's word ends the g-th `stride` bytes from `groups`. */
INLINE Words negatives_of_words(const uint8_t *groups, uint32_t stride, int at) {
    uint32_t first = at / 32 * stride;
    Words words = bytes_of_runs(groups, stride == 4 ? 0 : 32, (int)(first / VECTOR_BYTES * VECTOR_BYTES));
    Words seven =
        (words & 0x7f) | (words << 1 & 0x7f00) | (words << 2 & 0x7f0000) | (words << 3 & 0x7f000000);
    return negatives(eight_signs(seven), first,
                     run_numbers(at, 32) * stride + stride - 4 + run_numbers(at, 8) % 4);
}

INLINE Floats odd_scales(const uint8_t *strip, Words group_scales) {
    return floats_from_words(2 * group_scales + 1) * splat_half(load_u16(strip));
}

/* For blocks that end with a nibble for each 16 values. */
INLINE Floats iq2_factors(const uint8_t *strip, size_t block_bytes, int part) {
    Words g = factor_numbers(part);
    return odd_scales(strip, lanes_pick(strip + block_bytes - 16, 8 + g / 2) >> g % 2 * 4 & 15) / 8;
}

INLINE uint32_t index_iq3_s(const void *data, int i) {
    const BlockIQ3_S *block = data;
    return block->indices[i] | (block->index_bits[i / 8] << (8 - i % 8) & 256);
}

INLINE Words codes_iq3_s(const uint8_t *strip, int at) {
    return signed_codes(look_up(codebook_iq3_s, 4, index_iq3_s, strip, at),
                        bytes_of_bits(strip + offsetof(BlockIQ3_S, signs), 4, at, 0xff), 16);
}

INLINE Floats factors_iq3_s(const uint8_t *strip, int part) {
    Words nibbles = words_splat(load_u32(strip + offsetof(BlockIQ3_S, group_nibbles)));
    return with_offset(odd_scales(strip, nibbles >> factor_numbers(part) / 2 * 4 & 15), 1, 16);
}

INLINE uint32_t index_iq3_xxs(const void *block, int i) {
    return ((const BlockIQ3_XXS *)block)->indices[i];
}

INLINE Words codes_iq3_xxs(const uint8_t *strip, int at) {
    return signed_codes(look_up(codebook_iq3_xxs, 4, index_iq3_xxs, strip, at),
                        negatives_of_words(strip + offsetof(BlockIQ3_XXS, words), 4, at), 64);
}

INLINE Floats factors_iq3_xxs(const uint8_t *strip, int part) {
    Words words = bytes_of_runs(strip + offsetof(BlockIQ3_XXS, words), 0, part / 2 * VECTOR_BYTES);
    words = (Words)floats_pick((Floats)words, (Ints)(factor_numbers(part) / 2 % LANES));
    return with_offset(odd_scales(strip, words >> 28), 0.25f, 64);
}

INLINE uint32_t index_iq2_s(const void *data, int i) {
    const BlockIQ2_S *block = data;
    return block->indices[i] | (block->index_pairs[i / 4] << (8 - i % 4 * 2) & 0x300);
}

INLINE Words codes_iq2_s(const uint8_t *strip, int at) {
    return signed_codes(look_up(codebook_iq2_s, 8, index_iq2_s, strip, at),
                        bytes_of_bits(strip + offsetof(BlockIQ2_S, signs), 4, at, 0xff), 64);
}

INLINE Floats factors_iq2_s(const uint8_t *strip, int part) {
    return iq2_factors(strip, sizeof(BlockIQ2_S), part);
}

INLINE uint32_t index_iq2_xs(const void *block, int i) {
    return load_u16(((const BlockIQ2_XS *)block)->entries[i]) & 511;
}

INLINE Words codes_iq2_xs(const uint8_t *strip, int at) {
    Words entries = words_load(strip + offsetof(BlockIQ2_XS, entries) + at / 4 / VECTOR_BYTES * VECTOR_BYTES);
    Words signs = eight_signs(entries >> 1 & 127 * EACH_BYTE);
    return signed_codes(look_up(codebook_iq2_xs, 8, index_iq2_xs, strip, at),
                        negatives(signs, at / 4, run_numbers(at, 8) * 2 + 1), 64);
}

INLINE Floats factors_iq2_xs(const uint8_t *strip, int part) {
    return iq2_factors(strip, sizeof(BlockIQ2_XS), part);
}

INLINE uint32_t index_iq2_xxs(const void *block, int i) {
    return ((const BlockIQ2_XXS *)block)->groups[i / 4].indices[i % 4];
}

INLINE Words codes_iq2_xxs(const uint8_t *strip, int at) {
    return signed_codes(look_up(codebook_iq2_xxs, 8, index_iq2_xxs, strip, at),
                        negatives_of_words(strip + offsetof(BlockIQ2_XXS, groups), 8, at), 64);
}

INLINE Floats factors_iq2_xxs(const uint8_t *strip, int part) {
    Words words = factor_words(((const BlockIQ2_XXS *)strip)->groups[0].word, 8, part);
    return with_offset(odd_scales(strip, words >> 28), 0.125f, 64);
}

INLINE uint32_t index_iq1_m(const void *data, int i) {
    const BlockIQ1_M *block = data;
    return block->indices[i] | (block->index_nibbles[i / 2] << (8 - i % 2 * 4) & 0x700);
}

/* The codes count eighths, from -32. */
INLINE Words codes_iq1_m(const uint8_t *strip, int at) {
    Words octet = run_numbers(at, 8);
    Words nibbles = bytes_pick(strip + offsetof(BlockIQ1_M, index_nibbles), octet / 2 * EACH_BYTE);
    Words down = nibbles >> (octet % 2 * 4 + 2) & 2 * EACH_BYTE;
    return (look_up(codebook_iq1, 8, index_iq1_m, strip, at) << 3) + (25 * EACH_BYTE - down);
}

INLINE Floats factors_iq1_m(const uint8_t *strip, int part) {
    Words g = factor_numbers(part);
    Words words = bytes_pick(strip + sizeof(BlockIQ1_M) - 16, g / 4 * 0x0202 + 0x80800908);
    return floats_from_words(2 * (words >> g % 4 * 3 & 7) + 1) *
           (splat_half(iq1_m_scale((const BlockIQ1_M *)strip)) / 8);
}

INLINE uint32_t index_iq1_s(const void *data, int i) {
    const BlockIQ1_S *block = data;
    return block->indices[i] | ((uint32_t)load_u16(block->words[i / 4]) << 8 >> i % 4 * 3 & 0x700);
}

INLINE Words codes_iq1_s(const uint8_t *strip, int at) {
    return look_up(codebook_iq1, 8, index_iq1_s, strip, at);
}

INLINE Floats factors_iq1_s(const uint8_t *strip, int part) {
    Words number = factor_numbers(part), tops = lanes_pick(strip + offsetof(BlockIQ1_S, words), number | 1);
    /* The min is 7/8 of the scale, or 9/8 where the values move down. */
    Words eighths = 8 + (((tops >> 6 & 2) - 1) & -(number & 1));
    return odd_scales(strip, tops >> 4 & 7) * (floats_from_words(eighths) / 8);
}

#define DEFINE_KERNELS(...) DEFINE_PRODUCTS(stream_blocks, pack_by_rows, __VA_ARGS__)
BLOCK_TYPES(DEFINE_KERNELS)

void LEVEL_NAME(fill_block_products)(Kernels *kernels) {
    BLOCK_TYPES(SET_PRODUCTS)
    /* Looking codes up costs more than transposing them, so it is never done twice. */
    for (WeightType type = TYPE_IQ3_S; type <= TYPE_IQ1_S; type++)
        kernels->products[type].gemm_tokens = 2;
}
