/* Tells the cache which experts later layers may need: by applying their routers early, or from their tables.
 */
#ifndef RUNTIME_MOE_LOOK_AHEAD_H
#define RUNTIME_MOE_LOOK_AHEAD_H

#include "runtime/moe/routing.h"

/* Registers the router for an 8-bit copy and, for the first MoE layer, adds the step that prefetches its
 * experts. routing_init calls it. */
void look_ahead_init(RoutingLayer *routing, NetworkBuilder *builder, bool has_table);
/* Returns whether this layer's reads were started when the pass began. The first MoE layer's are, if it has a
 * table: it then needs no scores to know its experts. */
bool look_ahead_fetched_early(const RoutingLayer *routing, const Pass *pass);
/* For an executor that fetches once: ranks later layers' experts now, and adds to the ranking's `rows`. */
Status look_ahead_rank_now(const RoutingLayer *routing, Pass *pass, Choices *choices, uint32_t *rows);
/* Tells the cache its guesses, once this layer's own reads have been started. */
Status look_ahead_predict(const RoutingLayer *routing, Pass *pass, const Choices *choices);
/* Takes the scratch that look_ahead_rank_now and look_ahead_predict will. */
void look_ahead_measure(const RoutingLayer *routing, Scratch *scratch, const Choices *choices);

#endif
