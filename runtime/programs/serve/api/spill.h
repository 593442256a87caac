/* Text that is too long for the memory of requests goes to a file with no name. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_SPILL_H
#define RUNTIME_PROGRAMS_SERVE_API_SPILL_H

#include <stdio.h>

#include "runtime/programs/serve/api/blob.h"

/* A buffer is spilled once it is longer than this: a smaller limit would save memory, and write more often.
 */
enum { SPILL_BYTES = 32 << 10 };

/* Moves the buffer's bytes to the end of *file, which is created if it is NULL. They stay if it cannot be. */
void spill(Blob *blob, FILE **file);
/* Spills the buffer, and then appends all of the file `more` to *file. */
void spill_with(Blob *blob, FILE *more, FILE **file);

#endif
