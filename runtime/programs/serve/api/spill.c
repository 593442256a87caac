#include "runtime/programs/serve/api/spill.h"

#include <unistd.h>

#include "runtime/programs/common/unnamed_file.h"

static FILE *create_file(void) {
    int descriptor = unnamed_file_create();
    if (descriptor < 0)
        return NULL;
    FILE *file = fdopen(descriptor, "w+b");
    if (!file)
        close(descriptor);
    return file;
}

void spill(Blob *blob, FILE **file) {
    if (!*file)
        *file = create_file();
    if (!*file || blob->length == 0)
        return;
    if (fwrite(blob->data, blob->length, 1, *file) != 1 || fflush(*file) != 0)
        blob->failed = true;
    blob->length = 0;
}

void spill_with(Blob *blob, FILE *more, FILE **file) {
    spill(blob, file);
    if (!*file || fseek(more, 0, SEEK_SET) != 0)
        blob->failed = true;
    while (!blob->failed && !feof(more)) {
        char block[BUFSIZ];
        blob_add(blob, block, fread(block, 1, sizeof block, more));
        if (ferror(more) != 0)
            blob->failed = true;
        spill(blob, file);
    }
}
