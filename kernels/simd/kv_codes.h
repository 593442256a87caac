/* The parts of attention that only quantised pages need. */
#ifndef KERNELS_SIMD_KV_CODES_H
#define KERNELS_SIMD_KV_CODES_H

#include "kernels/simd/vector.h"

/* These write rows `first` to before `end` of what an f32 page would hold. For keys, both are multiples
 * of KV_RUN. */
void LEVEL_NAME(unpack_keys)(float *out, const AttentionStep *step, size_t first, size_t end);
void LEVEL_NAME(unpack_values)(float *out, const AttentionStep *step, size_t first, size_t end);

void LEVEL_NAME(hadamard)(float *x, const uint32_t *signs, size_t count, bool undo);
KvFit LEVEL_NAME(fit_levels);

#endif
