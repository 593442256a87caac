#include "kernels/types/kv_types.h"

#include <math.h>
#include <string.h>

#include "kernels/types/blocks.h"

/* The signs only need to look random and never to change, since saved sessions depend on them. They are the
 * SHA-512 of "offload keys" and of "offload values". */
const uint32_t kv_key_signs[] = {0x69109825, 0x1253ec5d, 0x5678bfab, 0xbc137bab, 0x23f21d61, 0x12f8a090,
                                 0xebdb68d6, 0xcec1e830, 0x1d7ed837, 0xf7715aa8, 0xde794577, 0xd582eceb,
                                 0xa705060c, 0x631f9895, 0x42552422, 0xc2aebf10};
const uint32_t kv_value_signs[] = {0xacbd2016, 0x87124a6f, 0x3f5ff374, 0xc1db1f8d, 0xc0cdec94, 0xf8ff30b1,
                                   0xc86ee850, 0x18b28112, 0x2afb2fb5, 0x5c675acc, 0x98cfe473, 0x88427a8a,
                                   0x3241c3f0, 0x58022d55, 0x19854066, 0x6e35feff};

static void flip_signs(float *x, const uint32_t *signs, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] = signs[i / 32] >> (i % 32) & 1 ? -x[i] : x[i];
}

void kv_rotate(float *x, const uint32_t *signs, size_t count, bool undo) {
    if (!undo)
        flip_signs(x, signs, count);
    float factor = 1 / sqrtf((float)count);
    for (size_t i = 0; i < count; i++)
        x[i] *= factor;
    for (size_t span = 1; span < count; span *= 2) {
        for (size_t i = 0; i < count; i++) {
            if (i & span)
                continue;
            float a = x[i];
            float b = x[i + span];
            x[i] = a + b;
            x[i + span] = a - b;
        }
    }
    if (undo)
        flip_signs(x, signs, count);
}

/* The Lloyd-Max quantisers of the standard normal distribution. */
const float *kv_levels(int bits) {
    static const float levels[][KV_MAX_LEVELS] = {
        {-1.510418f, -0.452780f, 0.452780f, 1.510418f},
        {-2.151946f, -1.343909f, -0.756005f, -0.245094f, 0.245094f, 0.756005f, 1.343909f, 2.151946f},
        {-2.732590f, -2.069017f, -1.618046f, -1.256231f, -0.942340f, -0.656759f, -0.388048f, -0.128395f,
         0.128395f, 0.388048f, 0.656759f, 0.942340f, 1.256231f, 1.618046f, 2.069017f, 2.732590f},
    };
    return levels[bits - 2];
}

const char *kv_flag(KvType type) {
    static const char *const flags[KV_TYPE_COUNT] = {
        [KV_F32] = "--kv-type f32",  [KV_F16] = "--kv-type f16",  [KV_Q8_0] = "--kv-type q8_0",
        [KV_BITS_2] = "--kv-bits 2", [KV_BITS_3] = "--kv-bits 3", [KV_BITS_3_5] = "--kv-bits 3.5",
        [KV_BITS_4] = "--kv-bits 4",
    };
    return flags[type];
}

const char *kv_unmet_need(KvType type, size_t size) {
    if (kv_is_rotated(type) && (size < KV_RUN || size > KV_MAX_ROTATED || (size & (size - 1)) != 0))
        return "a power of two from 32 to 512";
    return kv_is_quantised(type) && size % KV_RUN != 0 ? "a multiple of 32" : NULL;
}

/* Anything smaller has a scale that rounds to zero as a half, and an inverse that may overflow. */
#define SMALLEST_SCALE 1e-30f

/* Quantises KV_RUN values to 8 bits, and returns their scale. */
static float quantise_run(uint8_t *codes, const float *values) {
    float largest = 0;
    float damage = 0; /* stays 0, unless a value that is not finite makes it NaN */
    for (size_t i = 0; i < KV_RUN; i++) {
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
        damage += 0 * values[i];
    }
    float scale = largest / 127 + damage;
    memset(codes, 0, KV_RUN);
    if (scale > SMALLEST_SCALE)
        for (size_t i = 0; i < KV_RUN; i++)
            codes[i] = (uint8_t)lrintf(values[i] * (1 / scale));
    return scale;
}

/* Returns the factor on the codebook that fits the row best, of those from 0.6 to 1.35 times its RMS. The RMS
 * alone is not enough: a row with a few large channels is far from normal even when rotated. */
static float best_width(const float *values, int bits, size_t size, float rms, KvFit *fit) {
    float widths[KV_WIDTHS];
    float fits[KV_WIDTHS];
    for (int i = 0; i < KV_WIDTHS; i++)
        widths[i] = rms * (float)(12 + i) / 20;
    fit(fits, widths, values, bits, size);
    int best = 0;
    for (int i = 1; i < KV_WIDTHS; i++)
        best = fits[i] > fits[best] ? i : best;
    return widths[best];
}

/* Quantises a rotated row to 2, 3 or 4 bits, and returns its scale. */
static float quantise_rotated(uint8_t *codes, const float *values, int bits, size_t size, KvFit *fit) {
    float squares = 0;
    for (size_t i = 0; i < size; i++)
        squares += values[i] * values[i];
    if (!isfinite(squares) || squares < SMALLEST_SCALE) {
        memset(codes, 0, kv_code_bytes(bits, size));
        return isfinite(squares) ? 0 : NAN;
    }
    const float *levels = kv_levels(bits);
    float width = best_width(values, bits, size, sqrtf(squares / (float)size), fit);
    float bounds[KV_MAX_LEVELS] = {0};
    float agreement = 0;
    for (int code = 1; code < 1 << bits; code++)
        bounds[code] = width * kv_boundary(levels, code);
    for (size_t first = 0; first < size; first += 8, codes += bits) {
        uint32_t eight = 0;
        for (int i = 0; i < 8; i++) {
            /* A binary search for the nearest level. */
            uint32_t code = 0;
            for (uint32_t stride = 1u << (bits - 1); stride > 0; stride /= 2)
                code += values[first + i] > bounds[code + stride] ? stride : 0;
            agreement += values[first + i] * levels[code];
            eight |= code << (i * bits);
        }
        memcpy(codes, &eight, bits);
    }
    /* This scale leaves an error at right angles to the row, so that scores do not shrink. */
    return squares / agreement;
}

void kv_quantise_row(uint8_t *row, const float *values, int bits, size_t size, KvFit *fit) {
    size_t scales = kv_scale_count(bits, size);
    uint8_t *codes = row + scales * sizeof(uint16_t);
    for (size_t i = 0; i < scales; i++) {
        uint16_t scale = half_from_float(bits == 8 ? quantise_run(codes + i * KV_RUN, values + i * KV_RUN)
                                                   : quantise_rotated(codes, values, bits, size, fit));
        memcpy(row + i * sizeof scale, &scale, sizeof scale);
    }
}
