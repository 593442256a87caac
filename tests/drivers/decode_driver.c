/* decode-driver TYPE COLUMNS: turns rows of weights on stdin into rows of float32 on stdout.
 * With no arguments, it lists the types that it takes: those with one plane. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/types/types.h"

int main(int argc, char **argv) {
    WeightType type;
    if (argc == 1) {
        for (type = 0; type < TYPE_COUNT; type++)
            if (type_traits(type)->plane_count == 1)
                puts(type_traits(type)->name);
        return 0;
    }
    if (argc != 3 || !type_from_name(argv[1], &type) || type_traits(type)->plane_count > 1)
        return 2;
    size_t columns = strtoul(argv[2], NULL, 10), bytes = type_row_bytes(type, columns);
    uint8_t *row = malloc(bytes);
    float *values = malloc(columns * sizeof *values);
    Matrix matrix = {type, 1, (uint32_t)columns, .planes = {{row, bytes}}};
    bool working = row && values;
    while (working && fread(row, bytes, 1, stdin) == 1) {
        matrix_decode_row(&matrix, 0, values);
        working = fwrite(values, sizeof *values, columns, stdout) == columns;
    }
    free(row);
    free(values);
    return !working;
}
