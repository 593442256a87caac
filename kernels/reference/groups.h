/* What each weight type means. */
#ifndef KERNELS_REFERENCE_GROUPS_H
#define KERNELS_REFERENCE_GROUPS_H

#include "kernels/types/types.h"

enum { GROUP = 16 };

/* Sixteen weights: value = scale * code - min. */
typedef struct {
    int codes[GROUP];
    float scale, min;
} Group;

/* For types that multiply encoded inputs. `column` is a multiple of GROUP. */
Group matrix_group(const Matrix *matrix, size_t row, uint32_t column);
/* For the others. */
float matrix_float(const Matrix *matrix, size_t row, size_t column);

#endif
