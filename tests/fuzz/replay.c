/* fuzz-replay TARGET FILE...: runs a target once on each file, with any compiler. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

int main(int argc, char **argv) {
    static char bytes[1 << 20];
    Target *target = fuzz_start(argc > 1 ? argv[1] : NULL);
    for (int i = 2; i < argc; i++) {
        fprintf(stderr, "%s\n", argv[i]);
        FILE *file = fopen(argv[i], "rb");
        REQUIRE(file);
        size_t size = fread(bytes, 1, sizeof bytes, file);
        REQUIRE(feof(file));
        fclose(file);
        /* Of the exact size, so that a sanitizer sees a read past the end. */
        char *input = malloc(size);
        REQUIRE(input);
        memcpy(input, bytes, size);
        target((Span){input, size});
        free(input);
    }
    return 0;
}
