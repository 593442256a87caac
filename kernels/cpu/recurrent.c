/* The operations of recurrent layers. The delta rule shares out heads, or parts of them, among the threads;
 * the other operations share out rows. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/state.h"

/* The delta rule runs on this many tokens at a time, so that one head's piece is short enough not to delay
 * the device's poll. */
enum { TOKENS_PER_JOB = 32 };
/* With at least this many pieces for each thread, one that is late does not double an operation's time. */
enum { PIECES_PER_THREAD = 2 };

_Static_assert(DELTA_WORKSPACE_BYTES <= sizeof(ThreadScratch), "a thread's scratch holds the workspace");

typedef struct {
    void (*run)(const void *job, size_t row);
    Buffer out, in, other;
    const Convolution *convolution;
    float epsilon;
    NormGate gate;
    const Kernels *kernels;
} RecurrentJob;

static void run_rows(Device *device, RecurrentJob job) {
    job.kernels = &cpu_of(device)->kernels;
    cpu_run_rows(cpu_of(device), job.run, &job, job.out.rows, job.in.columns);
}

static size_t history_rows(const Convolution *convolution) {
    return (size_t)(convolution->weights.rows - 1) * convolution->dilation;
}

/* Indexes the history and the input as one sequence of rows. Returns NULL for a row of zeros. */
static const float *extended_row(const Convolution *convolution, Buffer in, size_t row) {
    if (row >= history_rows(convolution))
        return buffer_row(in, row - history_rows(convolution));
    return convolution->before.memory ? buffer_row(convolution->before, row) : NULL;
}

static void convolve_row(const void *context, size_t row) {
    const RecurrentJob *job = context;
    const Convolution *convolution = job->convolution;
    Taps taps = {.bias = (const float *)convolution->bias.memory};
    for (size_t j = 0; j < convolution->weights.rows; j++) {
        const float *input = extended_row(convolution, job->in, row + j * convolution->dilation);
        if (!input)
            continue;
        taps.inputs[taps.count] = input;
        taps.weights[taps.count] = buffer_row(convolution->weights, j);
        taps.count++;
    }
    job->kernels->recurrent.convolve(buffer_row(job->out, row), &taps, job->out.columns, convolution->silu);
}

static void convolve(Device *device, Buffer out, Buffer in, const Convolution *convolution) {
    run_rows(device, (RecurrentJob){.run = convolve_row, .out = out, .in = in, .convolution = convolution});
    for (size_t row = 0; row < history_rows(convolution); row++) {
        const float *kept = extended_row(convolution, in, in.rows + row);
        if (kept)
            memcpy(buffer_row(convolution->after, row), kept, in.columns * sizeof *kept);
        else
            memset(buffer_row(convolution->after, row), 0, in.columns * sizeof *kept);
    }
}

typedef struct {
    Cpu *cpu;
    const DeltaRule *rule;
    Buffer out;
    size_t first_token;
    size_t part_columns, parts_per_head; /* a piece of the job is one part of one head */
} DeltaJob;

static void run_part(const void *context, size_t piece, uint32_t thread) {
    const DeltaJob *job = context;
    const DeltaRule *rule = job->rule;
    size_t head = piece / job->parts_per_head;
    size_t column = piece % job->parts_per_head * job->part_columns;
    size_t columns = min_u64(job->part_columns, rule->value_size - column);
    size_t key_head = rule->tiled ? head % rule->key_heads : head / (rule->value_heads / rule->key_heads);
    size_t decays = rule->decays.columns / rule->value_heads;
    DeltaHead whole = {.queries = buffer_columns(rule->queries, key_head * rule->key_size, rule->key_size),
                       .keys = buffer_columns(rule->keys, key_head * rule->key_size, rule->key_size),
                       .values = buffer_columns(rule->values, head * rule->value_size + column, columns),
                       .strengths = buffer_columns(rule->strengths, head, 1),
                       .decays = buffer_columns(rule->decays, head * decays, decays),
                       .out = buffer_columns(job->out, head * rule->value_size + column, columns),
                       .decay_bias = buffer_row(rule->decay_bias, 0) + head * decays,
                       .rate = buffer_row(rule->rates, 0)[head],
                       .lower_bound = rule->lower_bound,
                       .skip = rule->state_space ? buffer_row(rule->skips, 0)[head] : 0,
                       .before = rule->before ? (const float *)rule->before[head] + column : NULL,
                       .after = (float *)rule->after[head] + column,
                       .state_stride = rule->value_size,
                       .workspace = &job->cpu->scratch[thread]};
    DeltaHead part = delta_head_tokens(&whole, job->first_token,
                                       min_u64(TOKENS_PER_JOB, job->out.rows - job->first_token));
    if (rule->state_space)
        job->cpu->kernels.recurrent.state_space(&part);
    else
        job->cpu->kernels.recurrent.delta_rule(&part);
}

/* The columns of a state are independent, so cutting a head between bands changes no bit. But each part
 * prepares the head's keys and decays again, so heads are cut only where the threads need more pieces. */
static size_t part_columns(const Cpu *cpu, const DeltaRule *rule) {
    size_t parts = divide_up((size_t)PIECES_PER_THREAD * cpu->threads, rule->value_heads);
    size_t bands = divide_up(rule->value_size, DELTA_BAND);
    return max_u64(bands / parts, 1) * DELTA_BAND;
}

static void delta_rule(Device *device, Buffer out, const DeltaRule *rule) {
    DeltaJob job = {.cpu = cpu_of(device), .rule = rule, .out = out};
    job.part_columns = part_columns(job.cpu, rule);
    job.parts_per_head = divide_up(rule->value_size, job.part_columns);
    for (; job.first_token < out.rows; job.first_token += TOKENS_PER_JOB)
        cpu_run(job.cpu, run_part, &job, rule->value_heads * job.parts_per_head);
}

static void gated_norm_row(const void *context, size_t row) {
    const RecurrentJob *job = context;
    float *x = buffer_row(job->out, row);
    Buffer weight = job->other;
    Activation activation = {.function =
                                 job->gate == NORM_GATE_SIGMOID ? ACTIVATION_SIGMOID : ACTIVATION_SILU};
    if (job->gate == NORM_GATE_SILU_FIRST)
        job->kernels->activate(x, x, buffer_row(job->in, row), job->out.columns, activation);
    for (size_t run = 0; run < job->out.columns / weight.columns; run++) {
        float *values = x + run * weight.columns;
        job->kernels->rms_norm(values, values, buffer_row(weight, run % weight.rows), weight.columns,
                               job->epsilon);
    }
    if (job->gate != NORM_GATE_SILU_FIRST)
        job->kernels->activate(x, x, buffer_row(job->in, row), job->out.columns, activation);
}

static void gated_norm(Device *device, Buffer x, Buffer weight, float epsilon, Buffer gates, NormGate gate) {
    run_rows(
        device,
        (RecurrentJob){
            .run = gated_norm_row, .out = x, .in = gates, .other = weight, .epsilon = epsilon, .gate = gate});
}

static void agreement_row(const void *context, size_t row) {
    const RecurrentJob *job = context;
    size_t size = job->in.columns / job->out.columns;
    for (size_t run = 0; run < job->out.columns; run++) {
        float d = job->kernels->recurrent.dot(buffer_row(job->in, row) + run * size,
                                              buffer_row(job->other, row) + run * size, size) /
                  sqrtf((float)size);
        /* Zero stays zero, and a NaN stays a NaN. */
        buffer_row(job->out, row)[run] = d > 0 || d < 0 ? copysignf(sqrtf(fmaxf(fabsf(d), 1e-6f)), d) : d;
    }
}

static void agreement(Device *device, Buffer out, Buffer a, Buffer b) {
    run_rows(device, (RecurrentJob){.run = agreement_row, .out = out, .in = a, .other = b});
}

void cpu_fill_recurrent(DeviceOps *ops) {
    static const RecurrentOps recurrent = {
        .convolve = convolve, .delta_rule = delta_rule, .gated_norm = gated_norm, .agreement = agreement};
    ops->recurrent = &recurrent;
}
