/* The operations of layers that carry a state of fixed size from token to token.
 *
 * Each reads the state as it was `before` its first token and writes it, elsewhere, as it is `after` the
 * last, so that a chunk which fails later has changed nothing. States are plain rows of float32. How a
 * sequence is cut into calls does not change a result on the CPU. */
#ifndef KERNELS_RECURRENT_H
#define KERNELS_RECURRENT_H

#include "kernels/device.h"

enum { MAX_TAPS = 16, MAX_DELTA_HEADS = 256, MAX_DELTA_HEAD_SIZE = 256 };

/* out[t][c] = bias[c] + the sum over j of weights[j][c] * in[t - (taps - 1 - j) * dilation][c] */
typedef struct {
    Buffer weights; /* taps x channels */
    Buffer bias;    /* one row; without memory, zeros */
    uint32_t dilation;
    bool silu; /* whether SiLU is applied to the sum */
    /* The latest (taps - 1) * dilation rows of input, oldest first. Without memory, `before` is zeros. */
    Buffer before, after;
} Convolution;

/* The gated delta rule. Each value head has a state S of key_size x value_size. For each token, with q and k
 * scaled to unit length (1e-6 is added to the sum of squares):
 *
 *     row i of S *= exp(rate * softplus(decay[i] + decay_bias[i]))
 *     S += sigmoid(strength) * k (v - k'S)'
 *     out = q'S / sqrt(key_size)
 *
 * With a lower bound, the first line's exponent is lower_bound * sigmoid(-rate * (decay[i] + decay_bias[i])).
 *
 * Mamba-2's state-space scan is a simpler rule of the same shape. Its B, C and x are the keys, queries and
 * values, its groups are the key heads, and nothing is scaled to unit length:
 *
 *     step = softplus(decay + decay_bias)
 *     S = exp(rate * step) * S + step * k v'
 *     out = q'S + skip * v
 */
typedef struct {
    uint32_t key_heads, value_heads; /* the second is a multiple of the first */
    uint32_t key_size, value_size;
    /* If set, value head h uses key head h % key_heads. Otherwise consecutive value heads share a key
     * head. */
    bool tiled;
    /* If set, the rule is Mamba-2's. It has one decay for each head, `skips`, no `strengths` and no lower
     * bound. */
    bool state_space;
    Buffer queries, keys; /* tokens x (key_heads * key_size) */
    Buffer values;        /* tokens x (value_heads * value_size) */
    Buffer strengths;     /* tokens x value_heads */
    /* tokens x value_heads, one for all of a state's rows; or tokens x (value_heads * key_size) */
    Buffer decays;
    Buffer decay_bias; /* one row like those of `decays` */
    Buffer rates;      /* one row of value_heads, not positive */
    Buffer skips;      /* one row of value_heads */
    float lower_bound; /* negative, or 0 for none */
    /* Host arrays with each value head's state. Without `before`, the states start as zeros. */
    DeviceMemory *const *before, *const *after;
} DeltaRule;

typedef enum {
    NORM_GATE_SIGMOID,
    NORM_GATE_SILU,
    NORM_GATE_SILU_FIRST, /* the gate comes before the norm, as in Mamba-2 */
} NormGate;

struct RecurrentOps {
    /* `out` does not overlap `in`. */
    void (*convolve)(Device *device, Buffer out, Buffer in, const Convolution *convolution);
    /* out: tokens x (value_heads * value_size), overlapping no input */
    void (*delta_rule)(Device *device, Buffer out, const DeltaRule *rule);
    /* Applies rms_norm in place, and then multiplies each value by the activation of the matching value of
     * `gates`. `weight` has one row, or one for each run that is normalised. */
    void (*gated_norm)(Device *device, Buffer x, Buffer weight, float epsilon, Buffer gates, NormGate gate);
    /* Cuts the rows of `a` and `b` into out.columns runs of n values. With d the dot product of two runs
     * over sqrt(n), out = sign(d) * sqrt(max(|d|, 1e-6)). */
    void (*agreement)(Device *device, Buffer out, Buffer a, Buffer b);
};

#endif
