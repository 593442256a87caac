/* The prefill kernels that are written for the tensor cores' own instructions. Each is a FastPath. */
#ifndef KERNELS_CUDA_MMA_KERNELS_CUH
#define KERNELS_CUDA_MMA_KERNELS_CUH

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/products.cuh"

/* Tells whether the int8 GEMM is on, and runs on this card and with the product's types. */
bool cuda_int8_gemm_takes(const Cuda *cuda, const Product *product);
/* The input's rows must be encoded AS_CODES. */
void cuda_run_int8_gemm(Cuda *cuda, const Products &products, const JobExtent &extent);

/* Launches the kernel and returns true if it is on, and runs on this card and with these arguments. It does
 * not split the context among blocks. */
bool cuda_attend_in_registers(Cuda *cuda, const Attention &attention);

#endif
