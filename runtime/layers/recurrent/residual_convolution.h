/* A short convolution with no activation, which is added to its input. The sum is divided by the square root
 * of its number of terms. In a dynamic one, each token also brings taps of its own for each head. */
#ifndef RUNTIME_LAYERS_RECURRENT_RESIDUAL_CONVOLUTION_H
#define RUNTIME_LAYERS_RECURRENT_RESIDUAL_CONVOLUTION_H

#include "runtime/layers/recurrent/convolution.h"

typedef struct {
    const char *taps;
    /* Only for a dynamic one: its fixed taps as a checkpoint has them, with a row for each tap and the newest
     * first. */
    const char *reversed_taps;
} ResidualConvolutionNames;

/* `convolution` lies in memory from builder_allocate. `heads` is 0 unless it is dynamic. */
void residual_convolution_init(ShortConvolution *convolution, NetworkBuilder *builder,
                               ResidualConvolutionNames names, uint32_t channels, uint32_t taps,
                               uint32_t heads);
/* token_taps: tokens x (heads * taps), the newest first. convolution_measure takes the scratch for this. */
void residual_convolution_apply(const ShortConvolution *convolution, Pass *pass, Buffer in, Buffer token_taps,
                                Buffer out);

/* A layer whose output is that of `inner`, `width` values wide, after such a convolution. */
const Layer *convolved_layer_create(NetworkBuilder *builder, const Layer *inner, const char *names,
                                    uint32_t width, uint32_t taps);

#endif
