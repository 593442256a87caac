/* The operations that treat each row by itself, and those of mixing.h. */
#include "kernels/cuda/fused/chain.cuh"

static void copy(Device *device, Buffer to, Buffer from) {
    Cuda *cuda = cuda_of(device);
    chain_each_value(cuda, to.rows, to.columns, CopyValue{rows_of(cuda, to), rows_of(cuda, from)});
}

static void rms_norm(Device *device, Buffer out, Buffer in, Buffer weight, float epsilon) {
    Cuda *cuda = cuda_of(device);
    NormStep norm = {rows_of(cuda, out), rows_of(cuda, in), in_vram<float>(cuda, weight.memory),
                     weight.columns, epsilon};
    size_t values = (size_t)out.rows * out.columns;
    if (!cuda_hold(cuda, norm, values, values))
        for_each_run(cuda, out.rows, out.columns / norm.size, norm.size, norm);
}

static void rope(Device *device, Buffer x, uint32_t head_size, Buffer angles, RopePairing pairing) {
    Cuda *cuda = cuda_of(device);
    chain_each_value(cuda, x.rows, divide_up(x.columns, head_size) * (angles.columns / 2),
                     RotatePair{rows_of(cuda, x), rows_of(cuda, angles), head_size, pairing});
}

static void scale(Device *device, Buffer x, float factor) {
    Cuda *cuda = cuda_of(device);
    chain_each_value(cuda, x.rows, x.columns, ScaleValue{rows_of(cuda, x), factor});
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

static void add(Device *device, Buffer x, Buffer addend, float factor) {
    Cuda *cuda = cuda_of(device);
    chain_each_value(cuda, x.rows, x.columns, AddValue{rows_of(cuda, x), rows_of(cuda, addend), factor});
}

/* A shared expert may end with this, between the two downloads of a layer. */
static void sigmoid_gate(Device *device, Buffer x, Buffer gates) {
    Cuda *cuda = cuda_of(device);
    Buffer copied = unless_written(cuda->input_copy.copied, x.memory, buffer_span(x));
    chain_each_value(cuda, x.rows, x.columns,
                     GateValue{rows_of(cuda, x), rows_of(cuda, gates), x.columns / gates.columns, false});
    cuda->input_copy.copied = copied;
}

static void sum_rows(Device *device, Buffer out, Buffer parts, const uint32_t *part_rows, uint32_t per_row) {
    Cuda *cuda = cuda_of(device);
    size_t batch = divide_up(SEGMENT_BYTES / 2 / sizeof(float), max_u64(per_row, 1));
    for (size_t first = 0; first < out.rows; first += batch) {
        size_t rows = min_u64(out.rows - first, batch);
        RowSum sum = {rows_of(cuda, buffer_rows(out, first, rows)), rows_of(cuda, parts), per_row, {}};
        sum.part_rows.fill(cuda, part_rows + first * per_row, rows * per_row);
        chain_each_value(cuda, rows, out.columns, sum);
    }
}

static void clear(Device *device, Buffer buffer) {
    Rows x = rows_of(cuda_of(device), buffer);
    for_each_value(cuda_of(device), x.rows, x.columns,
                   [=] __device__(uint32_t row, uint32_t column) { x[row][column] = 0; });
}

/* The softmax is computed online, so that no scores are kept. Each thread keeps to its own columns of `out`.
 */
struct BlockAttender {
    Rows out, blocks;
    const float *query, *key_weight;
    float epsilon, scale;
    bool normalises_values;

    __device__ void operator()(uint32_t row, uint32_t) const {
        uint32_t width = out.columns;
        float highest = -INFINITY;
        float total = 0;
        for (uint32_t start = 0; start < blocks.columns; start += width) {
            const float *block = blocks[row] + start;
            float factor = inverse_rms(block, width, epsilon);
            float dot = 0;
            for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
                dot += block[i] * query[i] * (key_weight ? key_weight[i] : 1);
            float score = scale * factor * block_sum(dot);
            float new_highest = fmaxf(highest, score);
            float kept = expf(highest - new_highest);
            float weight = expf(score - new_highest);
            highest = new_highest;
            total = total * kept + weight;
            if (normalises_values)
                weight *= factor;
            for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
                out[row][i] = weight * block[i] + (start > 0 ? kept * out[row][i] : 0);
        }
        for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
            out[row][i] /= total;
    }
};

static void attend_blocks(Device *device, Buffer out, Buffer blocks, const BlockQuery *query) {
    Cuda *cuda = cuda_of(device);
    for_each_run(cuda, out.rows, 1, out.columns,
                 BlockAttender{rows_of(cuda, out), rows_of(cuda, blocks),
                               in_vram<float>(cuda, query->query.memory),
                               in_vram<float>(cuda, query->key_weight.memory), query->epsilon, query->scale,
                               query->normalises_values});
}

static void add_message(Device *device, Buffer buffer, Buffer message_buffer, Buffer factor_buffer) {
    Cuda *cuda = cuda_of(device);
    Rows x = rows_of(cuda, buffer);
    Rows message = rows_of(cuda, message_buffer);
    Rows factors = rows_of(cuda, factor_buffer);
    for_each_value(cuda, x.rows, x.columns, [=] __device__(uint32_t row, uint32_t column) {
        x[row][column] +=
            factors[row][column] * message[row][column] - factors[row][x.columns + column] * x[row][column];
    });
}

static void clip_heads(Device *device, Buffer buffer, const HeadClip *settings) {
    Cuda *cuda = cuda_of(device);
    Rows x = rows_of(cuda, buffer);
    HeadClip clip = *settings;
    const float *weight = in_vram<float>(cuda, clip.weight.memory);
    for_each_run(cuda, x.rows, x.columns / clip.size, clip.size, [=] __device__(uint32_t row, uint32_t head) {
        uint32_t first = head * clip.size + threadIdx.x;
        uint32_t end = (head + 1) * clip.size;
        float squares = 0;
        for (uint32_t i = first; i < end; i += blockDim.x) {
            if (weight)
                x[row][i] *= weight[i];
            squares += x[row][i] * x[row][i];
        }
        float shrinking = fminf(clip.limit / (sqrtf(block_sum(squares)) + HEAD_CLIP_EPSILON), 1);
        float length_so_far = (float)(clip.position + row + 1);
        float growth = 1 + clip.growth * logf(fmaxf(length_so_far / (float)clip.growth_start, 1));
        for (uint32_t i = first; i < end; i += blockDim.x)
            x[row][i] *= shrinking * growth;
    });
}

static void bypass_convolution(Device *device, Buffer out_buffer, Buffer in_buffer,
                               const ConvolutionBypass *bypass) {
    Cuda *cuda = cuda_of(device);
    Rows out = rows_of(cuda, out_buffer);
    Rows in = rows_of(cuda, in_buffer);
    Rows before = rows_of(cuda, bypass->before);
    bool dynamic = bypass->token_taps.columns > 0;
    Rows token_taps = rows_of(cuda, dynamic ? bypass->token_taps : Buffer{});
    uint32_t taps = dynamic ? before.rows + 1 : 0;
    uint32_t head_size = dynamic ? out.columns / (token_taps.columns / taps) : 1;
    float factor = bypass->scale;
    for_each_value(cuda, out.rows, out.columns, [=] __device__(uint32_t row, uint32_t column) {
        float sum = out[row][column] + in[row][column];
        for (uint32_t lag = 0; lag < taps && (lag <= row || before.values); lag++) {
            float input = lag <= row ? in[row - lag][column] : before[before.rows + row - lag][column];
            sum += token_taps[row][column / head_size * taps + lag] * input;
        }
        out[row][column] = factor * sum;
    });
}

static const MixingOps MIXING_OPS = {clear, attend_blocks, add_message, clip_heads, bypass_convolution};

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
    ops->mixing = &MIXING_OPS;
}
