/* The operations of models that attend to their earlier residuals, and those that Inkling's attention and
 * loops add. They follow the rules of device.h. */
#ifndef KERNELS_MIXING_H
#define KERNELS_MIXING_H

#include "kernels/device.h"

enum { MAX_RESIDUAL_BLOCKS = 128 };

/* A block's key is the block after an RMS norm, and its score is scale * (key . query). */
typedef struct {
    Buffer query;      /* one row */
    Buffer key_weight; /* optional; of the keys' norm */
    float epsilon, scale;
    bool normalises_values; /* a block's value is the block after a norm with no weight, and not as it is */
} BlockQuery;

#define HEAD_CLIP_EPSILON 1e-6f

/* What becomes of each head of `size` values, in this order:
 *
 *     x *= its part of `weight`
 *     x *= min(1, limit / (|x| + HEAD_CLIP_EPSILON))
 *     x *= 1 + growth * log(max(1, (its token's position + 1) / growth_start))
 */
typedef struct {
    uint32_t size;
    Buffer weight; /* optional; one row for all the heads */
    float limit, growth;
    uint32_t growth_start; /* at least 1 */
    uint32_t position;     /* of the first row */
} HeadClip;

/* out[t] = scale * (out[t] + in[t] + the sum over lag of token_taps[t][head][lag] * in[t - lag]) */
typedef struct {
    float scale;
    Buffer token_taps; /* tokens x (heads * (before.rows + 1)); no columns if there are none */
    Buffer before;     /* the inputs before the first row, oldest first; zeros if it has no memory */
} ConvolutionBypass;

struct MixingOps {
    /* Sets every value to 0. */
    void (*clear)(Device *device, Buffer x);
    /* A row of `blocks` is 1 to MAX_RESIDUAL_BLOCKS blocks of out.columns values. out = the sum of their
     * values, weighted by the softmax of their scores. `out` does not overlap `blocks`. */
    void (*attend_blocks)(Device *device, Buffer out, Buffer blocks, const BlockQuery *query);
    /* x += gain * message - loss * x. A row of `factors` has a gain for each value, and then a loss for each.
     */
    void (*add_message)(Device *device, Buffer x, Buffer message, Buffer factors);
    void (*clip_heads)(Device *device, Buffer x, const HeadClip *clip);
    /* `out` holds a convolution of `in`, and does not overlap it. */
    void (*bypass_convolution)(Device *device, Buffer out, Buffer in, const ConvolutionBypass *bypass);
};

#endif
