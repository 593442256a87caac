/* Applies an MoE layer's router, to choose each token's experts and their weights. */
#ifndef RUNTIME_MOE_ROUTING_H
#define RUNTIME_MOE_ROUTING_H

#include "runtime/moe/choices.h"
#include "runtime/moe/moe.h"

typedef struct RoutingLayer {
    Router router;
    Linear scorer;
    QuantisedRouter quantised; /* of its weights, for looking ahead */
    const struct RoutingLayer
        *first_run; /* whose quantised router it uses: itself, unless it repeats a layer */
    const Layer *from_stream;
    const Network *network;
    uint32_t index;  /* among the MoE layers */
    int model_layer; /* for messages */
    const struct RoutingLayer *next;
} RoutingLayer;

/* Reads the router's weights. Call it before experts_init. `routing` lies in memory from builder_allocate. */
void routing_init(RoutingLayer *routing, NetworkBuilder *builder, const MoeSpec *spec,
                  const RoutingLayer *first_run);
/* Ranks the layer's experts for each row of the input, into the ranking from `first_row` on. `scorer` is the
 * layer's own, or a cheaper copy of it. */
void routing_rank_rows(const RoutingLayer *routing, Pass *pass, const Linear *scorer, const Operand *input,
                       const Choices *choices, uint32_t first_row);
/* Has the device score every expert for each token and rank the best, into the first rows of the ranking. */
Status routing_rank(const RoutingLayer *routing, Pass *pass, const Operand *input, const Choices *choices);
/* Fills in each token's routes and weights, once the ranking has reached the host. */
Status routing_read(const RoutingLayer *routing, Pass *pass, Choices *choices);

#endif
