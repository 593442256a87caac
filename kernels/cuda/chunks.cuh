/* Unpacks a chunk of 32 weights of any quantised type, for both the GEMV and the GEMM kernel. A matrix
 * starts at a multiple of 16 bytes, so a block is aligned to the largest power of two, up to 16, that
 * divides its size. */
#ifndef KERNELS_CUDA_CHUNKS_CUH
#define KERNELS_CUDA_CHUNKS_CUH

#include "kernels/cuda/weights.cuh"

enum : uint32_t { CHUNK = 32 };

/* The codes are 32 signed bytes, in order. Each half has its own factors: value = scale * code - min. */
struct Chunk {
    uint32_t codes[8];
    float scales[2], mins[2];

    __device__ void set_factors(float scale, float min) {
        scales[0] = scales[1] = scale;
        mins[0] = mins[1] = min;
    }
};

using Fp4Levels = Levels<FP4_LEVELS>;
using Iq4Levels = Levels<IQ4_LEVELS>;

template <int TYPE> __device__ __forceinline__ Chunk unpack(const WeightRow &row, uint32_t index);

#define UNPACKER(type)                                                                                       \
    template <> __device__ __forceinline__ Chunk unpack<type>(const WeightRow &row, uint32_t index)

/* Blocks of 32 */

template <class Block> INLINE auto load_block(const WeightRow &row, uint32_t index) {
    constexpr int BYTES = sizeof(Block);
    return load_words<BYTES, BYTES & -BYTES>(row.codes + index * BYTES);
}

/* Takes sixteen bytes from `offset` on. Their low nibbles are the first 16 codes, and their high ones the
 * rest. */
template <int COUNT> INLINE void split_nibbles(Chunk &chunk, const Words<COUNT> &words, int offset) {
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = word_at(words, offset + i % 4 * 4) >> i / 4 * 4 & LOW_NIBBLES;
}

template <class Table, int COUNT>
INLINE void look_up_nibbles(Chunk &chunk, const Words<COUNT> &words, int offset) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t nibbles = word_at(words, offset + 4 * i);
        uint32_t first = Table::of(nibbles);
        uint32_t second = Table::of(nibbles >> 16);
        chunk.codes[i] = __byte_perm(first, second, 0x6420);
        chunk.codes[4 + i] = __byte_perm(first, second, 0x7531);
    }
}

INLINE void add_fifth_bits(Chunk &chunk, uint32_t bits) {
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] |= spread_bits(bits >> 4 * i) << 4;
}

UNPACKER(TYPE_Q8_0) {
    auto block = load_block<BlockQ8_0>(row, index);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = word_at(block, offsetof(BlockQ8_0, codes) + 4 * i);
    chunk.set_factors(half_value(block[0]), 0);
    return chunk;
}

UNPACKER(TYPE_Q4_0) {
    auto block = load_block<BlockQ4_0>(row, index);
    Chunk chunk;
    split_nibbles(chunk, block, offsetof(BlockQ4_0, nibbles));
    chunk.set_factors(half_value(block[0]), 8 * half_value(block[0]));
    return chunk;
}

UNPACKER(TYPE_Q4_1) {
    auto block = load_block<BlockQ4_1>(row, index);
    Chunk chunk;
    split_nibbles(chunk, block, offsetof(BlockQ4_1, nibbles));
    chunk.set_factors(half_value(block[0]), -half_value(block[0] >> 16));
    return chunk;
}

UNPACKER(TYPE_Q5_0) {
    auto block = load_block<BlockQ5_0>(row, index);
    Chunk chunk;
    split_nibbles(chunk, block, offsetof(BlockQ5_0, nibbles));
    add_fifth_bits(chunk, word_at(block, offsetof(BlockQ5_0, high_bits)));
    chunk.set_factors(half_value(block[0]), 16 * half_value(block[0]));
    return chunk;
}

UNPACKER(TYPE_Q5_1) {
    auto block = load_block<BlockQ5_1>(row, index);
    Chunk chunk;
    split_nibbles(chunk, block, offsetof(BlockQ5_1, nibbles));
    add_fifth_bits(chunk, word_at(block, offsetof(BlockQ5_1, high_bits)));
    chunk.set_factors(half_value(block[0]), -half_value(block[0] >> 16));
    return chunk;
}

UNPACKER(TYPE_MXFP4) {
    auto block = load_block<BlockMXFP4>(row, index);
    Chunk chunk;
    look_up_nibbles<Fp4Levels>(chunk, block, offsetof(BlockMXFP4, nibbles));
    uint32_t exponent = byte_at(block, 0);
    chunk.set_factors(exponent ? two_to_the(exponent - 1) : two_to_the(0) / 2, 0);
    return chunk;
}

UNPACKER(TYPE_IQ4_NL) {
    auto block = load_block<BlockIQ4_NL>(row, index);
    Chunk chunk;
    look_up_nibbles<Iq4Levels>(chunk, block, offsetof(BlockIQ4_NL, nibbles));
    chunk.set_factors(half_value(block[0]), 0);
    return chunk;
}

/* Blocks of 64, of which a chunk is half `index % 2` */

UNPACKER(TYPE_Q2_0) {
    const uint8_t *block = row.codes + index / 2 * (uint32_t)sizeof(BlockQ2_0);
    Words<2> pairs = load_words<8, 2>(block + offsetof(BlockQ2_0, pairs) + index % 2 * 8);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 8; i++) {
        uint32_t codes = byte_at(pairs, i);
        codes |= codes << 12;
        chunk.codes[i] = (codes | codes << 6) & LOW_PAIRS;
    }
    float scale = half_value(load_16(block));
    chunk.set_factors(scale, scale);
    return chunk;
}

/* Returns the factor for Fp4Levels, which are doubled, of a group whose scale is this E4M3 number. */
INLINE float nvfp4_factor(uint32_t scale) {
    return half_value(halves_of_e4m3(scale << 8)) * 128;
}

UNPACKER(TYPE_NVFP4) {
    const uint8_t *block = row.codes + index / 2 * (uint32_t)sizeof(BlockNVFP4);
    Words<4> nibbles = load_words<16, 4>(block + offsetof(BlockNVFP4, nibbles) + index % 2 * 16);
    uint32_t scales = load_16(block + index % 2 * 2);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t first = Fp4Levels::of(nibbles[i]);
        uint32_t second = Fp4Levels::of(nibbles[i] >> 16);
        int word = i / 2 * 4 + i % 2;
        chunk.codes[word] = __byte_perm(first, second, 0x6420);
        chunk.codes[word + 2] = __byte_perm(first, second, 0x7531);
    }
    UNROLL
    for (int i = 0; i < 2; i++) {
        uint32_t scale = scales >> 8 * i & 255;
        chunk.scales[i] = scale == NVFP4_ZERO_SCALE ? 0 : nvfp4_factor(scale & 127);
        chunk.mins[i] = 0;
    }
    return chunk;
}

/* Blocks of 256, of which a chunk is part `index % 8` */

/* The address of a field of the block that holds chunk `index`. */
#define FIELD(Block, field) (row.codes + index / 8 * (uint32_t)sizeof(Block) + offsetof(Block, field))

INLINE Chunk unpack_k_nibbles(const uint8_t *header_bytes, const uint8_t *nibble_bytes, uint32_t part) {
    Words<4> header = load_words<16, 16>(header_bytes);
    Words<8> nibbles = load_words<32, 16>(nibble_bytes + part / 2 * 32);
    uint32_t scales = part < 4 ? header[1] : (header[3] & LOW_NIBBLES) | (header[1] >> 2 & 0x30303030);
    uint32_t mins = part < 4 ? header[2] : (header[3] >> 4 & LOW_NIBBLES) | (header[2] >> 2 & 0x30303030);
    Chunk chunk;
    chunk.set_factors(half_value(header[0]) * (float)(scales >> part % 4 * 8 & 63),
                      half_value(header[0] >> 16) * (float)(mins >> part % 4 * 8 & 63));
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = nibbles[i] >> part % 2 * 4 & LOW_NIBBLES;
    return chunk;
}

UNPACKER(TYPE_Q4_K) {
    return unpack_k_nibbles(FIELD(BlockQ4_K, header), FIELD(BlockQ4_K, nibbles), index % 8);
}

UNPACKER(TYPE_Q5_K) {
    Words<8> high = load_words<32, 16>(FIELD(BlockQ5_K, high_bits));
    Chunk chunk = unpack_k_nibbles(FIELD(BlockQ5_K, header), FIELD(BlockQ5_K, nibbles), index % 8);
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] |= (high[i] >> index % 8 & LOW_BITS) << 4;
    return chunk;
}

UNPACKER(TYPE_Q6_K) {
    uint32_t part = index % 8;
    Words<8> low = load_words<32, 2>(FIELD(BlockQ6_K, nibbles) + part / 4 * 64 + part % 2 * 32);
    Words<8> high = load_words<32, 2>(FIELD(BlockQ6_K, high_pairs) + part / 4 * 32);
    uint32_t scales = load_16(FIELD(BlockQ6_K, group_scales) + 2 * part);
    float scale = half_value(load_16(FIELD(BlockQ6_K, scale)));
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = (low[i] >> part % 4 / 2 * 4 & LOW_NIBBLES) | (high[i] >> part % 4 * 2 & LOW_PAIRS)
                                                                          << 4;
    UNROLL
    for (int i = 0; i < 2; i++) {
        chunk.scales[i] = scale * signed_byte(scales, i);
        chunk.mins[i] = 32 * chunk.scales[i];
    }
    return chunk;
}

UNPACKER(TYPE_Q2_K) {
    uint32_t part = index % 8;
    Words<8> pairs = load_words<32, 4>(FIELD(BlockQ2_K, pairs) + part / 4 * 32);
    uint32_t groups = load_16(FIELD(BlockQ2_K, groups) + 2 * part);
    uint32_t factors = __ldg((const uint32_t *)FIELD(BlockQ2_K, scale));
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = pairs[i] >> part % 4 * 2 & LOW_PAIRS;
    UNROLL
    for (int i = 0; i < 2; i++) {
        chunk.scales[i] = half_value(factors) * (float)(groups >> 8 * i & 15);
        chunk.mins[i] = half_value(factors >> 16) * (float)(groups >> (8 * i + 4) & 15);
    }
    return chunk;
}

UNPACKER(TYPE_Q3_K) {
    uint32_t part = index % 8;
    Words<8> high = load_words<32, 2>(FIELD(BlockQ3_K, high_bits));
    Words<8> pairs = load_words<32, 2>(FIELD(BlockQ3_K, pairs) + part / 4 * 32);
    uint32_t low_scales = load_16(FIELD(BlockQ3_K, group_nibbles) + part % 4 * 2) >> part / 4 * 4;
    uint32_t high_scales = load_16(FIELD(BlockQ3_K, group_pairs) + part % 2 * 2) >> part / 2 * 2;
    uint32_t scales = (low_scales & LOW_NIBBLES) | (high_scales & LOW_PAIRS) << 4;
    float scale = half_value(load_16(FIELD(BlockQ3_K, scale)));
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = (pairs[i] >> part % 4 * 2 & LOW_PAIRS) | (high[i] >> part & LOW_BITS) << 2;
    UNROLL
    for (int i = 0; i < 2; i++) {
        chunk.scales[i] = scale * (signed_byte(scales, i) - 32);
        chunk.mins[i] = 4 * chunk.scales[i];
    }
    return chunk;
}

UNPACKER(TYPE_IQ4_XS) {
    uint32_t part = index % 8;
    Words<2> header = load_words<8, 8>(FIELD(BlockIQ4_XS, scale));
    Chunk chunk;
    look_up_nibbles<Iq4Levels>(chunk, load_words<16, 8>(FIELD(BlockIQ4_XS, nibbles) + 16 * part), 0);
    uint32_t scale = (header[1] >> 4 * part & 15) | (header[0] >> (16 + 2 * part) & 3) << 4;
    chunk.set_factors(half_value(header[0]) * ((float)scale - 32), 0);
    return chunk;
}

/* Types with a plane of scales */

/* Takes sixteen bytes that each hold two consecutive codes. */
INLINE void interleave_nibbles(Chunk &chunk, const WeightRow &row, uint32_t index) {
    Words<4> words = load_words<16, 16>(row.codes + 16 * index);
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = __byte_perm(words[i / 2], words[i / 2] >> 4, i % 2 ? 0x7362 : 0x5140) & LOW_NIBBLES;
}

UNPACKER(TYPE_AFFINE4) {
    Chunk chunk;
    interleave_nibbles(chunk, row, index);
    chunk.set_factors(tile_number(row, row.scales, index * CHUNK),
                      -tile_number(row, row.biases, index * CHUNK));
    return chunk;
}

UNPACKER(TYPE_INT4) {
    Chunk chunk;
    interleave_nibbles(chunk, row, index);
    float scale = tile_number(row, row.scales, index * CHUNK);
    chunk.set_factors(scale, 8 * scale);
    return chunk;
}

/* This type's codes are unsigned, so 128 is taken from them and made up for in the min. */
UNPACKER(TYPE_AFFINE8) {
    Words<8> words = load_words<32, 16>(row.codes + 32 * index);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = words[i] ^ TOP_BITS;
    float scale = tile_number(row, row.scales, index * CHUNK);
    chunk.set_factors(scale, -tile_number(row, row.biases, index * CHUNK) - 128 * scale);
    return chunk;
}

/* Takes sixteen bytes that each hold two consecutive E2M1 numbers. */
INLINE void look_up_fp4(Chunk &chunk, const WeightRow &row, uint32_t index) {
    Words<4> words = load_words<16, 16>(row.codes + 16 * index);
    UNROLL
    for (int i = 0; i < 8; i++)
        chunk.codes[i] = Fp4Levels::of(words[i / 2] >> i % 2 * 16);
}

UNPACKER(TYPE_FP4) {
    Chunk chunk;
    look_up_fp4(chunk, row, index);
    chunk.set_factors(tile_number(row, row.scales, index * CHUNK) / 2, 0);
    return chunk;
}

UNPACKER(TYPE_NVFP4_SCALED) {
    Chunk chunk = unpack<TYPE_NVFP4>(row, index);
    float tensor_scale = row_scale(row);
    chunk.scales[0] *= tensor_scale;
    chunk.scales[1] *= tensor_scale;
    return chunk;
}

UNPACKER(TYPE_NVFP4_PLANAR) {
    Chunk chunk;
    look_up_fp4(chunk, row, index);
    float tensor_scale = row_scale(row);
    UNROLL
    for (int i = 0; i < 2; i++) {
        uint32_t scale = load_8(row.biases + 2 * index + i);
        chunk.scales[i] = has_e4m3_nan(scale) ? NAN : nvfp4_factor(scale) * tensor_scale;
        chunk.mins[i] = 0;
    }
    return chunk;
}

#endif
