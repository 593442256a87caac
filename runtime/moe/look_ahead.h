/* Tells the cache which experts later layers may need: by applying their routers early, or from their tables.
 */
#ifndef RUNTIME_MOE_LOOK_AHEAD_H
#define RUNTIME_MOE_LOOK_AHEAD_H

#include "runtime/moe/routing.h"

/* The last part of routing_init. */
void look_ahead_init(RoutingLayer *routing, NetworkBuilder *builder, bool has_table);
/* Whether the cache has been made to begin this layer already, at the start of the pass. */
bool look_ahead_begins(const RoutingLayer *routing);
/* A GPU scores for the later layers at once, so that all its rankings reach the host in one transfer. The CPU
 * does so later, while the disk works. Adds to the ranking's `rows`. */
Status look_ahead_score_now(const RoutingLayer *routing, Pass *pass, Choices *choices, uint32_t *rows);
/* After routing_choose, when measuring too. */
Status look_ahead_run(const RoutingLayer *routing, Pass *pass, const Choices *choices);

#endif
