/* fuzz-replay TARGET FILE...: runs a target once on each file, with any compiler. */
#include <stdio.h>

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
        target((Span){bytes, size});
    }
    return 0;
}
