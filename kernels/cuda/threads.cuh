/* Reductions over warps and blocks, and the two launch patterns that most small kernels use: a thread for
 * each value, and a block for each run of values. */
#ifndef KERNELS_CUDA_THREADS_CUH
#define KERNELS_CUDA_THREADS_CUH

#include <cuda_fp16.h>

#include "kernels/cuda/state.cuh"

/* The simulator gains nothing from unrolling, and g++ does not know these pragmas. */
#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define KEEP_LOOP _Pragma("unroll 1")
#else
#define UNROLL
#define UNROLL_4
#define KEEP_LOOP
#endif

#define INLINE static __device__ __forceinline__

enum : uint32_t { WARP = 32, ALL_LANES = 0xffffffff, VALUE_THREADS = 256, MAX_RUN_THREADS = 512 };

extern __shared__ __align__(128) unsigned char shared_bytes[];

template <class T> INLINE T &shared_memory() {
    return *(T *)shared_bytes;
}

INLINE uint32_t lane_index() {
    return threadIdx.x % WARP;
}

INLINE uint32_t warp_index() {
    return threadIdx.x / WARP;
}

/* Sums over each aligned group of LANES lanes. All of them get the result. */
template <int LANES = WARP, class T> INLINE T warp_sum(T value) {
    UNROLL
    for (int step = LANES / 2; step > 0; step /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

/* The same for the maximum. NaNs are ignored. */
template <int LANES = WARP> INLINE float warp_max(float value) {
    UNROLL
    for (int step = LANES / 2; step > 0; step /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

/* Combines the results of a block's warps, in the first WARP floats of shared memory. */
template <class Combine> INLINE float across_warps(float value, Combine combine) {
    if (blockDim.x == WARP)
        return value;
    float *parts = shared_memory<float[WARP]>();
    if (lane_index() == 0)
        parts[warp_index()] = value;
    __syncthreads();
    value = parts[0];
    for (uint32_t warp = 1; warp < blockDim.x / WARP; warp++)
        value = combine(value, parts[warp]);
    __syncthreads();
    return value;
}

INLINE float block_sum(float value) {
    return across_warps(warp_sum(value), [](float a, float b) { return a + b; });
}

INLINE float block_max(float value) {
    return across_warps(warp_max(value), [](float a, float b) { return fmaxf(a, b); });
}

INLINE float half_value(uint32_t bits) {
    return __half2float(__ushort_as_half((unsigned short)bits));
}

INLINE float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* This avoids fminf and fmaxf, which would turn a NaN into the limit. */
INLINE float clamped(float x, float limit) {
    if (x > limit)
        return limit;
    return x < -limit ? -limit : x;
}

/* Returns the factor that gives `size` values an RMS of 1. Every thread of the block must call it, or with
 * BY_WARP, every lane of a warp. */
template <bool BY_WARP = false> INLINE float inverse_rms(const float *values, uint32_t size, float epsilon) {
    float squares = 0;
    UNROLL_4
    for (uint32_t i = BY_WARP ? lane_index() : threadIdx.x; i < size; i += BY_WARP ? WARP : blockDim.x)
        squares += values[i] * values[i];
    return 1 / sqrtf((BY_WARP ? warp_sum(squares) : block_sum(squares)) / (float)size + epsilon);
}

/* Says that this thread's writes are done, and returns true for the last of `count` threads to say so. That
 * one can then read what the others wrote, and so can the threads that it meets at a barrier. The counter
 * starts at 0, and ends there. */
INLINE bool arrives_last(uint32_t *counter, uint32_t count) {
    __threadfence();
    bool last = atomicInc(counter, count - 1) == count - 1;
    if (last)
        __threadfence();
    return last;
}

template <class Body> static __global__ void each_value(uint32_t columns, const __grid_constant__ Body body) {
    uint32_t column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < columns)
        body(blockIdx.x, column);
}

/* A thread calls body(row, column) for each value. */
template <class Body> void for_each_value(Cuda *cuda, uint32_t rows, uint32_t columns, const Body &body) {
    uint32_t threads = min_u64(round_up(max_u64(columns, 1), WARP), VALUE_THREADS);
    launch<each_value<Body>>(cuda, {dim3(rows, divide_up(columns, threads)), threads, 0}, columns, body);
}

template <class Body>
static __global__ void __launch_bounds__(MAX_RUN_THREADS) each_run(const __grid_constant__ Body body) {
    body(blockIdx.x, blockIdx.y);
}

/* Launches a block for each run of each row, with about one thread for every four of a run's `size`
 * values. All its threads call body(row, run). */
template <class Body>
void for_each_run(Cuda *cuda, uint32_t rows, uint32_t runs, uint32_t size, const Body &body) {
    uint32_t threads = min_u64(round_up(max_u64(size / 4, 1), WARP), MAX_RUN_THREADS);
    launch<each_run<Body>>(cuda, {dim3(rows, runs), threads, WARP * sizeof(float)}, body);
}

#endif
