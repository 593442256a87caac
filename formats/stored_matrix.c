#include "formats/stored_matrix.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    char text[MAX_TENSOR_RANK * 24];
} DimensionsText;

static DimensionsText shape_text(const uint64_t *shape, uint32_t rank) {
    DimensionsText out = {"1"};
    size_t length = 0;
    for (uint32_t i = 0; i < rank; i++)
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRIu64, i ? " x " : "",
                                   shape[i]);
    return out;
}

/* Compares two shapes, leaving out the dimensions of 1 in both. */
static bool has_shape(const Tensor *tensor, const uint64_t *shape, uint32_t rank) {
    uint32_t stored = 0;
    uint32_t wanted = 0;
    while (true) {
        while (stored < tensor->rank && tensor->shape[stored] == 1)
            stored++;
        while (wanted < rank && shape[wanted] == 1)
            wanted++;
        if (stored == tensor->rank || wanted == rank)
            return stored == tensor->rank && wanted == rank;
        if (tensor->shape[stored] != shape[wanted])
            return false;
        stored++;
        wanted++;
    }
}

Status tensor_check_shape(const Tensor *tensor, const uint64_t *shape, uint32_t rank) {
    if (has_shape(tensor, shape, rank))
        return STATUS_OK;
    return FAIL(STATUS_DAMAGED, "%s: the tensor %s is %s, but the model's config makes it %s",
                tensor->data.file->path, tensor->name, shape_text(tensor->shape, tensor->rank).text,
                shape_text(shape, rank).text);
}

Status stored_matrix_of(const Tensor *tensor, const uint64_t *shape, uint32_t rank, StoredMatrix *matrix) {
    const char *path = tensor->data.file->path;
    *matrix = (StoredMatrix){
        .columns = (uint32_t)shape[rank - 1], .rows = 1, .plane_count = 1, .planes = {tensor->data}};
    if (!type_from_name(tensor->type, &matrix->type) || type_traits(matrix->type)->plane_count > 1)
        return FAIL(
            STATUS_UNSUPPORTED,
            "%s: the tensor %s has the type %s, which is not supported; use another quantisation, such as "
            "Q4_K_M or Q8_0",
            path, tensor->name, tensor->type);
    TRY(tensor_check_shape(tensor, shape, rank));
    if (matrix->columns % type_traits(matrix->type)->block_values != 0)
        return FAIL(STATUS_DAMAGED, "%s: the tensor %s has rows of %u values, which %s blocks do not divide",
                    path, tensor->name, matrix->columns, tensor->type);
    for (uint32_t i = 0; i + 1 < rank; i++)
        matrix->rows *= shape[i];
    matrix->height = rank > 1 ? shape[rank - 2] : 1;
    return STATUS_OK;
}

/* Returns the row of scales that serves a row of weights. Each matrix of a stack has its own rows of scales.
 */
static uint64_t scale_row(const StoredMatrix *matrix, uint64_t row) {
    uint64_t per_matrix = scaling_row(matrix->scaling, matrix->height - 1) + 1;
    return row / matrix->height * per_matrix + scaling_row(matrix->scaling, row % matrix->height);
}

static uint64_t plane_row(const StoredMatrix *matrix, uint32_t plane, uint64_t row) {
    return plane_is_tiled(matrix->type, plane) ? scale_row(matrix, row) : row;
}

static uint64_t plane_row_bytes(const StoredMatrix *matrix, uint32_t plane) {
    return matrix->planes[plane].length / (plane_row(matrix, plane, matrix->rows - 1) + 1);
}

StoredMatrix stored_matrix_rows(const StoredMatrix *matrix, uint64_t first, uint64_t count) {
    StoredMatrix part = *matrix;
    part.rows = count;
    part.height = count;
    for (uint32_t i = 0; i < part.plane_count; i++) {
        uint64_t row_bytes = plane_row_bytes(matrix, i);
        uint64_t start = plane_row(matrix, i, first);
        part.planes[i].offset += start * row_bytes;
        part.planes[i].length = (plane_row(matrix, i, first + count - 1) + 1 - start) * row_bytes;
    }
    /* A scale that serves every row does so wherever they are cut. */
    if (part.plane_count > 1 && part.scaling.row_shift != WHOLE_SHIFT)
        part.scaling.skipped_rows = (first % matrix->height + matrix->scaling.skipped_rows) %
                                    ((uint64_t)1 << matrix->scaling.row_shift);
    return part;
}

uint64_t stored_matrix_bytes(const StoredMatrix *matrix) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < matrix->plane_count; i++)
        bytes += matrix->planes[i].length;
    return bytes;
}

Matrix stored_matrix_at(const StoredMatrix *stored, const uint8_t *const *planes) {
    Matrix matrix = {.type = stored->type,
                     .rows = (uint32_t)stored->rows,
                     .columns = stored->columns,
                     .scaling = stored->scaling};
    for (uint32_t i = 0; i < stored->plane_count; i++)
        matrix.planes[i] = (Plane){planes[i], plane_row_bytes(stored, i)};
    return matrix;
}
