/* Streams rows through two slots in VRAM, as experts are streamed, and sums them there. */
#ifndef TESTS_GPU_KERNELS_PIPELINE_H
#define TESTS_GPU_KERNELS_PIPELINE_H

#include "kernels/gpu.h"

/* The waits that it needs. */
enum { UNTIL_FILLED = 1, UNTIL_CONSUMED = 2, UNTIL_SENT = 4, ALL_WAITS = 7 };

bool pipeline_sums_right(Gpu *gpu, unsigned waits);

#endif
