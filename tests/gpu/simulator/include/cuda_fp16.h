#ifndef CUDA_SIM_FP16_H
#define CUDA_SIM_FP16_H

#include "kernels/cuda/c_headers.h"
#include "tests/gpu/simulator/builtins.h"

struct half {
    uint16_t bits;
};
struct alignas(4) half2 {
    half x, y;
};

inline half __ushort_as_half(unsigned short bits) {
    return {bits};
}

inline unsigned short __half_as_ushort(half value) {
    return value.bits;
}

inline float __half2float(half value) {
    return float_from_half(value.bits);
}

inline half __float2half_rn(float value) {
    return {half_from_float(value)};
}

inline half2 __floats2half2_rn(float x, float y) {
    return {__float2half_rn(x), __float2half_rn(y)};
}

#endif
