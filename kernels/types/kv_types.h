/* How keys and values are cached. A row is one head's key, or value, for one token. A quantised row is
 * its f16 scales and then its codes; docs/reference/file-formats.md specifies the bytes, which saved sessions
 * hold. */
#ifndef KERNELS_TYPES_KV_TYPES_H
#define KERNELS_TYPES_KV_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { KV_F32, KV_F16, KV_Q8_0, KV_BITS_2, KV_BITS_3, KV_BITS_3_5, KV_BITS_4, KV_TYPE_COUNT } KvType;

enum {
    KV_RUN = 32,          /* values whose codes fill whole 32-bit words; q8_0 has a scale for each such run */
    KV_MAX_ROTATED = 512, /* the longest row that a rotated type can hold */
    KV_MAX_LEVELS = 16,   /* in the largest codebook, that of 4 bits */
    KV_WIDTHS = 16,       /* how many sizes of the codebook are tried for each row */
};

static inline bool kv_is_quantised(KvType type) {
    return type >= KV_Q8_0;
}

static inline bool kv_is_rotated(KvType type) {
    return type >= KV_BITS_2;
}

static inline int kv_key_bits(KvType type) {
    /* In the order of KvType. C++ includes this header too, and it has no array designators. */
    static const uint8_t bits[KV_TYPE_COUNT] = {32, 16, 8, 2, 3, 3, 4};
    return bits[type];
}

static inline int kv_value_bits(KvType type) {
    return type == KV_BITS_3_5 ? 4 : kv_key_bits(type);
}

/* These describe a row of `size` values of `bits` bits. */
static inline size_t kv_scale_count(int bits, size_t size) {
    if (bits > 8)
        return 0;
    return bits == 8 ? size / KV_RUN : 1;
}

static inline size_t kv_code_bytes(int bits, size_t size) {
    return size * bits / 8;
}

static inline size_t kv_row_bytes(int bits, size_t size) {
    return kv_scale_count(bits, size) * sizeof(uint16_t) + kv_code_bytes(bits, size);
}

/* Bit i is set where the rotation negates value i. */
extern const uint32_t kv_key_signs[KV_MAX_ROTATED / 32], kv_value_signs[KV_MAX_ROTATED / 32];

/* Flips signs and applies the orthonormal Hadamard transform, or undoes that. `count` is a power of two from
 * KV_RUN up. */
void kv_rotate(float *x, const uint32_t *signs, size_t count, bool undo);

/* Returns the codebook for 2 to 4 bits: each code's level, ascending, padded to KV_MAX_LEVELS. */
const float *kv_levels(int bits);

/* Returns the midpoint between a code's level and the level below it. */
static inline float kv_boundary(const float *levels, int code) {
    return (levels[code - 1] + levels[code]) / 2;
}

/* Returns the command-line flag that selects the type, with its value. */
const char *kv_flag(KvType type);
/* Returns NULL if the type can hold rows of this size, and otherwise the rule that the size breaks. */
const char *kv_unmet_need(KvType type, size_t size);

/* For each width, takes every value to the nearest of width * kv_levels, and gives how well those levels
 * point along the row: (values . levels)^2 / (levels . levels). Sums run in the values' order. */
typedef void KvFit(float fits[KV_WIDTHS], const float widths[KV_WIDTHS], const float *values, int bits,
                   size_t size);

/* Writes kv_row_bytes. Below 8 bits the values are already rotated. A value that is not finite makes
 * its scale NaN. */
void kv_quantise_row(uint8_t *row, const float *values, int bits, size_t size, KvFit *fit);

#endif
