/* The instructions for which kernels/cuda/mma/instructions.cuh has inline PTX. */
#ifndef CUDA_SIM_PTX_INSTRUCTIONS_H
#define CUDA_SIM_PTX_INSTRUCTIONS_H

#include "tests/gpu/simulator/builtins.h"

void mma_bytes_k16(uint32_t *sums, const uint32_t *left, const uint32_t *right, int line = __builtin_LINE());
void mma_bytes_k32(uint32_t *sums, const uint32_t *left, const uint32_t *right, int line = __builtin_LINE());
void mma_halves_k16(float *sums, const uint32_t *left, const uint32_t *right, int line = __builtin_LINE());
void load_matrices(uint32_t *to, const uint4 *row, int line = __builtin_LINE());
void load_matrices_transposed(uint32_t *to, const uint4 *row, int line = __builtin_LINE());
void start_copy(uint4 *to, const uint4 *from);
void wait_for_copies();
void prefetch(const uint8_t *address);

#endif
