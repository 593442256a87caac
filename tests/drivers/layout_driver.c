/* layout-driver MODEL NAME FIRST COUNT DIMENSION...: writes some rows of a matrix, or of a stack of them,
 * to stdout as float32. */
#include <stdio.h>
#include <stdlib.h>

#include "formats/weight_layout.h"

enum { FIRST_DIMENSION = 5 };

static Status print_rows(const StoredMatrix *stored) {
    uint8_t *planes[PLANE_COUNT] = {0};
    float *values = malloc(stored->columns * sizeof *values);
    Status status = values ? STATUS_OK : FAIL_NO_MEMORY();
    for (uint32_t i = 0; i < stored->plane_count && status == STATUS_OK; i++) {
        Extent extent = stored->planes[i];
        planes[i] = malloc(extent.length);
        status =
            planes[i] ? file_read(extent.file, extent.offset, planes[i], extent.length) : FAIL_NO_MEMORY();
    }
    Matrix matrix = stored_matrix_at(stored, (const uint8_t *const *)planes);
    for (size_t row = 0; row < matrix.rows && status == STATUS_OK; row++) {
        matrix_decode_row(&matrix, row, values);
        fwrite(values, sizeof *values, matrix.columns, stdout);
    }
    for (uint32_t i = 0; i < PLANE_COUNT; i++)
        free(planes[i]);
    free(values);
    return status;
}

static Status run(const ModelSource *source, char **argv, uint32_t rank) {
    uint64_t shape[MAX_TENSOR_RANK];
    for (uint32_t i = 0; i < rank; i++)
        shape[i] = strtoull(argv[FIRST_DIMENSION + i], NULL, 10);
    WeightTensors tensors = weight_tensors_find(source, argv[2]);
    if (!tensors.planes[PLANE_CODES])
        return FAIL(STATUS_INVALID, "there is no matrix %s", argv[2]);
    StoredMatrix whole;
    TRY(weight_tensors_describe(source, &tensors, shape, rank, &whole));
    StoredMatrix part = stored_matrix_rows(&whole, strtoull(argv[3], NULL, 10), strtoull(argv[4], NULL, 10));
    return print_rows(&part);
}

int main(int argc, char **argv) {
    if (argc <= FIRST_DIMENSION || argc > FIRST_DIMENSION + MAX_TENSOR_RANK)
        return 2;
    ModelSource *source = NULL;
    Status status = source_open(argv[1], SOURCE_WHOLE, &source);
    if (status == STATUS_OK)
        status = run(source, argv, (uint32_t)(argc - FIRST_DIMENSION));
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error_message());
    source_close(source);
    return status != STATUS_OK;
}
