/* The project's C headers, for C++. */
#ifndef KERNELS_CUDA_C_HEADERS_H
#define KERNELS_CUDA_C_HEADERS_H

#include <math.h>
#include <string.h>
#include <time.h>

#define _Static_assert static_assert

extern "C" {
#include "io/basics.h"
#include "kernels/blocks.h"
#include "kernels/codebooks.h"
#include "kernels/cuda/driver.h"
#include "kernels/gpu.h"
#include "kernels/recurrent.h"
#include "kernels/sparse.h"
}

#endif
