/* The arithmetic of the small operations. Each is written once, and runs either as a kernel of its own or as
 * a step of a chain (see chain.cuh). */
#ifndef KERNELS_CUDA_FUSED_ROW_STEPS_CUH
#define KERNELS_CUDA_FUSED_ROW_STEPS_CUH

#include "kernels/cuda/threads.cuh"

/* Up to this many row numbers are passed among a kernel's parameters (see Table). */
enum { NEAR_PARTS = 64 };

struct CopyValue {
    Rows to, from;

    __device__ void operator()(uint32_t row, uint32_t column) const {
        to[row][column] = from[row][column];
    }
};

/* Moves value number `first + index` of the rows to or from a packed array. `inward` is towards the rows. */
struct MoveValue {
    Rows rows;
    size_t first;
    float *packed;
    bool inward;

    __device__ void operator()(uint32_t, uint32_t index) const {
        float *value = rows[(first + index) / rows.columns] + (first + index) % rows.columns;
        if (inward)
            *value = packed[index];
        else
            packed[index] = *value;
    }
};

/* A column stands for one pair of one head. */
struct RotatePair {
    Rows x, angles;
    uint32_t head_size;
    RopePairing pairing;

    __device__ void operator()(uint32_t row, uint32_t column) const {
        uint32_t pairs = angles.columns / 2;
        uint32_t pair = column % pairs;
        uint32_t distance = pairing == ROPE_HALVES ? pairs : 1;
        float *first = x[row] + column / pairs * head_size + (pairing == ROPE_HALVES ? pair : 2 * pair);
        float a = first[0];
        float b = first[distance];
        float cosine = angles[row][pair];
        float sine = angles[row][pairs + pair];
        first[0] = a * cosine - b * sine;
        first[distance] = a * sine + b * cosine;
    }
};

struct ScaleValue {
    Rows x;
    float factor;

    __device__ void operator()(uint32_t row, uint32_t column) const {
        x[row][column] *= factor;
    }
};

struct AddValue {
    Rows x, addend;
    float factor;

    __device__ void operator()(uint32_t row, uint32_t column) const {
        x[row][column] += factor * addend[row][column];
    }
};

/* Each gate serves a run of `run` values. */
struct GateValue {
    Rows x, gates;
    uint32_t run;
    bool silu; /* otherwise the activation is the sigmoid */

    __device__ void operator()(uint32_t row, uint32_t column) const {
        float gate = gates[row][column / run];
        x[row][column] *= sigmoid(gate) * (silu ? gate : 1);
    }
};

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

/* Writes keys or values to consecutive tokens of one page, in a cache that holds them as floats or halves. */
struct StoreValue {
    Rows from;
    uint8_t *first_token;
    uint32_t token_bytes;
    bool halves;

    __device__ void operator()(uint32_t row, uint32_t column) const {
        uint8_t *token = first_token + row * token_bytes;
        if (halves)
            ((half *)token)[column] = __float2half_rn(from[row][column]);
        else
            ((float *)token)[column] = from[row][column];
    }
};

/* The step in which the block's threads call body(row, column) for each value. */
template <class Body> struct ValueStep {
    uint32_t rows, columns;
    Body body;

    __device__ void run() const {
        KEEP_LOOP
        for (uint32_t i = threadIdx.x; i < rows * columns; i += blockDim.x)
            body(i / columns, i % columns);
    }
};

struct NormStep {
    /* A warp takes a run of up to this size, such as a head, so that many runs go side by side. */
    enum : uint32_t { LONGEST_WARP_RUN = 512 };

    Rows out, in;
    const float *weights;
    uint32_t size;
    float epsilon;

    template <bool BY_WARP> __device__ void normalise(uint32_t row, uint32_t run) const {
        const float *values = in[row] + run * size;
        float factor = inverse_rms<BY_WARP>(values, size, epsilon);
        for (uint32_t i = BY_WARP ? lane_index() : threadIdx.x; i < size; i += BY_WARP ? WARP : blockDim.x)
            out[row][run * size + i] = values[i] * factor * (weights ? weights[i] : 1);
    }

    /* As a kernel of its own, it has a block for each run. */
    __device__ void operator()(uint32_t row, uint32_t run) const {
        normalise<false>(row, run);
    }

    __device__ void run() const {
        uint32_t runs = out.columns / size;
        if (size <= LONGEST_WARP_RUN) {
            KEEP_LOOP
            for (uint32_t i = warp_index(); i < out.rows * runs; i += blockDim.x / WARP)
                normalise<true>(i / runs, i % runs);
        } else {
            KEEP_LOOP
            for (uint32_t i = 0; i < out.rows * runs; i++)
                normalise<false>(i / runs, i % runs);
        }
    }
};

#endif
