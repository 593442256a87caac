/* Pooling and the arithmetic of hyper-connections, and the table of the sparse operations. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/sparse.h"
#include "kernels/cpu/state.h"

enum {
    POOLED_COLUMNS = 64, /* columns that one piece of pooling takes */
    MIXED_COLUMNS = 512, /* columns that are mixed at a time, which bounds the sums on the stack */
    ROWS_PER_PIECE = 16, /* short rows that a thread claims at once */
};

/* The running softmax of one column of an unfinished entry: see Pooling in kernels/sparse.h. */
typedef struct {
    float highest, sum, value;
} PoolSums;

typedef struct {
    Buffer entries;
    const Pooling *pooling;
} PoolJob;

static PoolSums load_sums(const Pooling *pooling, size_t column) {
    if (pooling->position == 0)
        return (PoolSums){0};
    Buffer from = pooling->before;
    return (PoolSums){.highest = buffer_row(from, 0)[column],
                      .sum = buffer_row(from, 1)[column],
                      .value = buffer_row(from, 2)[column]};
}

static void store_sums(Buffer to, size_t column, PoolSums sums) {
    buffer_row(to, 0)[column] = sums.highest;
    buffer_row(to, 1)[column] = sums.sum;
    buffer_row(to, 2)[column] = sums.value;
}

static PoolSums add_token(PoolSums sums, const Pooling *pooling, size_t token, size_t column) {
    float value = buffer_row(pooling->values, token)[column];
    float gate = pooling->gates.memory ? buffer_row(pooling->gates, token)[column] : 0;
    if (pooling->gates.memory && pooling->bias.memory)
        gate += buffer_row(pooling->bias, (pooling->position + token) % pooling->ratio)[column];
    if (sums.sum == 0)
        return (PoolSums){.highest = gate, .sum = 1, .value = value};
    float share = expf(-fabsf(gate - sums.highest));
    if (gate > sums.highest)
        return (PoolSums){.highest = gate, .sum = sums.sum * share + 1, .value = sums.value * share + value};
    return (PoolSums){.highest = sums.highest, .sum = sums.sum + share, .value = sums.value + share * value};
}

static void pool_columns(const void *context, size_t piece, uint32_t thread) {
    (void)thread;
    const PoolJob *job = context;
    const Pooling *pooling = job->pooling;
    size_t first = piece * POOLED_COLUMNS;
    size_t count = min_u64(POOLED_COLUMNS, job->entries.columns - first);
    size_t own_first = first + pooling->values.columns - job->entries.columns;
    size_t finished = 0;
    /* Where entries overlap, a token counts towards its own entry and towards the next one. */
    bool overlaps = own_first > first;
    PoolSums own[POOLED_COLUMNS];
    PoolSums next[POOLED_COLUMNS];
    for (size_t i = 0; i < count; i++) {
        own[i] = load_sums(pooling, own_first + i);
        next[i] = overlaps ? load_sums(pooling, first + i) : (PoolSums){0};
    }
    for (size_t token = 0; token < pooling->values.rows; token++) {
        for (size_t i = 0; i < count; i++) {
            own[i] = add_token(own[i], pooling, token, own_first + i);
            if (overlaps)
                next[i] = add_token(next[i], pooling, token, first + i);
        }
        if ((pooling->position + token + 1) % pooling->ratio != 0)
            continue;
        float *entry = buffer_row(job->entries, finished) + first;
        finished++;
        for (size_t i = 0; i < count; i++) {
            entry[i] = own[i].value / own[i].sum;
            own[i] = next[i];
            next[i] = (PoolSums){0};
        }
    }
    for (size_t i = 0; i < count; i++) {
        store_sums(pooling->after, own_first + i, own[i]);
        if (overlaps)
            store_sums(pooling->after, first + i, next[i]);
    }
}

static void pool(Device *device, Buffer entries, const Pooling *pooling) {
    cpu_run(cpu_of(device), pool_columns, &(PoolJob){entries, pooling},
            divide_up(entries.columns, POOLED_COLUMNS));
}

static void centre_row(const void *context, size_t row, uint32_t thread) {
    (void)thread;
    const Buffer *buffer = context;
    float *x = buffer_row(*buffer, row);
    float sum = 0;
    for (size_t i = 0; i < buffer->columns; i++)
        sum += x[i];
    for (size_t i = 0; i < buffer->columns; i++)
        x[i] -= sum / (float)buffer->columns;
}

static void centre(Device *device, Buffer x) {
    cpu_run_job(cpu_of(device),
                (ParallelJob){.run = centre_row, .context = &x, .pieces = x.rows, .batch = ROWS_PER_PIECE});
}

typedef struct {
    Buffer logits;
    const StreamWeighing *weighing;
} WeighJob;

/* Divides each line of an n x n matrix by its sum. The steps say whether lines are rows or columns. */
static void balance_lines(float *matrix, size_t n, size_t line_step, size_t step, float epsilon) {
    for (float *line = matrix; line < matrix + n * line_step; line += line_step) {
        float sum = 0;
        for (size_t i = 0; i < n; i++)
            sum += line[i * step];
        for (size_t i = 0; i < n; i++)
            line[i * step] /= sum + epsilon;
    }
}

/* Takes the softmax of each row, and then runs Sinkhorn's iteration, so that rows and columns sum to about
 * 1. */
static void balance(float *matrix, const StreamWeighing *weighing) {
    size_t n = weighing->streams;
    for (float *row = matrix; row < matrix + n * n; row += n) {
        float highest = row[0];
        for (size_t i = 1; i < n; i++)
            highest = fmaxf(highest, row[i]);
        for (size_t i = 0; i < n; i++)
            row[i] = expf(row[i] - highest);
    }
    balance_lines(matrix, n, n, 1, 0);
    for (size_t i = 0; i < n * n; i++)
        matrix[i] += weighing->epsilon;
    for (uint32_t round = 0; round < weighing->rounds; round++) {
        if (round > 0)
            balance_lines(matrix, n, n, 1, weighing->epsilon);
        balance_lines(matrix, n, 1, n, weighing->epsilon);
    }
}

static void weigh_row(const void *context, size_t row, uint32_t thread) {
    (void)thread;
    const WeighJob *job = context;
    const StreamWeighing *weighing = job->weighing;
    size_t n = weighing->streams;
    float *x = buffer_row(job->logits, row);
    for (size_t i = 0; i < job->logits.columns; i++) {
        size_t part = min_u64(i / n, 2);
        x[i] = x[i] * buffer_row(weighing->scales, 0)[part] + buffer_row(weighing->bases, 0)[i];
        if (part == 0)
            x[i] = 1 / (1 + expf(-x[i])) + weighing->epsilon;
        else if (part == 1)
            x[i] = 2 / (1 + expf(-x[i]));
    }
    if (job->logits.columns > n)
        balance(x + 2 * n, weighing);
}

static void weigh_streams(Device *device, Buffer logits, const StreamWeighing *weighing) {
    WeighJob job = {.logits = logits, .weighing = weighing};
    cpu_run_job(
        cpu_of(device),
        (ParallelJob){.run = weigh_row, .context = &job, .pieces = logits.rows, .batch = ROWS_PER_PIECE});
}

typedef struct {
    const Kernels *kernels;
    Buffer out, in, weights;
    size_t width;
    bool add;
} MixJob;

static void mix_row(const void *context, size_t row, uint32_t thread) {
    (void)thread;
    const MixJob *job = context;
    size_t width = job->width;
    size_t inputs = job->in.columns / width;
    size_t outputs = job->out.columns / width;
    const float *weights = job->weights.memory ? buffer_row(job->weights, row) : NULL;
    for (size_t at = 0; at < width; at += MIXED_COLUMNS) {
        size_t count = min_u64(MIXED_COLUMNS, width - at);
        float sums[MAX_STREAMS][MIXED_COLUMNS];
        float *out = buffer_row(job->out, row) + at;
        for (size_t k = 0; k < outputs; k++) {
            if (job->add)
                memcpy(sums[k], out + k * width, count * sizeof *out);
            else
                memset(sums[k], 0, count * sizeof *out);
            for (size_t j = 0; j < inputs; j++)
                job->kernels->add(sums[k], buffer_row(job->in, row) + j * width + at,
                                  weights ? weights[j * outputs + k] : 1, count);
        }
        for (size_t k = 0; k < outputs; k++)
            memcpy(out + k * width, sums[k], count * sizeof *out);
    }
}

static void mix_streams(Device *device, Buffer out, Buffer in, Buffer weights, uint32_t width, bool add) {
    Cpu *cpu = cpu_of(device);
    MixJob job = {
        .kernels = &cpu->kernels, .out = out, .in = in, .weights = weights, .width = width, .add = add};
    cpu_run(cpu, mix_row, &job, out.rows);
}

const SparseOps cpu_sparse_ops = {
    .pool = pool,
    .choose = cpu_choose,
    .attend = cpu_attend_sparsely,
    .centre = centre,
    .weigh_streams = weigh_streams,
    .mix_streams = mix_streams,
};
