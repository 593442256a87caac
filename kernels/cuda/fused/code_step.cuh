/* Encodes an input as 8-bit codes. */
#ifndef KERNELS_CUDA_FUSED_CODE_STEP_CUH
#define KERNELS_CUDA_FUSED_CODE_STEP_CUH

#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/products.cuh"

enum : uint32_t { CHUNK_LANES = CHUNK / 4 };

/* For quantised weights the input is encoded as signed bytes. An encoded row has three planes, each with
 * 16 bytes for every chunk: the chunk's first 16 codes, its other 16 codes, and these factors. */
struct alignas(16) InputFactors {
    float scale, sums[2]; /* of each half's codes, times the scale */
};

/* The inverse of a smaller scale may overflow. */
#define SMALLEST_SCALE 1e-30f

/* Every lane of a warp must call this, and each CHUNK_LANES of them share a chunk. A lane encodes four
 * values, or nothing if they lie beyond the row's end. A value that is not finite makes its scale NaN. */
INLINE void encode_quad(const Input &input, uint32_t row, uint32_t quad) {
    uint32_t chunks = input.values.columns / CHUNK;
    uint32_t chunk = quad / CHUNK_LANES;
    uint32_t part = quad % CHUNK_LANES;
    float values[4];
    float largest = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
        values[i] = chunk < chunks ? input.values[row][4 * quad + i] : 0;
        largest = fmaxf(largest, isnan(values[i]) ? INFINITY : fabsf(values[i]));
    }
    float scale = warp_max<CHUNK_LANES>(largest) / 127;
    float inverse = scale > SMALLEST_SCALE ? 1 / scale : 0;
    scale += 0 * scale; /* This turns infinity into NaN. */
    uint32_t codes = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        codes |= (uint32_t)(__float2int_rn(values[i] * inverse) & 255) << 8 * i;
    int sum = warp_sum<CHUNK_LANES / 2>(__dp4a((int)codes, (int)LOW_BITS, 0));
    int other_sum = __shfl_xor_sync(ALL_LANES, sum, CHUNK_LANES / 2);
    if (chunk >= chunks)
        return;
    ((uint32_t *)input.encoded(row))[(part / 4 * chunks + chunk) * 4 + part % 4] = codes;
    if (part == 0)
        ((InputFactors *)input.encoded(row))[2 * chunks + chunk] = {
            scale, {scale * (float)sum, scale * (float)other_sum}};
}

/* Has a warp encode one chunk of the input's row that starts at `values`. */
INLINE void encode_chunk(const Input &input, const float *values, uint32_t chunk) {
    uint32_t row = (uint32_t)(values - input.values.values) / input.values.stride;
    uint32_t nothing = input.values.columns / 4;
    encode_quad(input, row, lane_index() < CHUNK_LANES ? chunk * CHUNK_LANES + lane_index() : nothing);
}

struct CodeStep {
    InputRows rows;

    __device__ void run() const {
        uint32_t quads = rows.input.values.columns / 4;
        KEEP_LOOP
        for (uint32_t first = 0; first < rows.count * quads; first += blockDim.x) {
            uint32_t index = first + threadIdx.x;
            bool inside = index < rows.count * quads;
            encode_quad(rows.input, rows.row(inside ? index / quads : 0), inside ? index % quads : quads);
        }
    }
};

#endif
