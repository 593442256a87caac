#include "runtime/forward/quantised_router.h"

#include "io/base/basics.h"
#include "kernels/types/quantize.h"

#define COPY_TYPE TYPE_Q8_0

enum { RUN_VALUES = 256, COPY_ALIGNMENT = 64 };

void quantised_routers_add(QuantisedRouter **list, QuantisedRouter *quantised) {
    const Matrix *original = quantised->original;
    bool is_float = original->type == TYPE_F32 || original->type == TYPE_F16 || original->type == TYPE_BF16;
    if (!is_float || original->columns % type_traits(COPY_TYPE)->block_values != 0)
        return;
    quantised->copy = (Matrix){.type = COPY_TYPE, .rows = original->rows, .columns = original->columns};
    quantised->next = *list;
    *list = quantised;
}

static size_t room_for(const QuantisedRouter *quantised) {
    return round_up(matrix_bytes(&quantised->copy), COPY_ALIGNMENT);
}

size_t quantised_routers_bytes(const QuantisedRouter *list) {
    size_t bytes = 0;
    for (; list; list = list->next)
        bytes += room_for(list);
    return bytes;
}

/* Quantises one row, RUN_VALUES at a time, since a row may be too long for the stack. */
static void copy_row(Matrix row, uint8_t *to) {
    for (uint32_t left = row.columns; left > 0; left -= row.columns) {
        float values[RUN_VALUES];
        row.columns = min_u64(left, RUN_VALUES);
        matrix_decode_row(&row, 0, values);
        quantize_row(COPY_TYPE, values, row.columns, to);
        row.planes[PLANE_CODES].data += type_row_bytes(row.type, row.columns);
        to += type_row_bytes(COPY_TYPE, row.columns);
    }
}

void quantised_routers_make(QuantisedRouter *list, uint8_t *memory) {
    for (QuantisedRouter *quantised = list; quantised; quantised = quantised->next) {
        matrix_place(&quantised->copy, memory);
        for (size_t row = 0; row < quantised->copy.rows; row++)
            copy_row(matrix_rows(quantised->original, row, 1),
                     memory + row * quantised->copy.planes[PLANE_CODES].row_stride);
        memory += room_for(quantised);
    }
}
