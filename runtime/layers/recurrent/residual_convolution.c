#include "runtime/layers/recurrent/residual_convolution.h"

#include <math.h>

#include "kernels/mixing.h"

static void reverse_taps(const void *context, const Matrix *stored, void *to) {
    (void)context;
    for (size_t tap = 0; tap < stored->rows; tap++)
        matrix_decode_row(stored, stored->rows - 1 - tap, (float *)to + tap * stored->columns);
}

void residual_convolution_init(ShortConvolution *convolution, NetworkBuilder *builder,
                               ResidualConvolutionNames names, uint32_t channels, uint32_t taps,
                               uint32_t heads) {
    bool reversed = heads > 0 && !builder_reads_gguf(builder);
    convolution_init(convolution, builder, reversed ? NULL : names.taps, channels, taps, 1);
    convolution->silu = false;
    if (reversed)
        weights_keep(builder,
                     (Resident){.stored = weights_stored(builder, names.reversed_taps, taps, channels),
                                .vector = &convolution->weights,
                                .derive = reverse_taps});
    uint32_t runs = max_u64(heads, 1);
    NETWORK_NEEDS(builder->network, builder->layer, mixing);
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_CLIP_AND_BYPASS,
                                              .rows = {.runs = runs, .size = channels / runs}});
}

void residual_convolution_apply(const ShortConvolution *convolution, Pass *pass, Buffer in, Buffer token_taps,
                                Buffer out) {
    convolution_apply(convolution, pass, in, out);
    uint32_t taps = convolution->weights.rows;
    uint32_t terms = token_taps.columns > 0 ? 1 + 2 * taps : 1 + taps;
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        /* The convolution has written the other copy of its state, so the history is still as it was. */
        RecurrentPages history = recurrent_state_advance(&convolution->history, sequence);
        ConvolutionBypass bypass = {.scale = 1 / sqrtf((float)terms),
                                    .token_taps = sequence_rows(sequence, token_taps),
                                    .before = recurrent_state_buffer(&convolution->history, history.before)};
        pass->device->ops->mixing->bypass_convolution(pass->device, sequence_rows(sequence, out),
                                                      sequence_rows(sequence, in), &bypass);
    }
}

typedef struct {
    Layer layer;
    const Layer *inner;
    ShortConvolution convolution;
} ConvolvedLayer;

static Buffer take_inner_output(const ConvolvedLayer *convolved, Scratch *scratch, Buffer in) {
    return scratch_buffer(scratch, in.rows, convolved->convolution.weights.columns);
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    const ConvolvedLayer *convolved = (const ConvolvedLayer *)layer;
    convolution_measure(scratch, take_inner_output(convolved, scratch, in));
    layer_measure(convolved->inner, scratch, in);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const ConvolvedLayer *convolved = (const ConvolvedLayer *)layer;
    Buffer inner_output = take_inner_output(convolved, &pass->scratch, in);
    TRY(layer_run(convolved->inner, pass, in, inner_output));
    residual_convolution_apply(&convolved->convolution, pass, inner_output, (Buffer){0}, out);
    pass_add_time(pass, WORK_ATTENTION);
    return STATUS_OK;
}

const Layer *convolved_layer_create(NetworkBuilder *builder, const Layer *inner, const char *names,
                                    uint32_t width, uint32_t taps) {
    ConvolvedLayer *convolved = builder_allocate(builder, sizeof *convolved);
    if (!convolved)
        return NULL;
    *convolved = (ConvolvedLayer){.layer = {.forward = forward, .measure = measure}, .inner = inner};
    residual_convolution_init(&convolved->convolution, builder, (ResidualConvolutionNames){.taps = names},
                              width, taps, 0);
    return &convolved->layer;
}
