/* The plain C kernels for attention and rows, and the table of the reference level. */
#include <math.h>

#include "kernels/blocks.h"
#include "kernels/reference/products.h"

static float kv_value(KvType type, const void *data, size_t index) {
    return type == KV_F32 ? ((const float *)data)[index] : float_from_half(((const uint16_t *)data)[index]);
}

static void scale(float *out, const float *in, float factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        out[i] = factor * in[i];
}

static void add(float *x, const float *addend, float factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] += factor * addend[i];
}

static void attend_row(const AttentionStep *step, size_t row) {
    const float *query = step->queries + row * step->key_size;
    float *scores = step->scores[row], *out = step->out + row * step->value_size;
    float maximum = step->maxima[row];
    for (size_t t = step->first[row]; t < step->end[row]; t++) {
        scores[t] = 0;
        for (size_t i = 0; i < step->key_size; i++)
            scores[t] += query[i] * kv_value(step->type, step->keys, i * KV_PAGE_TOKENS + t);
        maximum = scores[t] > maximum ? scores[t] : maximum;
    }
    float decay = expf(step->maxima[row] - maximum);
    step->maxima[row] = maximum;
    step->sums[row] *= decay;
    scale(out, out, decay, step->value_size);
    for (size_t t = step->first[row]; t < step->end[row]; t++) {
        float weight = expf(scores[t] - maximum);
        /* A score of minus infinity comes from damage, and must not pass for a weight of zero. */
        step->sums[row] += weight + 0 * scores[t];
        for (size_t i = 0; i < step->value_size; i++)
            out[i] += weight * kv_value(step->type, step->values, t * step->value_size + i);
    }
}

static void attend(const AttentionStep *step) {
    for (size_t row = 0; row < step->rows; row++)
        attend_row(step, row);
}

static void to_halves(uint16_t *out, const float *in, size_t count) {
    for (size_t i = 0; i < count; i++)
        out[i] = half_from_float(in[i]);
}

static void swiglu(float *out, const float *in, const float *gate, size_t count) {
    for (size_t i = 0; i < count; i++)
        out[i] = in[i] * (gate[i] / (1 + expf(-gate[i])));
}

static void rms_norm(float *out, const float *in, const float *weight, size_t count, float epsilon) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += in[i] * in[i];
    float factor = 1 / sqrtf((float)squares / (float)count + epsilon);
    for (size_t i = 0; i < count; i++)
        out[i] = in[i] * factor * weight[i];
}

static void rotate_halves(float *x, const float *angles, size_t pairs) {
    for (size_t i = 0; i < pairs; i++) {
        float a = x[i], b = x[pairs + i], cosine = angles[i], sine = angles[pairs + i];
        x[i] = a * cosine - b * sine;
        x[pairs + i] = a * sine + b * cosine;
    }
}

void kernels_fill_reference(Kernels *kernels) {
    *kernels = (Kernels){
        .encode = reference_encode,
        .attend = attend,
        .to_halves = to_halves,
        .swiglu = swiglu,
        .rms_norm = rms_norm,
        .rotate_halves = rotate_halves,
        .scale = scale,
        .add = add,
    };
    for (WeightType type = 0; type < TYPE_COUNT; type++)
        kernels->products[type] = (ProductKernels){reference_product, reference_product, 1};
}
