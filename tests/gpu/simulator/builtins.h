/* The keywords, types and functions that nvcc gives to device code. */
#ifndef TESTS_GPU_SIMULATOR_BUILTINS_H
#define TESTS_GPU_SIMULATOR_BUILTINS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
/* Only the array `shared_bytes` is modelled. A local variable cannot be weak, so any other fails to compile.
 */
#define __shared__ __attribute__((weak))

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned across = 1, unsigned down = 1, unsigned deep = 1) : x(across), y(down), z(deep) {
    }
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

namespace sim {
[[noreturn]] void fail(const char *why);
int lane();
void block_barrier(int line);
void warp_barrier(int line);
/* Publishes a word to the warp, and returns all 32 once every lane has. */
const uint32_t *exchange(unsigned mask, uint32_t word, int line);
/* The GPU's clock. It moves only while a thread sleeps. */
uint64_t nanoseconds();
/* Suspends the running kernel, so that the host can go on. */
void sleep();
/* Notes that the running kernel may have told the host something. */
void note_system_fence();
/* Notes an operation that all lanes must do alike; they are compared at the next barrier. */
void note_collective(uintptr_t arguments);

template <class To, class From> To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
} // namespace sim

inline void __syncthreads(int line = __builtin_LINE()) {
    sim::block_barrier(line);
}

inline void __syncwarp(int line = __builtin_LINE()) {
    sim::warp_barrier(line);
}

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
    return sim::bit_cast<T>(sim::exchange(mask, sim::bit_cast<uint32_t>(value), line)[lane & 31]);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flipped, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, sim::lane() ^ flipped, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const uint32_t *votes = sim::exchange(mask, vote, line);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++)
        bits |= votes[lane] << lane;
    return bits;
}

/* A GPU faults on a misaligned load. Plain loads and stores are left to the sanitizer's alignment check. */
template <class T> T __ldg(const T *from) {
    if ((uintptr_t)from % sizeof(T) != 0)
        sim::fail("a load is misaligned");
    return *from;
}

/* Threads never run at the same time. */
inline unsigned atomicAdd(unsigned *to, unsigned addend) {
    return (*to += addend) - addend;
}

inline unsigned atomicInc(unsigned *counter, unsigned limit) {
    unsigned old = *counter;
    *counter = old >= limit ? 0 : old + 1;
    return old;
}

inline void __threadfence() {
}

inline void __threadfence_system() {
    sim::note_system_fence();
}

inline void __nanosleep(unsigned) {
    sim::sleep();
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (unsigned)(((uint64_t)high << 32 | low) >> (shift & 31));
}

inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

inline float __uint_as_float(unsigned bits) {
    return sim::bit_cast<float>(bits);
}

inline unsigned __float_as_uint(float value) {
    return sim::bit_cast<unsigned>(value);
}

inline int __float2int_rn(float value) {
    return isnan(value)        ? 0
           : value >= 0x1p31f  ? INT32_MAX
           : value <= -0x1p31f ? INT32_MIN
                               : (int)lrintf(value);
}

/* nvcc never fuses these with their neighbours. */
inline float __fmul_rn(float a, float b) {
    return a * b;
}

inline float __fadd_rn(float a, float b) {
    return a + b;
}

inline unsigned min(unsigned a, unsigned b) {
    return a < b ? a : b;
}

inline unsigned max(unsigned a, unsigned b) {
    return a > b ? a : b;
}

#endif
