#include "runtime/layers/recurrent/convolution.h"

#include "kernels/recurrent.h"
#include "runtime/forward/rollback.h"

/* Files have a row for each channel; kernels want one for each tap. */
static void transpose_taps(const void *context, const Matrix *stored, void *to) {
    (void)context;
    for (size_t channel = 0; channel < stored->rows; channel++) {
        float taps[MAX_TAPS];
        matrix_decode_row(stored, channel, taps);
        for (size_t tap = 0; tap < stored->columns; tap++)
            ((float *)to)[tap * stored->rows + channel] = taps[tap];
    }
}

void convolution_init(ShortConvolution *convolution, NetworkBuilder *builder, const char *names,
                      uint32_t channels, uint32_t taps, uint32_t dilation) {
    if (taps < 2 || taps > MAX_TAPS)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "a convolution over %u tokens is not supported, only 2 to %d", taps, MAX_TAPS);
    NETWORK_NEEDS(builder->network, builder->layer, recurrent);
    convolution->dilation = dilation;
    convolution->silu = true;
    convolution->weights = (Buffer){.rows = taps, .columns = channels, .stride = channels};
    if (names) {
        weights_keep(builder, (Resident){.stored = weights_stored(builder, names, channels, taps),
                                         .vector = &convolution->weights,
                                         .derive = transpose_taps});
        weights_bias(builder, names, channels, &convolution->bias);
    }
    ConvolutionCase shape = {
        .channels = channels, .taps = taps, .dilation = dilation, .biased = convolution->bias.columns > 0};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_CONVOLUTION, .convolution = shape});
    recurrent_state_init(&convolution->history, builder, 1, (taps - 1) * dilation, channels);
}

static void convolve_sequence(const ShortConvolution *convolution, Pass *pass, const Sequence *sequence,
                              Buffer in, Buffer out) {
    RecurrentPages history = recurrent_state_advance(&convolution->history, sequence);
    Convolution args = {.weights = convolution->weights,
                        .bias = convolution->bias,
                        .dilation = convolution->dilation,
                        .silu = convolution->silu,
                        .before = recurrent_state_buffer(&convolution->history, history.before),
                        .after = recurrent_state_buffer(&convolution->history, history.after)};
    pass->device->ops->recurrent->convolve(pass->device, sequence_rows(sequence, out),
                                           sequence_rows(sequence, in), &args);
}

static void replay(const void *owner, Pass *pass, const Sequence *sequence, const Buffer *inputs) {
    Buffer unused_out = scratch_buffer(&pass->scratch, inputs[0].rows, inputs[0].columns);
    convolve_sequence(owner, pass, sequence, inputs[0], unused_out);
}

void convolution_measure(Scratch *scratch, Buffer in) {
    rollback_measure(scratch, &in, 1);
}

void convolution_apply(const ShortConvolution *convolution, Pass *pass, Buffer in, Buffer out) {
    rollback_record(pass, replay, convolution, &in, 1);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++)
        convolve_sequence(convolution, pass, &pass->request.sequences[s], in, out);
}
