/* Turns floats into block types, with the least squared error that a short search finds. */
#ifndef KERNELS_TYPES_QUANTIZE_H
#define KERNELS_TYPES_QUANTIZE_H

#include "kernels/types/types.h"

bool type_can_quantize(WeightType type);

/* Writes type_row_bytes(type, columns) bytes; `columns` is a multiple of the type's block. Values beyond
 * the type's range saturate and NaN becomes zero, so every block decodes to finite numbers. Any number of
 * threads may call this at once. */
void quantize_row(WeightType type, const float *values, size_t columns, uint8_t *blocks);

#endif
