/* A short causal convolution of each channel by itself, followed by SiLU as a rule. Its state is its latest
 * inputs. */
#ifndef RUNTIME_LAYERS_RECURRENT_CONVOLUTION_H
#define RUNTIME_LAYERS_RECURRENT_CONVOLUTION_H

#include "runtime/layers/recurrent/recurrent_state.h"

typedef struct {
    RecurrentState history;
    Buffer weights, bias;
    uint32_t dilation;
    bool silu; /* convolution_init sets this, and the caller may clear it */
} ShortConvolution;

/* `convolution` lies in memory from builder_allocate. If `names` is NULL, the caller keeps `weights` resident
 * itself, with a row for each tap. */
void convolution_init(ShortConvolution *convolution, NetworkBuilder *builder, const char *names,
                      uint32_t channels, uint32_t taps, uint32_t dilation);
/* Convolves all of the pass's sequences. `out` must not overlap `in`. */
void convolution_apply(const ShortConvolution *convolution, Pass *pass, Buffer in, Buffer out);
void convolution_measure(Scratch *scratch, Buffer in);

#endif
