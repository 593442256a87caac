#include "runtime/programs/serve/api/spill.h"

#include <unistd.h>

#include "runtime/programs/common/unnamed_file.h"

void spill(Blob *blob, FILE **file) {
    int descriptor = *file ? -1 : unnamed_file_create();
    if (descriptor >= 0 && !(*file = fdopen(descriptor, "w+b")))
        close(descriptor);
    if (!*file || blob->length == 0)
        return;
    blob->failed |= fwrite(blob->data, blob->length, 1, *file) != 1 || fflush(*file) != 0;
    blob->length = 0;
}

void spill_with(Blob *blob, FILE *more, FILE **file) {
    spill(blob, file);
    blob->failed |= !*file || fseek(more, 0, SEEK_SET) != 0;
    while (!blob->failed && !feof(more)) {
        char block[BUFSIZ];
        blob_add(blob, block, fread(block, 1, sizeof block, more));
        blob->failed |= ferror(more) != 0;
        spill(blob, file);
    }
}
