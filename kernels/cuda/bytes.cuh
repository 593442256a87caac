/* Loads through the read-only cache, for memory that no running kernel writes, and arithmetic on four
 * byte-sized codes in one word. */
#ifndef KERNELS_CUDA_BYTES_CUH
#define KERNELS_CUDA_BYTES_CUH

#include "kernels/cuda/threads.cuh"

enum : uint32_t {
    LOW_BITS = 0x01010101,
    LOW_PAIRS = 0x03030303,
    LOW_NIBBLES = 0x0f0f0f0f,
    TOP_BITS = 0x80808080
};

template <int COUNT> struct Words {
    uint32_t at[COUNT];

    __device__ uint32_t operator[](int index) const {
        return at[index];
    }
};

INLINE uint32_t load_8(const uint8_t *from) {
    return __ldg(from);
}

INLINE uint32_t load_16(const uint8_t *from) {
    return __ldg((const uint16_t *)from);
}

/* `from` need only be even. */
INLINE uint32_t load_32(const uint8_t *from) {
    return load_16(from) | load_16(from + 2) << 16;
}

/* Few wide loads cost less than many narrow ones, so this reads the aligned pairs of words that hold the
 * bytes and shifts them into place. */
template <int BYTES, int ALIGNMENT> INLINE Words<(BYTES + 3) / 4> load_shifted(const uint8_t *from) {
    constexpr int WORDS = (BYTES + 3) / 4;
    constexpr int PAIRS = (BYTES + 8 - ALIGNMENT + 7) / 8;
    uint32_t offset = (uintptr_t)from % 8;
    uint32_t raw[2 * PAIRS + 2] = {};
    UNROLL
    for (int i = 0; i < PAIRS; i++) {
        if (8 * i < BYTES || 8u * i < offset + BYTES) {
            uint2 pair = __ldg((const uint2 *)(from - offset) + i);
            raw[2 * i] = pair.x;
            raw[2 * i + 1] = pair.y;
        }
    }
    UNROLL
    for (int i = 0; i <= WORDS; i++)
        raw[i] = ALIGNMENT < 8 && offset >= 4 ? raw[i + 1] : raw[i];
    Words<WORDS> words;
    UNROLL
    for (int i = 0; i < WORDS; i++)
        words.at[i] = ALIGNMENT < 4 ? __funnelshift_r(raw[i], raw[i + 1], offset * 8) : raw[i];
    return words;
}

/* Loads BYTES bytes from an address that is a multiple of ALIGNMENT. */
template <int BYTES, int ALIGNMENT> INLINE Words<(BYTES + 3) / 4> load_words(const uint8_t *from) {
    if constexpr (ALIGNMENT < 16) {
        return load_shifted<BYTES, ALIGNMENT>(from);
    } else {
        Words<BYTES / 4> words;
        UNROLL
        for (int i = 0; i < BYTES / 16; i++) {
            uint4 four = __ldg((const uint4 *)from + i);
            words.at[4 * i] = four.x;
            words.at[4 * i + 1] = four.y;
            words.at[4 * i + 2] = four.z;
            words.at[4 * i + 3] = four.w;
        }
        return words;
    }
}

/* Returns the word that starts at byte `offset`. Pass a constant, so that the words stay in registers. */
template <int COUNT> INLINE uint32_t word_at(const Words<COUNT> &words, int offset) {
    int first = offset / 4;
    return offset % 4 ? __funnelshift_r(words[first], words[first + 1], offset % 4 * 8) : words[first];
}

/* Returns byte number `index`, which should also be a constant. */
template <int COUNT> INLINE uint32_t byte_at(const Words<COUNT> &words, int index) {
    return words[index / 4] >> index % 4 * 8 & 255;
}

/* Moves each of the lowest four bits to the bottom of a byte of its own. */
INLINE uint32_t spread_bits(uint32_t bits) {
    return (bits & 15) * 0x00204081 & LOW_BITS;
}

/* Negates each byte whose bit in `signs` is set. No magnitude is zero, so nothing carries between bytes. */
INLINE uint32_t with_signs(uint32_t magnitudes, uint32_t signs) {
    uint32_t ones = spread_bits(signs);
    return (magnitudes ^ ones * 255) + ones;
}

/* A table of sixteen signed bytes, held in constants so that a look-up reads no memory. */
template <int... LEVELS> struct Levels {
    static constexpr __device__ uint32_t word(int index) {
        constexpr int levels[] = {LEVELS...};
        uint32_t bytes = 0;
        for (int i = 0; i < 4; i++)
            bytes |= (uint32_t)(levels[4 * index + i] & 255) << 8 * i;
        return bytes;
    }

    /* Looks up the lowest four nibbles. A byte permutation can choose among eight, so it takes three of
     * them. */
    static __device__ __forceinline__ uint32_t of(uint32_t nibbles) {
        constexpr uint32_t a = word(0);
        constexpr uint32_t b = word(1);
        constexpr uint32_t c = word(2);
        constexpr uint32_t d = word(3);
        uint32_t low = __byte_perm(a, b, nibbles & 0x7777);
        uint32_t high = __byte_perm(c, d, nibbles & 0x7777);
        return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
    }
};

/* Returns byte number `index` as a signed number. Putting it into a float's mantissa is faster than a
 * conversion. */
INLINE float signed_byte(uint32_t word, int index) {
    return __uint_as_float(__byte_perm(word ^ TOP_BITS, 0x4b000000, 0x7440 + index)) - (0x1p23f + 128);
}

/* Eight consecutive values. */
struct Octet {
    float at[8];
};

INLINE Octet octet_of_floats(const Words<8> &words) {
    Octet octet;
    UNROLL
    for (int i = 0; i < 8; i++)
        octet.at[i] = __uint_as_float(words[i]);
    return octet;
}

INLINE Octet octet_of_halves(const Words<4> &words) {
    Octet octet;
    UNROLL
    for (int i = 0; i < 8; i++)
        octet.at[i] = half_value(words[i / 2] >> i % 2 * 16);
    return octet;
}

/* Loads up to eight floats, with any alignment. The values from number `count` on become zeros. */
INLINE Octet load_floats(const float *from, uint32_t count) {
    if (count >= 8 && (uintptr_t)from % 16 == 0)
        return octet_of_floats(load_words<32, 16>((const uint8_t *)from));
    Octet octet;
    UNROLL
    for (uint32_t i = 0; i < 8; i++)
        octet.at[i] = i < count ? __ldg(from + i) : 0;
    return octet;
}

#endif
