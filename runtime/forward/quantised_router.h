/* 8-bit copies of resident float matrices, for products that only make guesses. Such a product is bound by
 * the bytes that it streams, and a copy has a quarter to a half of them. */
#ifndef RUNTIME_FORWARD_QUANTISED_ROUTER_H
#define RUNTIME_FORWARD_QUANTISED_ROUTER_H

#include "kernels/types/types.h"

typedef struct Sketch {
    const Matrix *original;
    Matrix copy; /* has no data unless it was made */
    struct Sketch *next;
} Sketch;

/* Leaves out an original that is quantised already, or whose rows cannot be. */
void sketches_add(Sketch **list, Sketch *sketch);
size_t sketches_bytes(const Sketch *list);
/* Into sketches_bytes of memory, once the originals are in RAM. */
void sketches_make(Sketch *list, uint8_t *memory);

static inline Matrix sketch_or_original(const Sketch *sketch) {
    return sketch->copy.planes[PLANE_CODES].data ? sketch->copy : *sketch->original;
}

#endif
