/* Routing under --prefer-cached. It depends on what the cache holds, so the host ranks the experts, in place
 * of the device's `route`. */
#ifndef RUNTIME_MOE_PREFERRED_ROUTING_H
#define RUNTIME_MOE_PREFERRED_ROUTING_H

#include "runtime/moe/routing.h"

/* Returns whether the preference applies to this layer in this pass. */
bool preferred_routing_applies(const RoutingLayer *routing, const Pass *pass);
/* Turns the first `rows` of the choices' logits into rows of the ranking, from `first_row` on. */
void preferred_routing_rank(const RoutingLayer *routing, Pass *pass, const Choices *choices,
                            uint32_t first_row, uint32_t rows);

#endif
