/* 8-bit copies of float routers, used only to guess later layers' experts. Applying a router is bound by the
 * bytes that it reads, and a copy has a quarter to a half of them. */
#ifndef RUNTIME_FORWARD_QUANTISED_ROUTER_H
#define RUNTIME_FORWARD_QUANTISED_ROUTER_H

#include "kernels/types/types.h"

typedef struct QuantisedRouter {
    const Matrix *original;
    Matrix copy; /* has no data unless it was made */
    struct QuantisedRouter *next;
} QuantisedRouter;

/* Adds a router to the list, unless it is quantised already or its rows are not whole blocks. */
void quantised_routers_add(QuantisedRouter **list, QuantisedRouter *quantised);
size_t quantised_routers_bytes(const QuantisedRouter *list);
/* Makes the copies in `memory`, which has quantised_routers_bytes. The originals must be in RAM. */
void quantised_routers_make(QuantisedRouter *list, uint8_t *memory);

static inline Matrix quantised_router_or_original(const QuantisedRouter *quantised) {
    return quantised->copy.planes[PLANE_CODES].data ? quantised->copy : *quantised->original;
}

#endif
