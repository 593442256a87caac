/* A matrix of weights as it lies on disk: a type, and an extent for each of its planes. */
#ifndef FORMATS_STORED_MATRIX_H
#define FORMATS_STORED_MATRIX_H

#include "formats/source.h"
#include "kernels/types/types.h"

typedef struct {
    WeightType type;
    uint32_t columns;
    uint64_t rows; /* a stack of matrices counts as one tall matrix */
    uint32_t plane_count;
    Extent planes[PLANE_COUNT];
    Scaling scaling;
    uint64_t height; /* of each matrix in the stack, whose tiles start afresh */
} StoredMatrix;

/* Refuses any shape other than `shape`, outermost first. Dimensions of 1 are ignored, as GGUF writers
 * drop them. */
Status tensor_check_shape(const Tensor *tensor, const uint64_t *shape, uint32_t rank);
/* Describes weights that are stored as one tensor; weight_layout.h knows the other layouts. Refuses a type
 * that has no kernel, and another shape. */
Status stored_matrix_of(const Tensor *tensor, const uint64_t *shape, uint32_t rank, StoredMatrix *matrix);
/* Returns some rows as a matrix of their own. If there are several planes, the rows must lie within one
 * matrix of the stack. */
StoredMatrix stored_matrix_rows(const StoredMatrix *matrix, uint64_t first, uint64_t count);
uint64_t stored_matrix_bytes(const StoredMatrix *matrix);
/* Returns the matrix as the kernels take it, once its planes have been read to these addresses. */
Matrix stored_matrix_at(const StoredMatrix *stored, const uint8_t *const *planes);

#endif
