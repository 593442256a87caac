/* The operations that treat each row by itself. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/state.h"

/* A smaller piece would cost more to hand to another thread than to compute. */
enum { VALUES_PER_PIECE = 16384 };

typedef struct {
    void (*run)(const void *context, size_t row);
    const void *context;
    size_t rows, rows_per_piece;
} RowRuns;

static void run_piece(const void *context, size_t piece, uint32_t thread) {
    (void)thread;
    const RowRuns *runs = context;
    size_t end = min_u64(runs->rows, (piece + 1) * runs->rows_per_piece);
    for (size_t row = piece * runs->rows_per_piece; row < end; row++)
        runs->run(runs->context, row);
}

void cpu_run_rows(Cpu *cpu, void (*run)(const void *context, size_t row), const void *context, size_t rows,
                  size_t columns) {
    RowRuns runs = {.run = run,
                    .context = context,
                    .rows = rows,
                    .rows_per_piece = divide_up(VALUES_PER_PIECE, max_u64(columns, 1))};
    cpu_run(cpu, run_piece, &runs, divide_up(rows, runs.rows_per_piece));
}

typedef struct RowJob RowJob;
struct RowJob {
    void (*run)(const RowJob *job, float *out, size_t row);
    Buffer out, in, weight;
    float number;  /* the operation's factor, limit or epsilon */
    uint32_t size; /* the head size for rope, and the parts in each row for sum_rows */
    const uint32_t *part_rows;
    const Kernels *kernels;
};

static void run_row(const void *context, size_t row) {
    const RowJob *job = context;
    job->run(job, buffer_row(job->out, row), row);
}

static void run_rows(Device *device, RowJob job) {
    job.kernels = &cpu_of(device)->kernels;
    cpu_run_rows(cpu_of(device), run_row, &job, job.out.rows, job.out.columns);
}

static void copy_row(const RowJob *job, float *out, size_t row) {
    memcpy(out, buffer_row(job->in, row), job->out.columns * sizeof *out);
}

static void copy(Device *device, Buffer to, Buffer from) {
    run_rows(device, (RowJob){.run = copy_row, .out = to, .in = from});
}

static void rms_norm_row(const RowJob *job, float *out, size_t row) {
    size_t size = job->weight.columns;
    for (size_t at = 0; at < job->out.columns; at += size)
        job->kernels->rms_norm(out + at, buffer_row(job->in, row) + at, (const float *)job->weight.memory,
                               size, job->number);
}

static void rms_norm(Device *device, Buffer out, Buffer in, Buffer weight, float epsilon) {
    run_rows(device,
             (RowJob){.run = rms_norm_row, .out = out, .in = in, .weight = weight, .number = epsilon});
}

static void rope_halves_row(const RowJob *job, float *x, size_t row) {
    for (size_t at = 0; at < job->out.columns; at += job->size)
        job->kernels->rotate_halves(x + at, buffer_row(job->in, row), job->in.columns / 2);
}

static void rope_neighbours_row(const RowJob *job, float *x, size_t row) {
    size_t pairs = job->in.columns / 2;
    const float *cosines = buffer_row(job->in, row);
    const float *sines = cosines + pairs;
    for (float *head = x; head < x + job->out.columns; head += job->size) {
        for (size_t i = 0; i < pairs; i++) {
            float a = head[2 * i];
            float b = head[2 * i + 1];
            head[2 * i] = a * cosines[i] - b * sines[i];
            head[2 * i + 1] = a * sines[i] + b * cosines[i];
        }
    }
}

static void rope(Device *device, Buffer x, uint32_t head_size, Buffer angles, RopePairing pairing) {
    run_rows(device, (RowJob){.run = pairing == ROPE_HALVES ? rope_halves_row : rope_neighbours_row,
                              .out = x,
                              .in = angles,
                              .size = head_size});
}

static void scale_row(const RowJob *job, float *x, size_t row) {
    (void)row;
    job->kernels->scale(x, x, job->number, job->out.columns);
}

static void scale(Device *device, Buffer x, float factor) {
    run_rows(device, (RowJob){.run = scale_row, .out = x, .number = factor});
}

static void clamp_row(const RowJob *job, float *x, size_t row) {
    (void)row;
    float limit = job->number;
    /* fminf and fmaxf would turn a NaN into the limit, and so hide it. */
    for (size_t i = 0; i < job->out.columns; i++) {
        float at_least = x[i] < -limit ? -limit : x[i];
        x[i] = x[i] > limit ? limit : at_least;
    }
}

static void clamp(Device *device, Buffer x, float limit) {
    run_rows(device, (RowJob){.run = clamp_row, .out = x, .number = limit});
}

static void soft_cap_row(const RowJob *job, float *x, size_t row) {
    (void)row;
    job->kernels->soft_cap(x, job->number, job->out.columns);
}

static void soft_cap(Device *device, Buffer x, float limit) {
    run_rows(device, (RowJob){.run = soft_cap_row, .out = x, .number = limit});
}

static void add_row(const RowJob *job, float *x, size_t row) {
    job->kernels->add(x, buffer_row(job->in, row), job->number, job->out.columns);
}

static void add(Device *device, Buffer x, Buffer addend, float factor) {
    run_rows(device, (RowJob){.run = add_row, .out = x, .in = addend, .number = factor});
}

static void sigmoid_gate_row(const RowJob *job, float *x, size_t row) {
    const float *gates = buffer_row(job->in, row);
    size_t run = job->out.columns / job->in.columns;
    if (run == 1) {
        job->kernels->activate(x, x, gates, job->out.columns, (Activation){.function = ACTIVATION_SIGMOID});
        return;
    }
    for (size_t i = 0; i < job->in.columns; i++)
        job->kernels->scale(x + i * run, x + i * run, 1 / (1 + expf(-gates[i])), run);
}

static void sigmoid_gate(Device *device, Buffer x, Buffer gates) {
    run_rows(device, (RowJob){.run = sigmoid_gate_row, .out = x, .in = gates});
}

static void sum_row(const RowJob *job, float *out, size_t row) {
    memset(out, 0, job->out.columns * sizeof *out);
    for (size_t i = row * job->size; i < (row + 1) * job->size; i++)
        job->kernels->add(out, buffer_row(job->in, job->part_rows[i]), 1, job->out.columns);
}

static void sum_rows(Device *device, Buffer out, Buffer parts, const uint32_t *part_rows, uint32_t per_row) {
    run_rows(device,
             (RowJob){.run = sum_row, .out = out, .in = parts, .size = per_row, .part_rows = part_rows});
}

void cpu_fill_rows(DeviceOps *ops) {
    ops->copy = copy;
    ops->rms_norm = rms_norm;
    ops->rope = rope;
    ops->scale = scale;
    ops->clamp = clamp;
    ops->soft_cap = soft_cap;
    ops->add = add;
    ops->sigmoid_gate = sigmoid_gate;
    ops->sum_rows = sum_rows;
}
