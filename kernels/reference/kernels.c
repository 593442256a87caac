/* The plain C kernels for attention and rows, and the table of the reference level. */
#include <math.h>

#include "kernels/reference/products.h"
#include "kernels/types/blocks.h"

static float page_float(int bits, const void *data, size_t index) {
    return bits == 32 ? ((const float *)data)[index] : float_from_half(((const uint16_t *)data)[index]);
}

/* Decodes value i of a row whose words of codes, and whose scales, lie `step` apart. */
static float page_quantised(int bits, const uint32_t *words, const uint16_t *scales, size_t step, size_t i) {
    size_t word = i * bits / 32;
    size_t shift = i * bits % 32;
    uint32_t code = words[word * step] >> shift;
    if (shift + bits > 32)
        code |= words[(word + 1) * step] << (32 - shift);
    if (bits == 8)
        return float_from_half(scales[i / KV_RUN * step]) * (float)(int8_t)code;
    return float_from_half(*scales) * kv_levels(bits)[code % (1u << bits)];
}

static float page_key(const AttentionStep *step, size_t token, size_t i) {
    int bits = kv_key_bits(step->type);
    if (!kv_is_quantised(step->type))
        return page_float(bits, step->keys, i * KV_PAGE_TOKENS + token);
    const uint16_t *scales = (const uint16_t *)step->keys + kv_scales_offset(bits, step->key_size) / 2;
    float key = page_quantised(bits, (const uint32_t *)step->keys + token, scales + token, KV_PAGE_TOKENS, i);
    return step->centre ? key + float_from_half(step->centre[i]) : key;
}

static float page_value(const AttentionStep *step, size_t token, size_t i) {
    if (!step->values)
        return i < step->key_size ? page_key(step, token, i) : 0;
    int bits = kv_value_bits(step->type);
    size_t size = step->value_size;
    if (!kv_is_quantised(step->type))
        return page_float(bits, step->values, token * size + i);
    const uint16_t *scales = (const uint16_t *)step->values + kv_scales_offset(bits, size) / 2;
    return page_quantised(bits, (const uint32_t *)step->values + token * kv_code_bytes(bits, size) / 4,
                          scales + token * kv_scale_count(bits, size), 1, i);
}

static void scale(float *out, const float *in, float factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        out[i] = factor * in[i];
}

static void add(float *x, const float *addend, float factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] += factor * addend[i];
}

static float score_key(const AttentionStep *step, size_t row, size_t token) {
    float sum = 0;
    for (size_t i = 0; i < step->key_size; i++)
        sum += step->queries[row * step->key_size + i] * page_key(step, token, i);
    return sum;
}

static void attend_row(const AttentionStep *step, size_t row) {
    float *scores = step->scores[row];
    float *out = step->out + row * step->value_size;
    float maximum = step->maxima[row];
    for (size_t t = step->first[row]; t < step->end[row]; t++) {
        scores[t] = score_key(step, row, t) + (step->biased ? scores[t] : 0);
        maximum = scores[t] > maximum ? scores[t] : maximum;
    }
    float decay = expf(step->maxima[row] - maximum);
    step->maxima[row] = maximum;
    step->sums[row] *= decay;
    scale(out, out, decay, step->value_size);
    for (size_t t = step->first[row]; t < step->end[row]; t++) {
        float weight = expf(scores[t] - maximum);
        /* A score of minus infinity comes from damaged input, and must not pass for a weight of zero.
         * Multiplying it by 0 makes the sum NaN. */
        step->sums[row] += weight + 0 * scores[t];
        for (size_t i = 0; i < step->value_size; i++)
            out[i] += weight * page_value(step, t, i);
    }
}

static void attend(const AttentionStep *step) {
    for (size_t row = 0; row < step->rows; row++)
        attend_row(step, row);
}

static void score(const AttentionStep *step) {
    for (size_t row = 0; row < step->rows; row++)
        for (size_t token = 0; token < KV_PAGE_TOKENS; token++)
            step->scores[row][token] = score_key(step, row, token);
}

static void transpose_keys(void *page, const void *const *rows, size_t count, size_t size, KvType type) {
    size_t bytes = kv_code_bytes(kv_key_bits(type), 1);
    for (size_t token = 0; token < count; token++)
        for (size_t i = 0; i < size; i++)
            memcpy((char *)page + (i * KV_PAGE_TOKENS + token) * bytes, (const char *)rows[token] + i * bytes,
                   bytes);
}

static void fit_levels(float fits[KV_WIDTHS], const float widths[KV_WIDTHS], const float *values, int bits,
                       size_t size) {
    const float *levels = kv_levels(bits);
    for (int w = 0; w < KV_WIDTHS; w++) {
        float agreement = 0;
        float squares = 0;
        for (size_t i = 0; i < size; i++) {
            int code = (1 << bits) / 2;
            while (code + 1 < 1 << bits && fabsf(values[i]) > widths[w] * kv_boundary(levels, code + 1))
                code++;
            agreement += fabsf(values[i]) * levels[code];
            squares += levels[code] * levels[code];
        }
        fits[w] = agreement * agreement / squares;
    }
}

static void to_halves(uint16_t *out, const float *in, size_t count) {
    for (size_t i = 0; i < count; i++)
        out[i] = half_from_float(in[i]);
}

static float gate_function(Activation activation, float g) {
    switch (activation.function) {
    case ACTIVATION_GELU_TANH: /* (1 + tanh(x)) / 2 is sigmoid(2 x), which does not cancel */
        return g / (1 + expf(-2 * sqrtf(2 / (float)M_PI) * (g + 0.044715f * g * g * g)));
    case ACTIVATION_GELU: return g * erfcf(-g * (float)M_SQRT1_2) / 2;
    case ACTIVATION_QUICK_GELU: return g / (1 + expf(-QUICK_GELU_SLOPE * g));
    case ACTIVATION_SIGMOID: return 1 / (1 + expf(-g));
    case ACTIVATION_SITU:
        return (activation.gate_cap * tanhf(g / activation.gate_cap) + 0 * g) / (1 + expf(-g));
    case ACTIVATION_RELU: return g < 0 ? 0 : g;
    default: return g / (1 + expf(-g));
    }
}

static void activate(float *out, const float *in, const float *gate, size_t count, Activation activation) {
    float limit = activation.limit != 0 ? activation.limit : INFINITY;
    for (size_t i = 0; i < count; i++) {
        float x = in[i];
        if (x > limit)
            x = limit;
        else if (x < -limit)
            x = -limit;
        float g = gate[i] > limit ? limit : gate[i];
        if (activation.value_cap != 0)
            x = activation.value_cap * tanhf(x / activation.value_cap) + 0 * x;
        out[i] = (x + activation.offset) * gate_function(activation, g);
    }
}

static void soft_cap(float *x, float limit, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] = isfinite(x[i]) ? limit * tanhf(x[i] / limit) : NAN;
}

static void rms_norm(float *out, const float *in, const float *weight, size_t count, float epsilon) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += in[i] * in[i];
    float factor = 1 / sqrtf((float)squares / (float)count + epsilon);
    for (size_t i = 0; i < count; i++)
        out[i] = in[i] * factor * (weight ? weight[i] : 1);
}

static void rotate_halves(float *x, const float *angles, size_t pairs) {
    for (size_t i = 0; i < pairs; i++) {
        float a = x[i];
        float b = x[pairs + i];
        float cosine = angles[i];
        float sine = angles[pairs + i];
        x[i] = a * cosine - b * sine;
        x[pairs + i] = a * sine + b * cosine;
    }
}

void kernels_fill_reference(Kernels *kernels) {
    *kernels = (Kernels){
        .encode = reference_encode,
        .attend = attend,
        .score = score,
        .transpose_keys = transpose_keys,
        .hadamard = kv_rotate,
        .fit_levels = fit_levels,
        .to_halves = to_halves,
        .activate = activate,
        .soft_cap = soft_cap,
        .rms_norm = rms_norm,
        .rotate_halves = rotate_halves,
        .scale = scale,
        .add = add,
    };
    recurrent_fill_reference(&kernels->recurrent);
    for (WeightType type = 0; type < TYPE_COUNT; type++)
        kernels->products[type] =
            (ProductKernels){.stream = reference_product, .gemm = reference_product, .gemm_tokens = 1};
}
