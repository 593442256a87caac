/* The project's C headers, for C++. */
#ifndef KERNELS_CUDA_C_HEADERS_H
#define KERNELS_CUDA_C_HEADERS_H

#include <math.h>
#include <string.h>
#include <time.h>

#define _Static_assert static_assert

extern "C" {
#include "io/base/basics.h"
#include "io/base/report.h"
#include "kernels/cuda/driver.h"
#include "kernels/gpu_graph.h"
#include "kernels/mixing.h"
#include "kernels/recurrent.h"
#include "kernels/sparse.h"
#include "kernels/types/blocks.h"
#include "kernels/types/codebooks.h"
}

#endif
