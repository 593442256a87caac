/* The unpackers of the types that look their values up in a codebook. A chunk is four octets. */
#ifndef KERNELS_CUDA_CODEBOOK_CHUNKS_CUH
#define KERNELS_CUDA_CODEBOOK_CHUNKS_CUH

#include "kernels/cuda/chunks.cuh"

/* Only seven signs are stored. The eighth makes the number of negative values even. */
INLINE uint32_t eight_signs(uint32_t seven) {
    return (seven & 127) | (__popc(seven & 127) & 1) << 7;
}

INLINE void set_octet(Chunk &chunk, int octet, uint2 magnitudes, uint32_t signs) {
    chunk.codes[2 * octet] = with_signs(magnitudes.x, signs);
    chunk.codes[2 * octet + 1] = with_signs(magnitudes.y, signs >> 4);
}

/* A group's stored scale s stands for the odd multiple 2s + 1 of the block's. */
INLINE float odd_scale(float scale, uint32_t group_scale) {
    return scale * (float)(2 * group_scale + 1);
}

INLINE void set_nibble_scales(Chunk &chunk, float scale, uint32_t nibbles) {
    chunk.set_factors(odd_scale(scale, nibbles & 15), 0);
    chunk.scales[1] = odd_scale(scale, nibbles >> 4);
}

#define BLOCK_SCALE(Block) half_value(load_16(FIELD(Block, scale)))

UNPACKER(TYPE_IQ3_S) {
    uint32_t part = index % 8;
    Words<2> indices = load_words<8, 2>(FIELD(BlockIQ3_S, indices) + 8 * part);
    uint32_t high = load_8(FIELD(BlockIQ3_S, index_bits) + part);
    uint32_t signs = load_32(FIELD(BlockIQ3_S, signs) + 4 * part);
    uint32_t scales = load_8(FIELD(BlockIQ3_S, group_nibbles) + part / 2);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = with_signs(
            __ldg(row.codebooks->iq3_s + (byte_at(indices, i) | (high >> i & 1) << 8)), signs >> 4 * i);
    chunk.set_factors(odd_scale(BLOCK_SCALE(BlockIQ3_S), scales >> part % 2 * 4 & 15), 0);
    return chunk;
}

UNPACKER(TYPE_IQ3_XXS) {
    Words<2> indices = load_words<8, 2>(FIELD(BlockIQ3_XXS, indices) + index % 8 * 8);
    uint32_t word = load_32(FIELD(BlockIQ3_XXS, words) + index % 8 * 4);
    const uint32_t *codebook = row.codebooks->iq3_xxs;
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 4; i++)
        set_octet(chunk, i,
                  {__ldg(codebook + byte_at(indices, 2 * i)), __ldg(codebook + byte_at(indices, 2 * i + 1))},
                  eight_signs(word >> 7 * i));
    chunk.set_factors(odd_scale(BLOCK_SCALE(BlockIQ3_XXS) / 4, word >> 28), 0);
    return chunk;
}

UNPACKER(TYPE_IQ2_S) {
    uint32_t part = index % 8;
    uint32_t indices = load_32(FIELD(BlockIQ2_S, indices) + 4 * part);
    uint32_t signs = load_32(FIELD(BlockIQ2_S, signs) + 4 * part);
    uint32_t high = load_8(FIELD(BlockIQ2_S, index_pairs) + part);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 4; i++)
        set_octet(chunk, i,
                  __ldg(row.codebooks->iq2_s + ((indices >> 8 * i & 255) | (high >> 2 * i & 3) << 8)),
                  signs >> 8 * i);
    set_nibble_scales(chunk, BLOCK_SCALE(BlockIQ2_S) / 8, load_8(FIELD(BlockIQ2_S, group_nibbles) + part));
    return chunk;
}

UNPACKER(TYPE_IQ2_XS) {
    Words<2> entries = load_words<8, 2>(FIELD(BlockIQ2_XS, entries) + index % 8 * 8);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t entry = entries[i / 2] >> i % 2 * 16;
        set_octet(chunk, i, __ldg(row.codebooks->iq2_xs + (entry & 511)), eight_signs(entry >> 9));
    }
    set_nibble_scales(chunk, BLOCK_SCALE(BlockIQ2_XS) / 8,
                      load_8(FIELD(BlockIQ2_XS, group_nibbles) + index % 8));
    return chunk;
}

UNPACKER(TYPE_IQ2_XXS) {
    Words<2> group = load_words<8, 2>(FIELD(BlockIQ2_XXS, groups) + index % 8 * 8);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 4; i++)
        set_octet(chunk, i, __ldg(row.codebooks->iq2_xxs + byte_at(group, i)),
                  eight_signs(group[1] >> 7 * i));
    chunk.set_factors(odd_scale(BLOCK_SCALE(BlockIQ2_XXS) / 8, group[1] >> 28), 0);
    return chunk;
}

/* The codes count eighths, and are IQ1_LIFT too high, which keeps them positive. */
enum { IQ1_LIFT = 9 };

INLINE void set_iq1_octet(Chunk &chunk, int octet, const WeightRow &row, uint32_t entry, bool down) {
    uint2 values = __ldg(row.codebooks->iq1 + entry);
    chunk.codes[2 * octet] = 8 * values.x + (down ? 0 : 2 * LOW_BITS);
    chunk.codes[2 * octet + 1] = 8 * values.y + (down ? 0 : 2 * LOW_BITS);
}

UNPACKER(TYPE_IQ1_S) {
    uint32_t indices = load_32(FIELD(BlockIQ1_S, indices) + index % 8 * 4);
    uint32_t word = load_16(FIELD(BlockIQ1_S, words) + index % 8 * 2);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 4; i++)
        set_iq1_octet(chunk, i, row, (indices >> 8 * i & 255) | (word >> 3 * i & 7) << 8, word >> 15);
    float scale = odd_scale(BLOCK_SCALE(BlockIQ1_S) / 8, word >> 12 & 7);
    chunk.set_factors(scale, IQ1_LIFT * scale);
    return chunk;
}

UNPACKER(TYPE_IQ1_M) {
    uint32_t part = index % 8;
    uint32_t indices = __ldg((const uint32_t *)FIELD(BlockIQ1_M, indices) + part);
    uint32_t nibbles = load_16(FIELD(BlockIQ1_M, index_nibbles) + 2 * part);
    Words<2> words = load_words<8, 8>(FIELD(BlockIQ1_M, words));
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 4; i++)
        set_iq1_octet(chunk, i, row, (indices >> 8 * i & 255) | (nibbles >> 4 * i & 7) << 8,
                      nibbles >> (4 * i + 3) & 1);
    uint32_t scale = (words[0] >> 12 & 0xf) | (words[0] >> 24 & 0xf0) | (words[1] >> 4 & 0xf00) |
                     (words[1] >> 16 & 0xf000);
    uint32_t scales = (part < 4 ? words[0] : words[1]) >> (part % 4 / 2 * 16 + part % 2 * 6);
    UNROLL
    for (int i = 0; i < 2; i++) {
        chunk.scales[i] = odd_scale(half_value(scale) / 8, scales >> 3 * i & 7);
        chunk.mins[i] = IQ1_LIFT * chunk.scales[i];
    }
    return chunk;
}

#endif
