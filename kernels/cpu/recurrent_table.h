/* The part of the CPU's kernel table that serves recurrent.h. */
#ifndef KERNELS_CPU_RECURRENT_TABLE_H
#define KERNELS_CPU_RECURRENT_TABLE_H

#include "io/base/basics.h"
#include "kernels/recurrent.h"

#define UNIT_LENGTH_EPSILON 1e-6f

enum { DELTA_WORKSPACE_BYTES = 100 << 10 };

/* The vector kernels take the columns of a state in bands of this many. */
enum { DELTA_BAND = 32 };

/* A DeltaRule narrowed to some columns of one value head, and to at least one token. */
typedef struct {
    Buffer queries, keys, values, strengths, decays, out;
    const float *decay_bias;
    float rate, lower_bound, skip;
    const float *before; /* NULL for zeros; may be `after` */
    float *after;
    size_t state_stride; /* from one row of a state to the next */
    void *workspace;     /* DELTA_WORKSPACE_BYTES, 64-byte aligned */
} DeltaHead;

/* The rows of input and of weights that make one output row of a convolution. */
typedef struct {
    uint32_t count;
    const float *inputs[MAX_TAPS], *weights[MAX_TAPS];
    const float *bias; /* or NULL */
} Taps;

typedef struct {
    void (*convolve)(float *out, const Taps *taps, size_t channels, bool silu);
    void (*delta_rule)(const DeltaHead *head);
    void (*state_space)(const DeltaHead *head);
    float (*dot)(const float *a, const float *b, size_t count);
} RecurrentKernels;

void recurrent_fill_reference(RecurrentKernels *kernels);

static inline float *delta_row(Buffer buffer, size_t token) {
    return (float *)buffer.memory + token * buffer.stride;
}

/* Returns the head narrowed to `count` tokens. The tokens before `first` must have run already, since the
 * state continues from where they left it. */
static inline DeltaHead delta_head_tokens(const DeltaHead *head, size_t first, size_t count) {
    DeltaHead part = *head;
    Buffer *buffers[] = {&part.queries, &part.keys, &part.values, &part.strengths, &part.decays, &part.out};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        *buffers[i] = buffer_rows(*buffers[i], first, count);
    if (first > 0)
        part.before = part.after;
    return part;
}

#endif
