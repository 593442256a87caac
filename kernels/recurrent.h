/* The operations of layers that carry a state of fixed size from token to token.
 *
 * Each reads the state as it was `before` its first token and writes it, elsewhere, as it is `after` the
 * last, so that a chunk which fails later has changed nothing. States are plain rows of float32. How a
 * sequence is cut into calls does not change a result on the CPU. */
#ifndef KERNELS_RECURRENT_H
#define KERNELS_RECURRENT_H

#include "kernels/device.h"

enum { MAX_TAPS = 16, MAX_DELTA_HEADS = 128, MAX_DELTA_HEAD_SIZE = 256 };

/* out[t][c] = the sum over j of weights[j][c] * in[t - (taps - 1 - j) * dilation][c] */
typedef struct {
    Buffer weights; /* taps x channels */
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
 */
typedef struct {
    uint32_t key_heads, value_heads; /* the second is a multiple of the first */
    uint32_t key_size, value_size;
    /* If set, value head h uses key head h % key_heads. Otherwise consecutive value heads share a key
     * head. */
    bool tiled;
    Buffer queries, keys; /* tokens x (key_heads * key_size) */
    Buffer values;        /* tokens x (value_heads * value_size) */
    Buffer strengths;     /* tokens x value_heads */
    /* tokens x value_heads, one for all of a state's rows; or tokens x (value_heads * key_size) */
    Buffer decays;
    Buffer decay_bias; /* one row like those of `decays` */
    Buffer rates;      /* one row of value_heads, not positive */
    float lower_bound; /* negative, or 0 for none */
    /* Host arrays with each value head's state. Without `before`, the states start as zeros. */
    DeviceMemory *const *before, *const *after;
} DeltaRule;

typedef enum { NORM_GATE_SIGMOID, NORM_GATE_SILU } NormGate;

struct RecurrentOps {
    /* `out` does not overlap `in`. */
    void (*convolve)(Device *device, Buffer out, Buffer in, const Convolution *convolution);
    /* out: tokens x (value_heads * value_size), overlapping no input */
    void (*delta_rule)(Device *device, Buffer out, const DeltaRule *rule);
    /* Applies rms_norm in place, and then multiplies each value by the activation of the matching value of
     * `gates`. */
    void (*gated_norm)(Device *device, Buffer x, Buffer weight, float epsilon, Buffer gates, NormGate gate);
    /* Cuts the rows of `a` and `b` into out.columns runs of n values. With d the dot product of two runs
     * over sqrt(n), out = sign(d) * sqrt(max(|d|, 1e-6)). */
    void (*agreement)(Device *device, Buffer out, Buffer a, Buffer b);
};

#endif
