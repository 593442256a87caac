/* The operations that treat each row by itself. */
#include "kernels/cuda/threads.cuh"

/* Up to this many row numbers are passed among a kernel's parameters (see Table). */
enum { NEAR_PARTS = 64 };

static void copy(Device *device, Buffer to_buffer, Buffer from_buffer) {
    Cuda *cuda = cuda_of(device);
    Rows to = rows_of(cuda, to_buffer);
    Rows from = rows_of(cuda, from_buffer);
    for_each_value(cuda, to.rows, to.columns,
                   [=] __device__(uint32_t row, uint32_t column) { to[row][column] = from[row][column]; });
}

static void rms_norm(Device *device, Buffer out_buffer, Buffer in_buffer, Buffer weight, float epsilon) {
    Cuda *cuda = cuda_of(device);
    Rows out = rows_of(cuda, out_buffer);
    Rows in = rows_of(cuda, in_buffer);
    const float *weights = in_vram<float>(cuda, weight.memory);
    uint32_t size = weight.columns;
    for_each_run(cuda, out.rows, out.columns / size, size, [=] __device__(uint32_t row, uint32_t run) {
        const float *values = in[row] + run * size;
        float factor = inverse_rms(values, size, epsilon);
        for (uint32_t i = threadIdx.x; i < size; i += blockDim.x)
            out[row][run * size + i] = values[i] * factor * (weights ? weights[i] : 1);
    });
}

static void rope(Device *device, Buffer buffer, uint32_t head_size, Buffer angle_buffer,
                 RopePairing pairing) {
    Cuda *cuda = cuda_of(device);
    Rows x = rows_of(cuda, buffer);
    Rows angles = rows_of(cuda, angle_buffer);
    uint32_t pairs = angles.columns / 2;
    uint32_t heads = divide_up(x.columns, head_size);
    uint32_t step = pairing == ROPE_HALVES ? 1 : 2;
    uint32_t distance = pairing == ROPE_HALVES ? pairs : 1;
    for_each_value(cuda, x.rows, heads * pairs, [=] __device__(uint32_t row, uint32_t column) {
        uint32_t pair = column % pairs;
        float *first = x[row] + column / pairs * head_size + pair * step;
        float a = first[0];
        float b = first[distance];
        float cosine = angles[row][pair];
        float sine = angles[row][pairs + pair];
        first[0] = a * cosine - b * sine;
        first[distance] = a * sine + b * cosine;
    });
}

static void scale(Device *device, Buffer buffer, float factor) {
    Rows x = rows_of(cuda_of(device), buffer);
    for_each_value(cuda_of(device), x.rows, x.columns,
                   [=] __device__(uint32_t row, uint32_t column) { x[row][column] *= factor; });
}

static void clamp(Device *device, Buffer buffer, float limit) {
    Rows x = rows_of(cuda_of(device), buffer);
    for_each_value(cuda_of(device), x.rows, x.columns, [=] __device__(uint32_t row, uint32_t column) {
        x[row][column] = clamped(x[row][column], limit);
    });
}

static void soft_cap(Device *device, Buffer buffer, float limit) {
    Rows x = rows_of(cuda_of(device), buffer);
    for_each_value(cuda_of(device), x.rows, x.columns, [=] __device__(uint32_t row, uint32_t column) {
        float value = x[row][column];
        /* The last term makes an infinite value NaN, where tanhf alone would hide it. */
        x[row][column] = limit * tanhf(value / limit) + 0 * value;
    });
}

static void add(Device *device, Buffer buffer, Buffer addend_buffer, float factor) {
    Cuda *cuda = cuda_of(device);
    Rows x = rows_of(cuda, buffer);
    Rows addend = rows_of(cuda, addend_buffer);
    for_each_value(cuda, x.rows, x.columns, [=] __device__(uint32_t row, uint32_t column) {
        x[row][column] += factor * addend[row][column];
    });
}

static void sigmoid_gate(Device *device, Buffer buffer, Buffer gate_buffer) {
    Cuda *cuda = cuda_of(device);
    Rows x = rows_of(cuda, buffer);
    Rows gates = rows_of(cuda, gate_buffer);
    uint32_t run = x.columns / gates.columns;
    for_each_value(cuda, x.rows, x.columns, [=] __device__(uint32_t row, uint32_t column) {
        x[row][column] *= sigmoid(gates[row][column / run]);
    });
}

struct RowSum {
    Rows out, parts;
    uint32_t per_row;
    Table<uint32_t, NEAR_PARTS> part_rows;

    __device__ void operator()(uint32_t row, uint32_t column) const {
        float sum = 0;
        UNROLL_4
        for (uint32_t i = row * per_row; i < (row + 1) * per_row; i++)
            sum += parts[part_rows[i]][column];
        out[row][column] = sum;
    }
};

static void sum_rows(Device *device, Buffer out, Buffer parts, const uint32_t *part_rows, uint32_t per_row) {
    Cuda *cuda = cuda_of(device);
    size_t batch = divide_up(SEGMENT_BYTES / 2 / sizeof(float), max_u64(per_row, 1));
    for (size_t first = 0; first < out.rows; first += batch) {
        size_t rows = min_u64(out.rows - first, batch);
        RowSum sum = {rows_of(cuda, buffer_rows(out, first, rows)), rows_of(cuda, parts), per_row, {}};
        sum.part_rows.fill(cuda, part_rows + first * per_row, rows * per_row);
        for_each_value(cuda, rows, out.columns, sum);
    }
}

void cuda_fill_rows(DeviceOps *ops) {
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
