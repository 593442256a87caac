/* The kernels that work along one row: encoding, norms, rotation and element-wise arithmetic. */
#include <math.h>

#include "kernels/simd/vector.h"

/* Compares the floats' bits as integers. Magnitudes keep their order that way, and a NaN beats infinity, so
 * it is not lost. */
INLINE float largest_magnitude(const float *in, int count) {
    Ints largest = {0};
    for (int at = 0; at < count; at += LANES)
        largest = ints_max(largest, (Ints)(words_load(in + at) & 0x7fffffff));
    return float_from_bits((uint32_t)ints_largest(largest));
}

/* Encodes STRIP_VALUES values, with a scale for each `span` of them. */
INLINE void encode_strip(Strip *out, const float *in, int span) {
    float inverses[8];
    for (int at = 0; at < STRIP_VALUES; at += span) {
        float largest = largest_magnitude(in + at, span);
        bool usable = isfinite(largest) && largest >= SMALLEST_ENCODED;
        float unusable_scale = isfinite(largest) ? 0 : NAN;
        for (int g = at / 32; g < (at + span) / 32; g++) {
            out->groups[g].scale = usable ? largest / 127 : unusable_scale;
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
        int32_t first = q[0] + q[1] + q[2] + q[3];
        int32_t second = q[4] + q[5] + q[6] + q[7];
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
            memcpy(padded, values, (count - at) * sizeof *in);
            values = padded;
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

/* The normal distribution function, from erfc as Abramowitz and Stegun give it in 7.1.26. */
INLINE Floats normal_below(Floats x) {
    static const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats z = (Floats)((Words)x & 0x7fffffff) * (float)M_SQRT1_2;
    Floats t = 1 / (1 + 0.3275911f * z);
    Floats sum = {0};
    UNROLL
    for (size_t i = 0; i < COUNT_OF(terms); i++)
        sum = (sum + terms[i]) * t;
    Floats tail = 0.5f * sum * floats_exp(-z * z);
    return floats_select(x < 0, tail, 1 - tail);
}

/* Returns limit * tanh(value / limit). Adding 0 * value gives NaN where the value is not finite. */
INLINE Floats softly_capped(Floats value, float limit) {
    return floats_fma(value, (Floats){0}, limit - 2 * limit / (1 + floats_exp(value * (2 / limit))));
}

INLINE Floats gate_function(Activation activation, Floats g) {
    switch (activation.function) {
    case ACTIVATION_GELU_TANH:
        return g / (1 + floats_exp(-2 * sqrtf(2 / (float)M_PI) * (g + 0.044715f * g * g * g)));
    case ACTIVATION_GELU: return g * normal_below(g);
    case ACTIVATION_QUICK_GELU: return g / (1 + floats_exp(-QUICK_GELU_SLOPE * g));
    case ACTIVATION_SIGMOID: return 1 / (1 + floats_exp(-g));
    case ACTIVATION_SITU: return softly_capped(g, activation.gate_cap) / (1 + floats_exp(-g));
    case ACTIVATION_RELU: return floats_select(g < 0, (Floats){0}, g);
    default: return g / (1 + floats_exp(-g));
    }
}

static void activate(float *out, const float *in, const float *gate, size_t count, Activation activation) {
    Floats limit = floats_splat(activation.limit != 0 ? activation.limit : INFINITY);
    for (size_t at = 0; at < count; at += LANES) {
        size_t left = count - at;
        Floats x = floats_max(-limit, floats_min(limit, floats_load_some(in + at, left)));
        Floats g = floats_min(limit, floats_load_some(gate + at, left));
        if (activation.value_cap != 0)
            x = softly_capped(x, activation.value_cap);
        floats_store_some(out + at, (x + activation.offset) * gate_function(activation, g), left);
    }
}

static void soft_cap(float *x, float limit, size_t count) {
    for (size_t at = 0; at < count; at += LANES)
        floats_store_some(x + at, softly_capped(floats_load_some(x + at, count - at), limit), count - at);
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
        Floats normed = floats_load_some(in + at, left) * factor;
        floats_store_some(out + at, weight ? normed * floats_load_some(weight + at, left) : normed, left);
    }
}

static void rotate_halves(float *x, const float *angles, size_t pairs) {
    for (size_t at = 0; at < pairs; at += LANES) {
        size_t left = pairs - at;
        Floats a = floats_load_some(x + at, left);
        Floats b = floats_load_some(x + pairs + at, left);
        Floats cosine = floats_load_some(angles + at, left);
        Floats sine = floats_load_some(angles + pairs + at, left);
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
    kernels->activate = activate;
    kernels->soft_cap = soft_cap;
    kernels->rms_norm = rms_norm;
    kernels->rotate_halves = rotate_halves;
    kernels->scale = scale;
    kernels->add = add;
}
