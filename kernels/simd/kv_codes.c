#include "kernels/simd/kv_codes.h"

#include <math.h>

typedef struct {
    Floats parts[KV_MAX_LEVELS / LANES];
} Levels;

INLINE Levels levels_load(int bits) {
    Levels levels = {0};
    if (bits < 8)
        memcpy(&levels, kv_levels(bits), sizeof levels);
    return levels;
}

/* Returns the value of the code in each lane's lowest bits. The higher bits may hold anything. */
INLINE Floats decode(int bits, const Levels *levels, Words codes) {
    if (bits == 8)
        return floats_from_ints((Ints)(codes << 24) >> 24);
    Ints code = (Ints)codes & ((1 << bits) - 1);
    Ints lane = code & (LANES - 1);
    Floats found = floats_pick(levels->parts[0], lane);
    UNROLL
    for (int part = 1; part < (1 << bits) / LANES; part++)
        found = floats_select(code >= part * LANES, floats_pick(levels->parts[part], lane), found);
    return found;
}

/* Keys are transposed, so each lane holds a different token. */
INLINE void unpack_keys_of(int bits, float *out, const AttentionStep *step, size_t first, size_t end) {
    const uint16_t *scales = (const uint16_t *)step->keys + kv_scales_offset(bits, step->key_size) / 2;
    Levels levels = levels_load(bits);
    for (size_t run = first / KV_RUN; run < end / KV_RUN; run++, out += KV_RUN * KV_PAGE_TOKENS) {
        for (size_t token = 0; token < KV_PAGE_TOKENS; token += LANES) {
            const uint32_t *words = (const uint32_t *)step->keys + run * bits * KV_PAGE_TOKENS + token;
            Floats scale = floats_load_f16(scales + (bits == 8 ? run * KV_PAGE_TOKENS : 0) + token);
            FOR_BLOCK (half, 2, within, KV_RUN / 2) {
                int i = half * KV_RUN / 2 + within;
                int word = i * bits / 32;
                int shift = i * bits % 32;
                Words codes = words_load(words + word * KV_PAGE_TOKENS) >> shift;
                if (shift + bits > 32)
                    codes |= words_load(words + (word + 1) * KV_PAGE_TOKENS) << (32 - shift);
                floats_store(out + i * KV_PAGE_TOKENS + token, scale * decode(bits, &levels, codes));
            }
        }
    }
}

/* Returns codes `at` to at + LANES of a run, one in the low bits of each lane. Eight codes take only `bits`
 * bytes, but loading four is safe, because the page's scales follow its last codes. */
INLINE Words spread_codes(int bits, const uint8_t *run, int at) {
    Words codes = words_splat(load_u32(run + at / 8 * bits));
    if (LANES > 8)
        codes = (Words)floats_select(lane_numbers() < 8, (Floats)codes,
                                     (Floats)words_splat(load_u32(run + (at / 8 + 1) * bits)));
    return codes >> (Words)(((lane_numbers() + at) & 7) * bits);
}

INLINE void unpack_values_of(int bits, float *out, const AttentionStep *step, size_t first, size_t end) {
    size_t size = step->value_size;
    const uint8_t *codes = (const uint8_t *)step->values + first * kv_code_bytes(bits, size);
    const uint16_t *scales = (const uint16_t *)step->values + kv_scales_offset(bits, size) / 2;
    size_t per_token = kv_scale_count(bits, size);
    float factors[KV_PAGE_TOKENS * MAX_HEAD_SIZE / KV_RUN];
    for (size_t i = first * per_token / LANES * LANES; i < end * per_token; i += LANES)
        floats_store(factors + i, floats_load_f16(scales + i));
    Levels levels = levels_load(bits);
    for (size_t token = first; token < end; token++) {
        for (size_t run = 0; run < size / KV_RUN;
             run++, out += KV_RUN, codes += kv_code_bytes(bits, KV_RUN)) {
            Floats scale = floats_splat(factors[bits == 8 ? token * per_token + run : token]);
            UNROLL
            for (int at = 0; at < KV_RUN; at += LANES)
                floats_store(out + at,
                             scale * (bits == 8 ? floats_load_i8(codes + at)
                                                : decode(bits, &levels, spread_codes(bits, codes, at))));
        }
    }
}

/* Calls the function with `bits` as a constant, so that each number of bits gets an unrolled loop. */
#define WITH_CONSTANT_BITS(function, bits, ...)                                                              \
    do {                                                                                                     \
        switch (bits) {                                                                                      \
        case 8: function(8, __VA_ARGS__); break;                                                             \
        case 4: function(4, __VA_ARGS__); break;                                                             \
        case 3: function(3, __VA_ARGS__); break;                                                             \
        default: function(2, __VA_ARGS__);                                                                   \
        }                                                                                                    \
    } while (0)

void LEVEL_NAME(unpack_keys)(float *out, const AttentionStep *step, size_t first, size_t end) {
    WITH_CONSTANT_BITS(unpack_keys_of, kv_key_bits(step->type), out, step, first, end);
}

void LEVEL_NAME(unpack_values)(float *out, const AttentionStep *step, size_t first, size_t end) {
    WITH_CONSTANT_BITS(unpack_values_of, kv_value_bits(step->type), out, step, first, end);
}

/* Computes KvFit with a different width in each lane. The codebook is symmetric, so it is enough to fit the
 * values' magnitudes to its upper half. */
INLINE Floats fit_widths(int bits, Floats widths, const float *values, size_t size) {
    int count = (1 << bits) / 2;
    const float *levels = kv_levels(bits) + count;
    Floats bounds[KV_MAX_LEVELS / 2];
    Floats agreement = {0};
    Floats squares = {0};
    UNROLL
    for (int code = 1; code < count; code++)
        bounds[code] = widths * kv_boundary(levels, code);
    for (size_t i = 0; i < size; i++) {
        Floats magnitude = floats_splat(fabsf(values[i]));
        Floats level = floats_splat(levels[0]);
        UNROLL
        for (int code = 1; code < count; code++)
            level = floats_select(magnitude > bounds[code], floats_splat(levels[code]), level);
        agreement += magnitude * level;
        squares += level * level;
    }
    return agreement * agreement / squares;
}

void LEVEL_NAME(fit_levels)(float fits[KV_WIDTHS], const float widths[KV_WIDTHS], const float *values,
                            int bits, size_t size) {
    for (int w = 0; w < KV_WIDTHS; w += LANES) {
        Floats some = floats_load(widths + w);
        if (bits == 4)
            floats_store(fits + w, fit_widths(4, some, values, size));
        else if (bits == 3)
            floats_store(fits + w, fit_widths(3, some, values, size));
        else
            floats_store(fits + w, fit_widths(2, some, values, size));
    }
}

static void flip_signs(float *x, const uint32_t *signs, size_t count) {
    for (size_t i = 0; i < count; i += LANES) {
        Words flips = words_splat(signs[i / 32] >> (i % 32)) >> (Words)lane_numbers() << 31;
        floats_store(x + i, (Floats)(words_load(x + i) ^ flips));
    }
}

void LEVEL_NAME(hadamard)(float *x, const uint32_t *signs, size_t count, bool undo) {
    if (!undo)
        flip_signs(x, signs, count);
    Floats factor = floats_splat(1 / sqrtf((float)count));
    /* The first stages of butterflies pair lanes within a vector; the later ones pair whole vectors. */
    for (size_t i = 0; i < count; i += LANES) {
        Floats v = floats_load(x + i) * factor;
        UNROLL
        for (int stage = 0; stage < __builtin_ctz(LANES); stage++) {
            Floats partner = floats_pick(v, lane_numbers() ^ (1 << stage));
            v = partner + (Floats)((Words)v ^ ((Words)lane_numbers() >> stage << 31));
        }
        floats_store(x + i, v);
    }
    for (size_t span = LANES; span < count; span *= 2) {
        for (size_t first = 0; first < count; first += 2 * span) {
            for (size_t i = first; i < first + span; i += LANES) {
                Floats a = floats_load(x + i);
                Floats b = floats_load(x + i + span);
                floats_store(x + i, a + b);
                floats_store(x + i + span, a - b);
            }
        }
    }
    if (undo)
        flip_signs(x, signs, count);
}
