#include "runtime/layers/recurrent/convolution.h"

#include "kernels/recurrent.h"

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
    builder_use_kernel(
        builder, (KernelCheck){CHECK_CONVOLUTION,
                               .convolution = {.channels = channels, .taps = taps, .dilation = dilation}});
    convolution->dilation = dilation;
    convolution->weights = (Buffer){.rows = taps, .columns = channels, .stride = channels};
    weights_keep(builder, (Resident){.stored = weights_stored(builder, names, channels, taps),
                                     .vector = &convolution->weights,
                                     .derive = transpose_taps});
    recurrent_state_init(&convolution->history, builder, 1, (taps - 1) * dilation, channels);
}

void convolution_apply(const ShortConvolution *convolution, Pass *pass, Buffer in, Buffer out) {
    for (const Sequence *sequence = pass->sequences; sequence < pass->sequences + pass->sequence_count;
         sequence++) {
        RecurrentPages history = recurrent_state_advance(&convolution->history, sequence);
        pass->device->ops->recurrent->convolve(
            pass->device, buffer_rows(out, sequence->first_row, sequence->rows),
            buffer_rows(in, sequence->first_row, sequence->rows),
            &(Convolution){convolution->weights, convolution->dilation, .silu = true,
                           .before = recurrent_state_buffer(&convolution->history, history.before),
                           .after = recurrent_state_buffer(&convolution->history, history.after)});
    }
}
