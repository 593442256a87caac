/* The operations that mix a token's vectors: with earlier residuals, with a message, or with the tokens just
 * before it. Each shares out rows among the threads. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/state.h"
#include "kernels/mixing.h"

typedef struct {
    const Kernels *kernels;
    Buffer out, in;
    union {
        const BlockQuery *query;
        const HeadClip *clip;
        const ConvolutionBypass *bypass;
        const Buffer *factors;
    };
} MixingJob;

static void run_rows(Device *device, void (*run)(const void *job, size_t row), MixingJob job) {
    job.kernels = &cpu_of(device)->kernels;
    cpu_run_rows(cpu_of(device), run, &job, job.out.rows, max_u64(job.out.columns, job.in.columns));
}

static void clear_row(const void *context, size_t row) {
    const MixingJob *job = context;
    memset(buffer_row(job->out, row), 0, job->out.columns * sizeof(float));
}

static void clear(Device *device, Buffer x) {
    run_rows(device, clear_row, (MixingJob){.out = x});
}

static void attend_blocks_row(const void *context, size_t row) {
    const MixingJob *job = context;
    const BlockQuery *query = job->query;
    size_t width = job->out.columns;
    size_t count = job->in.columns / width;
    const float *blocks = buffer_row(job->in, row);
    float *out = buffer_row(job->out, row);

    /* Until the scores are known, `out` is free to hold the query times the keys' weight. */
    const float *direction = buffer_row(query->query, 0);
    if (query->key_weight.memory) {
        const float *weight = buffer_row(query->key_weight, 0);
        for (size_t i = 0; i < width; i++)
            out[i] = direction[i] * weight[i];
        direction = out;
    }
    float inverse_rms[MAX_RESIDUAL_BLOCKS];
    float scores[MAX_RESIDUAL_BLOCKS];
    float highest = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        const float *block = blocks + i * width;
        float squares = job->kernels->recurrent.dot(block, block, width);
        inverse_rms[i] = 1 / sqrtf(squares / (float)width + query->epsilon);
        scores[i] = query->scale * inverse_rms[i] * job->kernels->recurrent.dot(block, direction, width);
        highest = fmaxf(highest, scores[i]);
    }
    float total = 0;
    for (size_t i = 0; i < count; i++) {
        scores[i] = expf(scores[i] - highest);
        total += scores[i];
    }
    memset(out, 0, width * sizeof *out);
    for (size_t i = 0; i < count; i++) {
        float factor = query->normalises_values ? inverse_rms[i] : 1;
        job->kernels->add(out, blocks + i * width, factor * scores[i] / total, width);
    }
}

static void attend_blocks(Device *device, Buffer out, Buffer blocks, const BlockQuery *query) {
    run_rows(device, attend_blocks_row, (MixingJob){.out = out, .in = blocks, .query = query});
}

static void add_message_row(const void *context, size_t row) {
    const MixingJob *job = context;
    float *x = buffer_row(job->out, row);
    const float *message = buffer_row(job->in, row);
    const float *gains = buffer_row(*job->factors, row);
    const float *losses = gains + job->out.columns;
    for (size_t i = 0; i < job->out.columns; i++)
        x[i] += gains[i] * message[i] - losses[i] * x[i];
}

static void add_message(Device *device, Buffer x, Buffer message, Buffer factors) {
    run_rows(device, add_message_row, (MixingJob){.out = x, .in = message, .factors = &factors});
}

static void clip_heads_row(const void *context, size_t row) {
    const MixingJob *job = context;
    const HeadClip *clip = job->clip;
    float *x = buffer_row(job->out, row);
    if (clip->weight.memory) {
        const float *weight = buffer_row(clip->weight, 0);
        for (size_t i = 0; i < job->out.columns; i++)
            x[i] *= weight[i];
    }
    float length_so_far = (float)(clip->position + row + 1);
    float growth = 1 + clip->growth * logf(fmaxf(length_so_far / (float)clip->growth_start, 1));
    for (float *head = x; head < x + job->out.columns; head += clip->size) {
        float length = sqrtf(job->kernels->recurrent.dot(head, head, clip->size));
        float shrinking = fminf(clip->limit / (length + HEAD_CLIP_EPSILON), 1);
        job->kernels->scale(head, head, shrinking * growth, clip->size);
    }
}

static void clip_heads(Device *device, Buffer x, const HeadClip *clip) {
    run_rows(device, clip_heads_row, (MixingJob){.out = x, .clip = clip});
}

/* Returns the input of the token `lag` before this row's, or NULL if the sequence is not that long. */
static const float *earlier_input(const MixingJob *job, size_t row, size_t lag) {
    Buffer before = job->bypass->before;
    if (lag <= row)
        return buffer_row(job->in, row - lag);
    return before.memory ? buffer_row(before, before.rows + row - lag) : NULL;
}

static void add_token_taps(const MixingJob *job, size_t row) {
    size_t taps = job->bypass->before.rows + 1;
    size_t heads = job->bypass->token_taps.columns / taps;
    size_t size = job->out.columns / heads;
    const float *weights = buffer_row(job->bypass->token_taps, row);
    for (size_t lag = 0; lag < taps; lag++) {
        const float *input = earlier_input(job, row, lag);
        for (size_t head = 0; input && head < heads; head++)
            job->kernels->add(buffer_row(job->out, row) + head * size, input + head * size,
                              weights[head * taps + lag], size);
    }
}

static void bypass_convolution_row(const void *context, size_t row) {
    const MixingJob *job = context;
    float *out = buffer_row(job->out, row);
    if (job->bypass->token_taps.columns > 0)
        add_token_taps(job, row);
    job->kernels->add(out, buffer_row(job->in, row), 1, job->out.columns);
    job->kernels->scale(out, out, job->bypass->scale, job->out.columns);
}

static void bypass_convolution(Device *device, Buffer out, Buffer in, const ConvolutionBypass *bypass) {
    run_rows(device, bypass_convolution_row, (MixingJob){.out = out, .in = in, .bypass = bypass});
}

void cpu_fill_mixing(DeviceOps *ops) {
    static const MixingOps mixing = {.clear = clear,
                                     .attend_blocks = attend_blocks,
                                     .add_message = add_message,
                                     .clip_heads = clip_heads,
                                     .bypass_convolution = bypass_convolution};
    ops->mixing = &mixing;
}
