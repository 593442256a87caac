/* The plain C kernels of recurrent layers. */
#include <math.h>

#include "kernels/cpu/recurrent_table.h"

static void convolve(float *out, const Taps *taps, size_t channels, bool silu) {
    for (size_t c = 0; c < channels; c++) {
        float sum = taps->bias ? taps->bias[c] : 0;
        for (uint32_t j = 0; j < taps->count; j++)
            sum += taps->weights[j][c] * taps->inputs[j][c];
        out[c] = silu ? sum / (1 + expf(-sum)) : sum;
    }
}

static float dot(const float *a, const float *b, size_t count) {
    float sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Above 20 the result equals x to a float's precision, and expf would soon overflow. */
static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static float share_kept(const DeltaHead *head, float decay) {
    if (head->lower_bound < 0)
        return expf(head->lower_bound / (1 + expf(head->rate * decay)));
    return expf(head->rate * softplus(decay));
}

static void delta_token(const DeltaHead *head, size_t token, const float *before) {
    size_t key_size = head->keys.columns;
    size_t value_size = head->values.columns;
    size_t stride = head->state_stride;
    const float *query = delta_row(head->queries, token);
    const float *key = delta_row(head->keys, token);
    float query_scale = 1 / sqrtf((dot(query, query, key_size) + UNIT_LENGTH_EPSILON) * (float)key_size);
    float key_scale = 1 / sqrtf(dot(key, key, key_size) + UNIT_LENGTH_EPSILON);
    float strength = 1 / (1 + expf(-*delta_row(head->strengths, token)));
    float *state = head->after;
    float *out = delta_row(head->out, token);

    for (size_t i = 0; i < key_size; i++) {
        size_t own = head->decays.columns == 1 ? 0 : i;
        float kept = share_kept(head, delta_row(head->decays, token)[own] + head->decay_bias[own]);
        for (size_t j = 0; j < value_size; j++)
            state[i * stride + j] = before ? kept * before[i * stride + j] : 0;
    }
    for (size_t j = 0; j < value_size; j++) {
        float recalled = 0;
        for (size_t i = 0; i < key_size; i++)
            recalled += key_scale * key[i] * state[i * stride + j];
        float change = strength * (delta_row(head->values, token)[j] - recalled);
        out[j] = 0;
        for (size_t i = 0; i < key_size; i++) {
            state[i * stride + j] += key_scale * key[i] * change;
            out[j] += query_scale * query[i] * state[i * stride + j];
        }
    }
}

static void delta_rule(const DeltaHead *head) {
    for (size_t token = 0; token < head->out.rows; token++)
        delta_token(head, token, token == 0 ? head->before : head->after);
}

static void state_space(const DeltaHead *head) {
    for (size_t token = 0; token < head->out.rows; token++) {
        const float *before = token == 0 ? head->before : head->after;
        float step = softplus(*delta_row(head->decays, token) + *head->decay_bias);
        float kept = expf(head->rate * step);
        for (size_t j = 0; j < head->values.columns; j++) {
            float value = delta_row(head->values, token)[j];
            float out = head->skip * value;
            for (size_t i = 0; i < head->keys.columns; i++) {
                size_t at = i * head->state_stride + j;
                head->after[at] =
                    (before ? kept * before[at] : 0) + step * delta_row(head->keys, token)[i] * value;
                out += delta_row(head->queries, token)[i] * head->after[at];
            }
            delta_row(head->out, token)[j] = out;
        }
    }
}

void recurrent_fill_reference(RecurrentKernels *kernels) {
    *kernels = (RecurrentKernels){
        .convolve = convolve, .delta_rule = delta_rule, .state_space = state_space, .dot = dot};
}
