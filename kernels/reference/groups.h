/* Decodes every weight type in plain C. This is the specification that the vector kernels are tested
 * against. */
#ifndef KERNELS_REFERENCE_GROUPS_H
#define KERNELS_REFERENCE_GROUPS_H

#include "kernels/types/types.h"

enum { GROUP = 16 };

/* Sixteen weights: value = scale * code - min. */
typedef struct {
    int codes[GROUP];
    float scale, min;
} Group;

/* Returns sixteen weights of a type whose encoding is not ENCODING_NONE. `column` is a multiple of GROUP. */
Group matrix_group(const Matrix *matrix, size_t row, uint32_t column);
/* Returns one weight of a type whose encoding is ENCODING_NONE. */
float matrix_float(const Matrix *matrix, size_t row, size_t column);

#endif
