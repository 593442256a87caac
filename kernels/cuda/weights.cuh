/* A matrix as kernels see it, and the types whose weights are floats. kernels/reference/groups.c is the
 * specification of this file and of chunks.cuh. */
#ifndef KERNELS_CUDA_WEIGHTS_CUH
#define KERNELS_CUDA_WEIGHTS_CUH

#include <type_traits>

#include "kernels/cuda/bytes.cuh"

template <int... TYPES> struct TypeList {
    static __host__ __device__ bool has(uint32_t type) {
        return ((type == TYPES) || ...);
    }

    /* Passes the type as a constant, so that the visitor is compiled once for each type. */
    template <class Visitor> static __device__ __forceinline__ void visit(uint32_t type, Visitor visitor) {
        (void)((type == TYPES && (visitor(std::integral_constant<int, TYPES>()), true)) || ...);
    }
};

using FloatTypes = TypeList<TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_FP8, TYPE_F8_E4M3>;
using CodedTypes =
    TypeList<TYPE_Q8_0, TYPE_Q4_0, TYPE_Q4_1, TYPE_Q5_0, TYPE_Q5_1, TYPE_MXFP4, TYPE_IQ4_NL, TYPE_Q2_K,
             TYPE_Q3_K, TYPE_Q4_K, TYPE_Q5_K, TYPE_Q6_K, TYPE_IQ4_XS, TYPE_IQ3_S, TYPE_IQ3_XXS, TYPE_IQ2_S,
             TYPE_IQ2_XS, TYPE_IQ2_XXS, TYPE_IQ1_M, TYPE_IQ1_S, TYPE_AFFINE4, TYPE_AFFINE8, TYPE_INT4,
             TYPE_FP4, TYPE_Q2_0, TYPE_NVFP4, TYPE_NVFP4_SCALED, TYPE_NVFP4_PLANAR>;

/* A Matrix, as kernels see it. It is compact, so that many fit among a kernel's parameters. */
struct Weights {
    const uint8_t *planes[PLANE_COUNT];
    uint32_t strides[PLANE_COUNT], skipped_rows;
    uint8_t type, scale_type, row_shift, column_shift;
    bool whole_octets; /* For float types: each row consists of aligned runs of eight. */
};

struct WeightRow {
    const uint8_t *codes, *scales;
    const uint8_t *biases; /* or, for TYPE_NVFP4_PLANAR, the scales of its groups */
    uint32_t scale_type, column_shift;
    const Codebooks *codebooks;
};

INLINE WeightRow weight_row(const Weights &weights, uint32_t row, const Codebooks *codebooks) {
    size_t tile = (row + weights.skipped_rows) >> weights.row_shift;
    size_t bias_row = weights.type == TYPE_NVFP4_PLANAR ? row : tile;
    return {weights.planes[PLANE_CODES] + (size_t)row * weights.strides[PLANE_CODES],
            weights.planes[PLANE_SCALES] + tile * weights.strides[PLANE_SCALES],
            weights.planes[PLANE_BIASES] + bias_row * weights.strides[PLANE_BIASES],
            weights.scale_type,
            weights.column_shift,
            codebooks};
}

/* Returns 2^(biased - 127). The smallest of these is subnormal. */
INLINE float two_to_the(uint32_t biased) {
    return __uint_as_float(biased ? biased << 23 : 1u << 22);
}

INLINE float number_at(uint32_t type, const uint8_t *numbers, uint32_t index) {
    if (type == SCALE_F32)
        return __ldg((const float *)numbers + index);
    if (type == SCALE_E8M0) {
        uint32_t biased = load_8(numbers + index);
        return biased == 255 ? NAN : two_to_the(biased);
    }
    uint32_t bits = load_16(numbers + 2 * (size_t)index);
    return type == SCALE_F16 ? half_value(bits) : __uint_as_float(bits << 16);
}

/* Returns the scale or the bias that applies to a column. `numbers` is the row's scales or its biases. */
INLINE float tile_number(const WeightRow &row, const uint8_t *numbers, uint32_t column) {
    return number_at(row.scale_type, numbers, column >> row.column_shift);
}

/* Returns the scale of a type that scales whole rows. */
INLINE float row_scale(const WeightRow &row) {
    if (row.scale_type == SCALE_F32_AMAX)
        return number_at(SCALE_F32, row.scales, 0) / NVFP4_AMAX_DIVISOR;
    if (row.scale_type == SCALE_F32_INVERSE)
        return 1 / number_at(SCALE_F32, row.scales, 0);
    return number_at(row.scale_type, row.scales, 0);
}

/* Apart from its one NaN, an E4M3 number is 256 times the half with the same sign, exponent and mantissa
 * bits. This turns the codes in bytes 1 and 3 into two such halves. */
INLINE uint32_t halves_of_e4m3(uint32_t codes) {
    return (codes & 0x80008000) | (codes >> 1 & 0x3f803f80);
}

INLINE bool has_e4m3_nan(uint32_t codes) {
    return ((codes & ~TOP_BITS) + LOW_BITS) & TOP_BITS;
}

/* Returns the factor from halves_of_e4m3 to the weights of TYPE_FP8, or of TYPE_F8_E4M3, which has no scales.
 */
INLINE float e4m3_factor(uint32_t type, const WeightRow &row, uint32_t column) {
    return type == TYPE_FP8 ? tile_number(row, row.scales, column) * 256 : 256;
}

/* Loads eight weights of a float type. The matrix must have whole_octets. */
template <int TYPE> INLINE Octet load_octet(const WeightRow &row, uint32_t column) {
    Octet octet;
    if constexpr (TYPE == TYPE_F32) {
        octet = octet_of_floats(load_words<32, 16>(row.codes + 4 * column));
    } else if constexpr (TYPE == TYPE_F16) {
        octet = octet_of_halves(load_words<16, 16>(row.codes + 2 * column));
    } else if constexpr (TYPE == TYPE_BF16) {
        Words<4> words = load_words<16, 16>(row.codes + 2 * column);
        UNROLL
        for (int i = 0; i < 8; i++)
            octet.at[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
        Words<2> codes = load_words<8, 8>(row.codes + column);
        float scale = e4m3_factor(TYPE, row, column);
        scale = has_e4m3_nan(codes[0]) || has_e4m3_nan(codes[1]) ? NAN : scale;
        UNROLL
        for (int i = 0; i < 8; i++)
            octet.at[i] =
                scale * half_value(halves_of_e4m3(codes[i / 4] << (i % 2 ? 0 : 8)) >> i % 4 / 2 * 16);
    }
    return octet;
}

/* Loads one weight of a float type, for a matrix without whole_octets. */
INLINE float load_weight(uint32_t type, const WeightRow &row, uint32_t column) {
    if (type != TYPE_FP8 && type != TYPE_F8_E4M3) {
        uint32_t number_type = SCALE_BF16;
        if (type == TYPE_F32)
            number_type = SCALE_F32;
        else if (type == TYPE_F16)
            number_type = SCALE_F16;
        return number_at(number_type, row.codes, column);
    }
    uint32_t code = load_8(row.codes + column);
    float scale = has_e4m3_nan(code) ? NAN : e4m3_factor(type, row, column);
    return scale * half_value(halves_of_e4m3(code << 8));
}

#endif
