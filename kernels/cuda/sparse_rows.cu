/* Pooling and the arithmetic of hyper-connections. */
#include "kernels/cuda/threads.cuh"

/* One column of an unfinished entry: a softmax-weighted mean of the tokens so far is value / sum. */
struct RunningSoftmax {
    float highest, sum, value;
};

/* A thread makes one column of one entry. The two entries after the finished ones are the new state. */
struct Pooler {
    Rows entries, values, gates, bias, before, after;
    uint32_t position, ratio, finished;

    /* Adds this call's tokens that lie in run number `run`. Run 0 is the one that holds the call's first
     * token. */
    __device__ RunningSoftmax add_run(RunningSoftmax running, uint32_t run, uint32_t column) const {
        uint32_t skipped = position % ratio;
        uint32_t end = min((run + 1) * ratio - skipped, values.rows);
        for (uint32_t token = run == 0 ? 0 : run * ratio - skipped; token < end; token++) {
            float value = values[token][column];
            float gate = gates.values ? gates[token][column] : 0;
            if (gates.values && bias.values)
                gate += bias[(position + token) % ratio][column];
            float share = expf(-fabsf(gate - running.highest));
            if (running.sum == 0)
                running = {gate, 1, value};
            else if (gate > running.highest)
                running = {gate, running.sum * share + 1, running.value * share + value};
            else
                running = {running.highest, running.sum + share, running.value + share * value};
        }
        return running;
    }

    __device__ void operator()(uint32_t entry, uint32_t column) const {
        uint32_t own = column + values.columns - entries.columns;
        bool overlaps = own > column;
        RunningSoftmax running = {};
        bool continues_state = entry == 0 || (overlaps && entry == 1);
        if (position > 0 && continues_state) {
            uint32_t from = entry == 0 ? own : column;
            running = {before[0][from], before[1][from], before[2][from]};
        }
        if (overlaps && entry > 0)
            running = add_run(running, entry - 1, column);
        running = add_run(running, entry, own);
        if (entry < finished) {
            entries[entry][column] = running.value / running.sum;
            return;
        }
        uint32_t to = entry == finished ? own : column;
        after[0][to] = running.highest;
        after[1][to] = running.sum;
        after[2][to] = running.value;
    }
};

static void pool(Device *device, Buffer entries, const Pooling *pooling) {
    Cuda *cuda = cuda_of(device);
    uint32_t finished = (pooling->position % pooling->ratio + pooling->values.rows) / pooling->ratio;
    Pooler pooler = {rows_of(cuda, entries),
                     rows_of(cuda, pooling->values),
                     rows_of(cuda, pooling->gates),
                     rows_of(cuda, pooling->bias),
                     pooling->position > 0 ? rows_of(cuda, pooling->before) : Rows{},
                     rows_of(cuda, pooling->after),
                     pooling->position,
                     pooling->ratio,
                     finished};
    for_each_value(cuda, finished + pooling->values.columns / entries.columns, entries.columns, pooler);
}

static void centre(Device *device, Buffer buffer) {
    Rows x = rows_of(cuda_of(device), buffer);
    for_each_run(cuda_of(device), x.rows, 1, x.columns, [=] __device__(uint32_t row, uint32_t) {
        float sum = 0;
        for (uint32_t i = threadIdx.x; i < x.columns; i += blockDim.x)
            sum += x[row][i];
        float mean = block_sum(sum) / (float)x.columns;
        for (uint32_t i = threadIdx.x; i < x.columns; i += blockDim.x)
            x[row][i] -= mean;
    });
}

/* Turns a token's logits into the weights of its hyper-connections, in one warp. Lane 8i + j holds column
 * j of rows i and i + 4 of the mixing matrix, or zeros. */
struct Weigher {
    Rows logits;
    const float *scales, *bases;
    uint32_t streams, rounds;
    float epsilon;

    static_assert(MAX_STREAMS == 8, "a warp holds the matrix");

    __device__ float scaled(uint32_t row, uint32_t column) const {
        return logits[row][column] * scales[min(column / streams, 2u)] + bases[column];
    }

    /* Takes a softmax of each row of the mixing matrix, and then normalises its columns and rows in turn
     * (Sinkhorn iteration). */
    __device__ void balance(uint32_t row) const {
        uint32_t i = lane_index() / MAX_STREAMS;
        uint32_t j = lane_index() % MAX_STREAMS;
        bool inside[2] = {i < streams && j < streams, i + 4 < streams && j < streams};
        uint32_t columns[2] = {(2 + i) * streams + j, (6 + i) * streams + j};
        float x[2];
        UNROLL
        for (int k = 0; k < 2; k++) {
            x[k] = inside[k] ? scaled(row, columns[k]) : -INFINITY;
            x[k] = expf(x[k] - warp_max<MAX_STREAMS>(x[k]));
            float sum = warp_sum<MAX_STREAMS>(x[k]);
            x[k] = inside[k] ? x[k] / sum + epsilon : 0;
        }
        for (uint32_t round = 0; round < rounds; round++) {
            UNROLL
            for (int k = 0; k < 2; k++) {
                float sum = warp_sum<MAX_STREAMS>(x[k]);
                x[k] = inside[k] && round > 0 ? x[k] / (sum + epsilon) : x[k];
            }
            float sum = x[0] + x[1];
            sum += __shfl_xor_sync(ALL_LANES, sum, 8);
            sum += __shfl_xor_sync(ALL_LANES, sum, 16);
            UNROLL
            for (int k = 0; k < 2; k++)
                x[k] = inside[k] ? x[k] / (sum + epsilon) : 0;
        }
        UNROLL
        for (int k = 0; k < 2; k++)
            if (inside[k])
                logits[row][columns[k]] = x[k];
    }

    __device__ void operator()(uint32_t row, uint32_t) const {
        if (lane_index() < min(2 * streams, logits.columns)) {
            float share = sigmoid(scaled(row, lane_index()));
            logits[row][lane_index()] = lane_index() < streams ? share + epsilon : 2 * share;
        }
        if (logits.columns > streams)
            balance(row);
    }
};

static void weigh_streams(Device *device, Buffer logits, const StreamWeighing *weighing) {
    Cuda *cuda = cuda_of(device);
    for_each_run(cuda, logits.rows, 1, WARP,
                 Weigher{rows_of(cuda, logits), in_vram<float>(cuda, weighing->scales.memory),
                         in_vram<float>(cuda, weighing->bases.memory), weighing->streams, weighing->rounds,
                         weighing->epsilon});
}

static void mix_streams(Device *device, Buffer out_buffer, Buffer in_buffer, Buffer weight_buffer,
                        uint32_t width, bool add) {
    Cuda *cuda = cuda_of(device);
    Rows out = rows_of(cuda, out_buffer);
    Rows in = rows_of(cuda, in_buffer);
    Rows weights = rows_of(cuda, weight_buffer);
    uint32_t inputs = in.columns / width;
    uint32_t outputs = out.columns / width;
    for_each_value(cuda, out.rows, width, [=] __device__(uint32_t row, uint32_t column) {
        float streams[MAX_STREAMS];
        UNROLL
        for (uint32_t j = 0; j < MAX_STREAMS; j++)
            streams[j] = j < inputs ? in[row][j * width + column] : 0;
        KEEP_LOOP
        for (uint32_t k = 0; k < outputs; k++) {
            float sum = add ? out[row][k * width + column] : 0;
            UNROLL
            for (uint32_t j = 0; j < MAX_STREAMS; j++)
                sum += streams[j] * (weights.values && j < inputs ? weights[row][j * outputs + k] : 1);
            out[row][k * width + column] = sum;
        }
    });
}

void cuda_fill_sparse_rows(SparseOps *ops) {
    ops->pool = pool;
    ops->centre = centre;
    ops->weigh_streams = weigh_streams;
    ops->mix_streams = mix_streams;
}
