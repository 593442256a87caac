#include "runtime/forward/quantised_router.h"

#include "io/base/basics.h"
#include "kernels/types/quantize.h"

#define SKETCH_TYPE TYPE_Q8_0

enum { RUN_VALUES = 256, SKETCH_ALIGNMENT = 64 };

void sketches_add(Sketch **list, Sketch *sketch) {
    const Matrix *original = sketch->original;
    bool is_float = original->type == TYPE_F32 || original->type == TYPE_F16 || original->type == TYPE_BF16;
    if (!is_float || original->columns % type_traits(SKETCH_TYPE)->block_values != 0)
        return;
    sketch->copy = (Matrix){.type = SKETCH_TYPE, .rows = original->rows, .columns = original->columns};
    sketch->next = *list;
    *list = sketch;
}

static size_t room_for(const Sketch *sketch) {
    return round_up(matrix_bytes(&sketch->copy), SKETCH_ALIGNMENT);
}

size_t sketches_bytes(const Sketch *list) {
    size_t bytes = 0;
    for (; list; list = list->next)
        bytes += room_for(list);
    return bytes;
}

/* A run at a time, since a row may be of any length. */
static void copy_row(Matrix row, uint8_t *to) {
    for (uint32_t left = row.columns; left > 0; left -= row.columns) {
        float values[RUN_VALUES];
        row.columns = min_u64(left, RUN_VALUES);
        matrix_decode_row(&row, 0, values);
        quantize_row(SKETCH_TYPE, values, row.columns, to);
        row.planes[PLANE_CODES].data += type_row_bytes(row.type, row.columns);
        to += type_row_bytes(SKETCH_TYPE, row.columns);
    }
}

void sketches_make(Sketch *list, uint8_t *memory) {
    for (Sketch *sketch = list; sketch; memory += room_for(sketch), sketch = sketch->next) {
        matrix_place(&sketch->copy, memory);
        for (size_t row = 0; row < sketch->copy.rows; row++)
            copy_row(matrix_rows(sketch->original, row, 1),
                     memory + row * sketch->copy.planes[PLANE_CODES].row_stride);
    }
}
