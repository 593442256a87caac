/* 8-bit copies of resident float matrices, for products that only make guesses. Such a product is bound by
 * the bytes that it streams, and a copy has a quarter to a half of them. */
#ifndef RUNTIME_FORWARD_QUANTISED_ROUTER_H
#define RUNTIME_FORWARD_QUANTISED_ROUTER_H

#include "kernels/types/types.h"

typedef struct QuantisedRouter {
    const Matrix *original;
    Matrix copy; /* has no data unless it was made */
    struct QuantisedRouter *next;
} QuantisedRouter;

/* Leaves out an original that is quantised already, or whose rows cannot be. */
void quantised_routers_add(QuantisedRouter **list, QuantisedRouter *quantised);
size_t quantised_routers_bytes(const QuantisedRouter *list);
/* Into quantised_routers_bytes of memory, once the originals are in RAM. */
void quantised_routers_make(QuantisedRouter *list, uint8_t *memory);

static inline Matrix quantised_router_or_original(const QuantisedRouter *quantised) {
    return quantised->copy.planes[PLANE_CODES].data ? quantised->copy : *quantised->original;
}

#endif
