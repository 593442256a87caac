/* The kernels that work along one row: encoding, norms, rotation and element-wise arithmetic. */
#include <math.h>

#include "kernels/simd/vector.h"

/* As integers, magnitudes keep their order and NaNs come above infinity. */
INLINE float largest_magnitude(const float *in, int count) {
    Ints largest = {0};
    for (int at = 0; at < count; at += LANES)
        largest = ints_max(largest, (Ints)(words_load(in + at) & 0x7fffffff));
    return float_from_bits((uint32_t)ints_largest(largest));
}

INLINE void encode_strip(Strip *out, const float *in, int span) {
    float inverses[8];
    for (int at = 0; at < STRIP_VALUES; at += span) {
        float largest = largest_magnitude(in + at, span);
        bool usable = isfinite(largest) && largest >= SMALLEST_ENCODED;
        for (int g = at / 32; g < (at + span) / 32; g++) {
            out->groups[g].scale = usable ? largest / 127 : isfinite(largest) ? 0 : NAN;
            inverses[g] = usable ? 127 / largest : 0;
        }
    }
    int32_t quads[STRIP_VALUES / 4];
    for (int at = 0; at < STRIP_VALUES; at += VECTOR_BYTES) {
        Floats scaled[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            Floats inverse = floats_splat(inverses[(at + i * LANES) / 32]);
            scaled[i] = floats_select(inverse != 0, floats_load(in + at + i * LANES) * inverse, (Floats){0});
        }
        Words codes = codes_round(scaled);
        Ints sums = dot_finish(dot_step((Ints){0}, words_splat(0x01010101), codes, 1));
        memcpy(out->codes + at, &codes, sizeof codes);
        memcpy(quads + at / 4, &sums, sizeof sums);
    }
    for (int g = 0; g < 8; g++) {
        const int32_t *q = quads + 8 * g;
        int32_t first = q[0] + q[1] + q[2] + q[3], second = q[4] + q[5] + q[6] + q[7];
        out->offsets[2 * g] = -STRIP_CODE_OFFSET * first;
        out->offsets[2 * g + 1] = -STRIP_CODE_OFFSET * second;
        out->groups[g].sum = out->groups[g].scale * (float)(first + second);
    }
}

static void encode(Strip *out, const float *in, size_t count, Encoding encoding) {
    float padded[STRIP_VALUES];
    for (size_t at = 0; at < count; at += STRIP_VALUES, out++) {
        const float *values = in + at;
        if (count - at < STRIP_VALUES) {
            memset(padded, 0, sizeof padded);
            values = memcpy(padded, values, (count - at) * sizeof *in);
        }
        if (encoding == ENCODING_WIDE)
            encode_strip(out, values, STRIP_VALUES);
        else
            encode_strip(out, values, 32);
    }
}

static void to_halves(uint16_t *out, const float *in, size_t count) {
    size_t at = 0;
    for (; at + LANES <= count; at += LANES)
        floats_store_f16(out + at, floats_load(in + at));
    for (; at < count; at++)
        out[at] = half_from_float(in[at]);
}

static void swiglu(float *out, const float *in, const float *gate, size_t count) {
    for (size_t at = 0; at < count; at += LANES) {
        Floats g = floats_load_some(gate + at, count - at);
        floats_store_some(out + at, floats_load_some(in + at, count - at) * (g / (1 + floats_exp(-g))),
                          count - at);
    }
}

static void rms_norm(float *out, const float *in, const float *weight, size_t count, float epsilon) {
    Floats squares = {0};
    for (size_t at = 0; at < count; at += LANES) {
        Floats x = floats_load_some(in + at, count - at);
        squares += x * x;
    }
    float factor = 1 / sqrtf(floats_sum(squares) / (float)count + epsilon);
    for (size_t at = 0; at < count; at += LANES) {
        size_t left = count - at;
        floats_store_some(
            out + at, floats_load_some(in + at, left) * factor * floats_load_some(weight + at, left), left);
    }
}

static void rotate_halves(float *x, const float *angles, size_t pairs) {
    for (size_t at = 0; at < pairs; at += LANES) {
        size_t left = pairs - at;
        Floats a = floats_load_some(x + at, left), b = floats_load_some(x + pairs + at, left);
        Floats cosine = floats_load_some(angles + at, left),
               sine = floats_load_some(angles + pairs + at, left);
        floats_store_some(x + at, a * cosine - b * sine, left);
        floats_store_some(x + pairs + at, a * sine + b * cosine, left);
    }
}

static void scale(float *out, const float *in, float factor, size_t count) {
    for (size_t at = 0; at < count; at += LANES)
        floats_store_some(out + at, factor * floats_load_some(in + at, count - at), count - at);
}

static void add(float *x, const float *addend, float factor, size_t count) {
    for (size_t at = 0; at < count; at += LANES) {
        size_t left = count - at;
        floats_store_some(
            x + at, floats_load_some(x + at, left) + factor * floats_load_some(addend + at, left), left);
    }
}

void LEVEL_NAME(fill_rows)(Kernels *kernels) {
    kernels->encode = encode;
    kernels->to_halves = to_halves;
    kernels->swiglu = swiglu;
    kernels->rms_norm = rms_norm;
    kernels->rotate_halves = rotate_halves;
    kernels->scale = scale;
    kernels->add = add;
}
