#include "formats/stored_matrix.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    char text[MAX_TENSOR_RANK * 24];
} ShapeText;

static ShapeText shape_text(const uint64_t *shape, uint32_t rank) {
    ShapeText out = {"1"};
    size_t length = 0;
    for (uint32_t i = 0; i < rank; i++)
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRIu64, i ? " x " : "",
                                   shape[i]);
    return out;
}

static bool has_shape(const Tensor *tensor, const uint64_t *shape, uint32_t rank) {
    for (uint32_t i = 0, j = 0;; i++, j++) {
        while (i < tensor->rank && tensor->shape[i] == 1)
            i++;
        while (j < rank && shape[j] == 1)
            j++;
        if (i == tensor->rank || j == rank)
            return i == tensor->rank && j == rank;
        if (tensor->shape[i] != shape[j])
            return false;
    }
}

Status stored_matrix_of(const Tensor *tensor, const uint64_t *shape, uint32_t rank, StoredMatrix *matrix) {
    const char *path = tensor->data.file->path;
    *matrix = (StoredMatrix){
        .columns = (uint32_t)shape[rank - 1], .rows = 1, .plane_count = 1, .planes = {tensor->data}};
    if (!type_from_name(tensor->type, &matrix->type))
        return FAIL(
            STATUS_UNSUPPORTED,
            "%s: the tensor %s has the type %s, which is not supported; use another quantisation, such as "
            "Q4_K_M or Q8_0",
            path, tensor->name, tensor->type);
    if (!has_shape(tensor, shape, rank) || matrix->columns % type_traits(matrix->type)->block_values != 0)
        return FAIL(STATUS_DAMAGED, "%s: the tensor %s is %s, but the model's config makes it %s", path,
                    tensor->name, shape_text(tensor->shape, tensor->rank).text, shape_text(shape, rank).text);
    for (uint32_t i = 0; i + 1 < rank; i++)
        matrix->rows *= shape[i];
    return STATUS_OK;
}

StoredMatrix stored_matrix_rows(const StoredMatrix *matrix, uint64_t first, uint64_t count) {
    StoredMatrix part = *matrix;
    part.rows = count;
    for (Extent *plane = part.planes; plane < part.planes + part.plane_count; plane++) {
        uint64_t row_bytes = plane->length / matrix->rows;
        plane->offset += first * row_bytes;
        plane->length = count * row_bytes;
    }
    return part;
}

uint64_t stored_matrix_bytes(const StoredMatrix *matrix) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < matrix->plane_count; i++)
        bytes += matrix->planes[i].length;
    return bytes;
}

Matrix stored_matrix_at(const StoredMatrix *stored, const uint8_t *const *planes) {
    Matrix matrix = {.type = stored->type, .rows = (uint32_t)stored->rows, .columns = stored->columns};
    for (uint32_t i = 0; i < stored->plane_count; i++)
        matrix.planes[i] = (Plane){planes[i], stored->planes[i].length / stored->rows};
    return matrix;
}
