/* quantize-driver TYPE COLUMNS: turns rows of float32 on stdin into rows of weights on stdout. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/types/quantize.h"

int main(int argc, char **argv) {
    WeightType type;
    if (argc != 3 || !type_from_name(argv[1], &type) || !type_can_quantize(type))
        return 2;
    size_t columns = strtoul(argv[2], NULL, 10), bytes = type_row_bytes(type, columns);
    uint8_t *row = malloc(bytes);
    float *values = malloc(columns * sizeof *values);
    bool working = row && values;
    while (working && fread(values, sizeof *values, columns, stdin) == columns) {
        quantize_row(type, values, columns, row);
        working = fwrite(row, bytes, 1, stdout) == 1;
    }
    free(row);
    free(values);
    return !working;
}
